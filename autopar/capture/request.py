"""What to trace."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autopar.capture.guards.checks import Guards
from autopar.capture.trees import Template

Key = tuple[str, str]  # an output of the graph: its kind and its name
LOSS: Key = ("loss", "")


@dataclass(frozen=True)
class Request:
    """One way of calling the model. Tensors are read for their shape, strides and type alone."""

    template: Template  # of the arguments by name, with the target under TARGET
    positional: tuple[str, ...]  # the names that were passed by position
    inputs: Mapping[str, torch.Tensor]
    device: torch.device
    loss: bool = True
    output: bool = False
    differentiate: tuple[Key, ...] | None = (LOSS,)  # None: the output's loss if it has one, else all of it
    grad_enabled: bool = True
    generates: bool = False  # whether `generate` makes the call
    watched: tuple[str, ...] = ()  # the modules whose outputs are results too
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None
    metrics: Mapping[str, Callable[[Any, Any], torch.Tensor]] = field(default_factory=dict)
    param_dtype: torch.dtype | None = None
    symbolic: Mapping[tuple[str, int], int] = field(default_factory=dict)  # (input, dimension): its symbol's number
    guards: Guards | None = None  # is told what Python state the trace read

    @property
    def held(self) -> list[Any]:
        """The user's objects, besides the model, that the trace is handed."""
        return [self.loss_fn, *self.metrics.values(), self.template]


TARGET = "target"
