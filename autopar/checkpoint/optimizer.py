"""An optimizer's state, keyed by parameter name so that it loads on any mesh, and before the first step.

("state", "head.weight", "exp_avg")     a tensor, sharded as its parameter is
("param_groups",)                       the groups, with names for parameters
("kind",)                               "AdamW"
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from autopar.checkpoint.folder import EntryKey
from autopar.checkpoint.stored import StoredTensor
from autopar.checkpoint.weights import listing
from autopar.errors import CheckpointError
from autopar.parameters.sharded import ShardedTensor

# How an optimizer computes depends on the machine; what it computes does not.
_IMPLEMENTATION = ("foreach", "fused", "capturable")


def _parameters(optimizer: Optimizer, names: Mapping[int, str]) -> list[dict[str, torch.Tensor]]:
    """Each group's parameters by name. One from outside the model, such as a loss's own weight, is numbered."""
    groups: list[dict[str, torch.Tensor]] = []
    outsiders = 0
    for group in optimizer.param_groups:
        groups.append({})
        for parameter in group["params"]:
            outsiders += id(parameter) not in names
            groups[-1][names.get(id(parameter), f"(parameter {outsiders} outside the model)")] = parameter
    return groups


def optimizer_entries(optimizer: Optimizer, names: Mapping[int, str]) -> dict[EntryKey, Any]:
    """`names` gives each of the model's parameters, by `id`, its name."""
    groups = _parameters(optimizer, names)
    entries: dict[EntryKey, Any] = {
        ("kind",): type(optimizer).__name__,
        ("param_groups",): [{**group, "params": list(named)} for group, named in zip(optimizer.param_groups, groups)],
    }
    for name, parameter in (item for named in groups for item in named.items()):
        entries |= {("state", name, key): value for key, value in optimizer.state.get(parameter, {}).items()}
    return entries


@dataclass(frozen=True)
class OptimizerState:
    """What a checkpoint has for one optimizer."""

    optimizer: Optimizer
    groups: list[dict[str, Any]]
    states: list[dict[str, Any]]  # in the order of the optimizer's parameters

    def restore_groups(self) -> None:
        """Needs no memory, so it never waits for the first plan: a script may set the learning rate before that."""
        current = self.optimizer.state_dict()["param_groups"]
        kept = [{key: group[key] for key in (*_IMPLEMENTATION, "params") if key in group} for group in current]
        groups = [group | saved | own for group, saved, own in zip(current, self.groups, kept)]
        self.optimizer.load_state_dict({"state": {}, "param_groups": groups})

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def trained(self) -> list[torch.Tensor]:
        return [parameter for parameter, state in zip(self.parameters, self.states) if state]

    def fill(self) -> None:
        parameters = self.parameters
        # A 0-dimensional parameter has the shape of its counters, so only the other parameters can tell those apart.
        counters = {"step"} | {
            key
            for parameter, state in zip(parameters, self.states)
            for key, value in state.items()
            if isinstance(value, StoredTensor) and parameter.ndim and not value.shape
        }
        states = {
            index: {key: _value(value, None if key in counters else parameter) for key, value in state.items()}
            for index, (parameter, state) in enumerate(zip(parameters, self.states))
            if state
        }
        self.optimizer.load_state_dict({"state": states, "param_groups": self.optimizer.state_dict()["param_groups"]})


def _value(value: Any, parameter: torch.Tensor | None) -> Any:
    if not isinstance(value, StoredTensor):
        return value
    return value.read_like(parameter if isinstance(parameter, ShardedTensor) else None)


def match_optimizer(optimizer: Optimizer, names: Mapping[int, str], entries: Mapping[EntryKey, Any]) -> OptimizerState:
    advice = "Build the optimizer as it was when saved, or leave it out to start its state afresh."
    kind, saved, groups = entries["kind",], entries["param_groups",], _parameters(optimizer, names)
    if kind != type(optimizer).__name__:
        raise CheckpointError(f"it holds the state of {kind}, not of {type(optimizer).__name__}. {advice}")
    if len(saved) != len(groups):
        raise CheckpointError(f"its optimizer has {len(saved)} parameter groups, not {len(groups)}. {advice}")
    for index, (group, named) in enumerate(zip(saved, groups)):
        if differing := sorted(set(group["params"]) ^ set(named)):
            raise CheckpointError(f"its optimizer's group {index} differs in {listing(differing)}. {advice}")
    states: dict[str, dict[str, Any]] = {name: {} for named in groups for name in named}
    for key, value in entries.items():
        if key[0] == "state":
            states[key[1]][key[2]] = value
    settings = [{key: value for key, value in group.items() if key != "param_names"} for group in saved]
    return OptimizerState(optimizer, settings, list(states.values()))
