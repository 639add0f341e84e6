"""The rest of a run's state: random number generators, and the schedulers, loaders and counters named in `extra`."""

import hashlib
import io
import random
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from autopar.checkpoint.stored import StoredTensor
from autopar.errors import CheckpointError
from autopar.parameters.sharded import ShardedTensor
from autopar.torch_private import tree_flatten, tree_leaves


def random_state() -> dict[str, Any]:
    """The generators' states, in the types that `torch.load(weights_only=True)` opens from a converted checkpoint."""
    kind, key, *rest = np.random.get_state()
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (kind, key.tolist(), *rest)}  # type: ignore[attr-defined]
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def restore_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if hasattr(value, "state_dict") else value


def split_sharded(state: Any) -> tuple[Any, dict[str, ShardedTensor]]:
    """`state` with None for each sharded tensor in its lists and dictionaries, and those tensors by their position."""
    leaves, structure = tree_flatten(state)
    sharded = {str(index): leaf.detach() for index, leaf in enumerate(leaves) if isinstance(leaf, ShardedTensor)}
    rest = [None if str(index) in sharded else leaf for index, leaf in enumerate(leaves)]
    return structure.unflatten(rest) if sharded else state, sharded  # type: ignore[return-value]


def join_sharded(state: Any, sharded: Mapping[str, StoredTensor], current: Any) -> Any:
    """Undoes `split_sharded`. A tensor is sharded like the one in its place in `current`, or else read in full."""
    leaves, structure = tree_flatten(state)
    likes = tree_leaves(current)
    for position, stored in sharded.items():
        leaves[int(position)] = stored.read_like(likes[int(position)] if len(likes) == len(leaves) else None)
    return structure.unflatten(leaves)


def fingerprint(name: str, state: Any) -> bytes:
    """A hash of `state`, to tell whether it is the same on all ranks."""
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
    except Exception as error:
        if isinstance(error, CheckpointError):  # a sharded tensor's own, which advises `autopar.save`
            raise CheckpointError(
                f"extra[{name!r}] holds a view of a sharded tensor, or hides one in an object. Clone a view; give an "
                "object a `state_dict` that returns its tensors in plain lists or dictionaries."
            ) from None
        raise CheckpointError(
            f"extra[{name!r}] cannot be pickled ({error}). Pass plain data, a module, or an object with "
            "`state_dict` and `load_state_dict`."
        ) from error
    return hashlib.sha256(buffer.getbuffer()).digest()


def restore(extra: MutableMapping[str, Any], name: str, state: Any) -> None:
    """Gives `extra[name]` its saved state: in place if it can, so that other references to it see the change."""
    value = extra[name]
    try:
        if isinstance(value, torch.Generator):
            value.set_state(state)
        elif hasattr(value, "load_state_dict"):
            value.load_state_dict(state)
        elif isinstance(value, dict) and isinstance(state, dict):
            value.clear()
            value.update(state)
        elif isinstance(value, list) and isinstance(state, list):
            value[:] = state
        elif isinstance(value, torch.Tensor) and isinstance(state, torch.Tensor) and value.shape == state.shape:
            value.detach().copy_(state)
        else:
            extra[name] = state
    except Exception as error:
        raise CheckpointError(
            f"extra[{name!r}] does not take its saved state ({error!r}). Build it as it was, or leave it out."
        ) from error
