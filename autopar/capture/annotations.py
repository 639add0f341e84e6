"""Pins written inside a model."""

import json
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from autopar.errors import PlanError
from autopar.ir.mesh import Mesh
from autopar.ops.library import pin

TRACING: ContextVar[bool] = ContextVar("tracing", default=False)


class _PinFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *options: Any) -> torch.Tensor:
        return pin(x, *options)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return gradient, None, None, None


def _pinned(x: torch.Tensor, spec: Sequence[Any], mesh: Mesh | None, barrier: bool) -> torch.Tensor:
    if not TRACING.get():
        return x
    if not isinstance(spec, (tuple, list)):
        raise PlanError(f"The spec {spec!r} must be a tuple with one entry a dimension, such as ('dp', None).")
    text = json.dumps(spec, default=lambda entry: "..." if entry is ... else repr(entry))
    return _PinFunction.apply(x, text, barrier, list(mesh.process_ids) if mesh else [])


def shard_tensor(x: torch.Tensor, spec: Sequence[Any], mesh: Mesh | None = None) -> torch.Tensor:
    """Pins the layout of a value, and with a sub-mesh its pipeline stage. Outside `compile` it returns `x`."""
    return _pinned(x, spec, mesh, barrier=False)


def reshard(x: torch.Tensor, spec: Sequence[Any], mesh: Mesh | None = None) -> torch.Tensor:
    """Like `shard_tensor`, but the layout does not flow back to what produced `x`."""
    return _pinned(x, spec, mesh, barrier=True)
