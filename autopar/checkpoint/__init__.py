"""Saves a run on one mesh and resumes it on any other.

    save("run/latest", model, optimizer, extra={"scheduler": scheduler, "step": 3})
    step = load("run/latest", model, optimizer, extra={"scheduler": scheduler})["step"]

A folder's entries, as stock tools give them back:

    model       the `state_dict`                optimizer   see `optimizer.py`
    extra       rank 0's values                 ranks       each rank's random state, and its `extra` where that differs
    sharded     the sharded tensors within `extra`'s values, such as a moving average's, by name and position
"""

import os
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autopar.checkpoint.extra import (
    fingerprint,
    join_sharded,
    random_state,
    restore,
    restore_random_state,
    split_sharded,
    state_of,
)
from autopar.checkpoint.folder import EntryKey, Folder, write_folder
from autopar.checkpoint.optimizer import OptimizerState, match_optimizer, optimizer_entries
from autopar.checkpoint.pretrained import Safetensors
from autopar.checkpoint.ranks import Ranks
from autopar.checkpoint.source import open_checkpoint
from autopar.checkpoint.weights import SavedWeights, listing, match_weights, tied_groups
from autopar.errors import CheckpointError
from autopar.parameters.sharded import ShardedTensor
from autopar.parameters.sharded.tensor import values_of
from autopar.parameters.store import Weights
from autopar.runtime.checks import read_checks

Optimizers = Optimizer | Sequence[Optimizer] | None


class Loaded(dict[str, Any]):
    """Every plain value of the saved `extra`, by name; and the names that `strict=False` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass(frozen=True)
class _Run:
    """The caller's objects by where they are kept. Modules and optimizers go tensor by tensor, also from `extra`."""

    modules: dict[EntryKey, nn.Module]
    optimizers: dict[EntryKey, Optimizer]
    values: dict[str, Any]

    @staticmethod
    def of(model: nn.Module, optimizer: Optimizers, extra: Mapping[str, Any]) -> "_Run":
        run = _Run({("model",): model}, {}, {})
        listed = optimizer if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
        for index, each in enumerate(listed):
            if not isinstance(each, Optimizer):
                raise CheckpointError(f"a {type(each).__name__} was passed as the optimizer. Name it in `extra`.")
            run.optimizers[f"optimizer{index or ''}",] = each
        if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
            raise CheckpointError("`extra` must be a dictionary with names as keys, such as {'step': 3}.")
        for name, value in extra.items():
            if isinstance(value, nn.Module):
                run.modules["modules", name] = value
            elif isinstance(value, Optimizer):
                run.optimizers["optimizers", name] = value
            else:
                run.values[name] = value
        return run

    def parameter_names(self) -> dict[int, str]:
        modules = reversed(self.modules.items())
        return {
            id(each): ".".join((*key[1:], name)) for key, module in modules for name, each in module.named_parameters()
        }


def _agreed_run(model: nn.Module, optimizer: Optimizers, extra: Mapping[str, Any] | None, ranks: Ranks) -> _Run:
    """Each rank has only its shards of a module or optimizer, so all must name the same ones."""
    run = ranks.each(partial(_Run.of, model, optimizer, extra or {}))
    _check_same_names([key[-1] for key in (*run.modules, *run.optimizers)], ranks)
    return run


def _check_same_names(names: list[str], ranks: Ranks) -> None:
    everyones = ranks.exchange(names)
    for rank, theirs in enumerate(everyones):
        if theirs != everyones[0]:
            raise CheckpointError(
                f"{ranks.failure}: rank 0 passes {listing(everyones[0]) or 'nothing sharded'}, but rank {rank} passes "
                f"{listing(theirs) or 'nothing sharded'}. Pass the same objects, in the same order, on all ranks."
            )


def _materialize(module: nn.Module) -> None:
    if hasattr(module, "materialize"):
        module.materialize()  # type: ignore[operator]


def _check_values(state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and (value.local if isinstance(value, ShardedTensor) else value).is_meta:
            raise CheckpointError(f"{name!r} has no value yet. Compile the model and call `prepare`, or `load` it.")


def _division(model: nn.Module, ranks: Ranks) -> tuple[int, int]:
    """The numbers of ranks and of data ranks. A rank's own state is restored only if both are as when saved."""
    return ranks.size, getattr(model, "data_size", 1)


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, extra: Mapping[str, Any] | None = None
) -> None:
    """Writes a `torch.distributed.checkpoint` folder, which replaces an earlier one only once it is complete.

    All ranks call it. `extra` names schedulers, loaders and counters: objects with `state_dict`, or plain values.
    """
    ranks = Ranks.of(model, "save", f"Cannot save to {os.fspath(path)!r}")
    read_checks()
    run = _agreed_run(model, optimizer, extra, ranks)
    for module in run.modules.values():
        _materialize(module)
    entries, tied, values = ranks.each(partial(_collect, run))
    _check_same_names([".".join(key[1:]) for key in entries if key[0] == "sharded"], ranks)
    if ranks.size == 1 and any(isinstance(x, ShardedTensor) and x.device_mesh.size() > 1 for x in entries.values()):
        raise CheckpointError(
            f"{ranks.failure}: the model is a plain one, which each process saves alone, but its optimizer or `extra` "
            "is sharded. Pass the compiled model as the model, and the plain one in `extra`."
        )
    prints = ranks.together(lambda: {name: fingerprint(name, state) for name, state in values.items()})
    own = {name: state for name, state in values.items() if prints[ranks.rank][name] != prints[0].get(name)}
    if ranks.rank:
        entries = {key: value for key, value in entries.items() if isinstance(value, ShardedTensor)}
    else:
        entries |= {("extra", name): state for name, state in values.items()}
        differing = sorted({name for each in prints for name in each if each[name] != prints[0].get(name)})
        entries["ranks", "all"] = {"division": _division(model, ranks), "differing": differing}
    entries["ranks", str(ranks.rank)] = {"random": random_state(), "extra": own}
    write_folder(Path(path), entries, tied, ranks)


def _collect(run: _Run) -> tuple[dict[EntryKey, Any], list[list[str]], dict[str, Any]]:
    entries: dict[EntryKey, Any] = {}
    tied = []
    for key, module in run.modules.items():
        state = module.state_dict(keep_vars=True)
        _check_values(state)
        entries |= {(*key, name): value for name, value in state.items()}
        tied += [group for group in tied_groups(state) if len(group) > 1 and key == ("model",)]
    for key, optimizer in run.optimizers.items():
        entries |= {key + rest: value for rest, value in optimizer_entries(optimizer, run.parameter_names()).items()}
    entries = {key: value.detach() if isinstance(value, torch.Tensor) else value for key, value in entries.items()}
    values = {}
    for name, value in run.values.items():
        values[name], sharded = split_sharded(state_of(value))
        _check_values({f"{name}.{position}": tensor for position, tensor in sharded.items()})
        entries |= {("sharded", name, position): tensor for position, tensor in sharded.items()}
    return entries, tied, values


@dataclass
class _Matched:
    """What a checkpoint has for a run, checked but not yet copied."""

    weights: list[SavedWeights] = field(default_factory=list)
    optimizers: list[OptimizerState] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    random: dict[str, Any] | None = None
    absent: list[str] = field(default_factory=list)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: MutableMapping[str, Any] | None = None,
    strict: bool = True,
) -> Loaded:
    """Reads what `save` wrote, or a Hugging Face safetensors folder. Each rank reads only what it holds.

    All ranks call it. A damaged or mismatched checkpoint is refused before anything changes. The objects in `extra`
    are restored in place, and its plain values replaced. With `strict=False`, what only one side has is passed over.
    """
    ranks = Ranks.of(model, "load", f"Cannot load {os.fspath(path)!r}")
    run = _agreed_run(model, optimizer, extra, ranks)
    source = open_checkpoint(Path(path).absolute(), ranks)
    found = ranks.each(partial(_find, source, run, strict, ranks))
    ranks.together(lambda: [restore(extra, name, found.values[name]) for name in run.values if name in found.values])  # type: ignore[arg-type, func-returns-value]
    for state in found.optimizers:
        state.restore_groups()
    for weights in found.weights:
        states = found.optimizers if weights.module is model else []
        fill = partial(ranks.together, partial(_fill, weights, states))
        if not (hasattr(weights.module, "defer") and weights.module.defer(fill, weights.names)):  # type: ignore[operator]
            fill()
    if found.random is not None:
        restore_random_state(found.random)
    loaded = Loaded(found.values)
    loaded.missing_keys = [name for weights in found.weights for name in weights.missing] + found.absent
    loaded.unexpected_keys = [name for weights in found.weights for name in weights.unexpected]
    return loaded


def _fill(weights: SavedWeights, states: list[OptimizerState]) -> None:
    store = getattr(getattr(weights.module, "compiler", None), "weights", None)
    if isinstance(store, Weights):  # A weight that is frozen now may have been trained before the save.
        store.give_masters({id(parameter) for state in states for parameter in state.trained()})
    weights.fill()
    for state in states:
        state.fill()


def _find(source: Folder | Safetensors, run: _Run, strict: bool, ranks: Ranks) -> _Matched:
    if isinstance(source, Folder):
        found = _find_in_folder(source, run, strict, ranks)
    else:
        found = _Matched([match_weights(run.modules["model",], source.tensors, strict, published=True)])
        found.absent = [key[-1] for key in (*run.modules, *run.optimizers)][1:] + list(run.values)
    if strict and found.absent:
        raise CheckpointError(f"it has no state for {listing(found.absent)}. Leave that out, or pass strict=False.")
    return found


def _find_in_folder(folder: Folder, run: _Run, strict: bool, ranks: Ranks) -> _Matched:
    found, names = _Matched(), run.parameter_names()
    for key, module in run.modules.items():
        entries = folder.under(*key)
        if key == ("model",):  # stock `dcp.save` may have been given the bare `state_dict`
            entries, tied = entries or folder.under(), folder.manifest.tied if folder.manifest else []
        elif not entries:
            found.absent.append(key[-1])
            continue
        stored = {".".join(map(str, rest)): value for rest, value in entries.items()}
        found.weights.append(match_weights(module, stored, strict, tied if key == ("model",) else []))
    for key, optimizer in run.optimizers.items():
        if (*key, "kind") in folder.keys:
            found.optimizers.append(match_optimizer(optimizer, names, folder.under(*key)))
        else:
            found.absent.append(key[-1])
    if folder.manifest:
        shared = folder.value("ranks", "all")
        own = folder.value("ranks", str(ranks.rank % shared["division"][0]))
        found.random = own["random"]
        found.values = {key[1]: folder.value(*key) for key in folder.keys if key[0] == "extra"}
        if shared["division"] == _division(run.modules["model",], ranks):
            found.values |= own["extra"]
        elif differing := [name for name in shared["differing"] if name in run.values]:
            message = f"{listing(differing)} differed between the ranks of another mesh; all ranks now take rank 0's."
            warnings.warn(message, stacklevel=2)
        for name, state in found.values.items():
            if sharded := {position: stored for (position,), stored in folder.under("sharded", name).items()}:
                found.values[name] = join_sharded(state, sharded, state_of(run.values.get(name)))
    found.absent += [name for name in run.values if name not in found.values]
    return found


def full_state_dict(model: nn.Module, dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Full CPU copies on rank 0, with ties kept, and an empty dictionary on other ranks. All ranks call it.

    `dtype` applies to floating-point tensors.
    """
    ranks = Ranks.of(model, "full_state_dict", "Cannot gather the model")
    _materialize(model)
    state = model.state_dict(keep_vars=True)
    ranks.together(partial(_check_values, state))
    fulls: dict[str, Any] = {}
    for group in tied_groups(state):
        value = state[group[0]]
        if isinstance(value, torch.Tensor):
            value = _gathered(value, dtype if dtype and value.is_floating_point() else value.dtype, ranks)
        fulls |= dict.fromkeys(group, value)
    return {} if ranks.rank else {name: fulls[name] for name in state}


def _gathered(tensor: torch.Tensor, dtype: torch.dtype, ranks: Ranks) -> torch.Tensor | None:
    full = source = tensor.detach()
    if isinstance(tensor, ShardedTensor):
        source = values_of(tensor.memory)
        full = tensor.memory.distribution.gather(source.to(dtype), destination=0)
    if ranks.rank:
        return None
    return full.to("cpu", dtype, copy=full is source, memory_format=torch.contiguous_format).contiguous()
