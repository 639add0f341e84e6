"""A module's `state_dict`, matched with a checkpoint's tensors before any of them is copied."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autopar.checkpoint.pretrained import under_model_names
from autopar.checkpoint.stored import StoredTensor
from autopar.errors import CheckpointError, nearest

_NAMES_SHOWN = 5


def listing(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def tied_groups(state: Mapping[str, Any]) -> list[list[str]]:
    """The names of each distinct tensor, or other entry, of a `state_dict(keep_vars=True)`."""
    groups: dict[int | str, list[str]] = {}
    for name, value in state.items():
        groups.setdefault(id(value) if isinstance(value, torch.Tensor) else name, []).append(name)
    return list(groups.values())


@dataclass(frozen=True)
class SavedWeights:
    """What a checkpoint has for one module. `sources` has one name of each tied group, and `names` all of them."""

    module: nn.Module
    sources: dict[str, Any]
    names: list[str]
    missing: list[str]
    unexpected: list[str]

    @torch.no_grad()
    def fill(self) -> None:
        state = self.module.state_dict(keep_vars=True)
        held = set(map(id, (*self.module.parameters(), *self.module.buffers())))
        derived = {}  # extra state, and what a module's own hooks put in its `state_dict`
        for name, source in self.sources.items():
            if id(state[name]) in held:
                source.copy_to(state[name])
            else:
                derived[name] = source.read() if isinstance(source, StoredTensor) else source
        if derived:
            self.module.load_state_dict(derived, strict=False)


def match_weights(
    module: nn.Module,
    stored: Mapping[str, Any],
    strict: bool,
    tied: Iterable[Sequence[str]] = (),
    published: bool = False,
) -> SavedWeights:
    """`tied` names the tensors that were one when they were saved. `published` is for Hugging Face's files."""
    state, compiled = module.state_dict(keep_vars=True), hasattr(module, "defer")
    stored = dict(stored)
    for first, *others in (group for group in tied if group[0] in stored):
        stored |= dict.fromkeys(others, stored[first])
    stored = under_model_names(stored, module.module if compiled else module, state, published)  # type: ignore[arg-type]
    sources, names, missing = {}, [], []
    for group in tied_groups(state):
        present = [name for name in group if name in stored]
        if not present:
            missing += group
            continue
        first, *others = present
        if isinstance(state[first], torch.Tensor) and not first.endswith("_extra_state"):
            _check_tensor(first, stored[first], state[first], compiled)
        for other in others:
            if stored[other] is not stored[first] and not stored[other].equals(stored[first]):
                raise CheckpointError(
                    f"the model ties {first!r} to {other!r}, but their saved values differ. Build the model untied."
                )
        sources[first] = stored[first]
        names += group
    unexpected = sorted(name for name in stored if name not in state)
    if (strict and (missing or unexpected)) or (state and not sources):
        raise CheckpointError(_mismatch(missing, unexpected, bool(sources)))
    return SavedWeights(module, sources, names, missing, unexpected)


def _check_tensor(name: str, source: Any, tensor: torch.Tensor, compiled: bool) -> None:
    if not isinstance(source, StoredTensor) or source.shape != tensor.shape:
        found = f"has shape {tuple(source.shape)}" if isinstance(source, StoredTensor) else "is no tensor"
        raise CheckpointError(
            f"{name!r} {found} there, but has shape {tuple(tensor.shape)} in the model. "
            "Build the model with the configuration that was saved."
        )
    if tensor.is_floating_point() and source.dtype in (torch.int8, torch.uint8):
        raise CheckpointError(f"{name!r} is quantised ({source.dtype}). Load the model's unquantised weights.")
    if tensor.is_meta and not compiled:
        raise CheckpointError(f"{name!r} has no memory to load into. Call `autopar.compile` first, then `load`.")


def _mismatch(missing: list[str], unexpected: list[str], any_fit: bool) -> str:
    parts = []
    if missing:
        hint = f" (nearest there: {nearest(missing[0], unexpected)})" if unexpected else ""
        parts.append(f"it lacks {listing(missing)}{hint}")
    if unexpected:
        parts.append(f"the model has no {listing(unexpected)}")
    advice = "Pass strict=False to load the tensors that fit." if any_fit else "It belongs to another model."
    return f"{'; '.join(parts)}. {advice}"
