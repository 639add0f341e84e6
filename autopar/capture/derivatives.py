"""Keeps derivatives that autopar cannot take from being dropped: second ones, and those of forward mode.

Torch's `once_differentiable` is not enough. It looks at the incoming gradients alone, which are constants in
`grad(f(x).sum(), x, create_graph=True)`, and the terms that depend on `x` and on the weights are then dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autopar.errors import Error

OptionalTensors = Sequence[Tensor | None]


def is_transformed(x: Tensor) -> bool:
    """Whether `x` has a forward-mode tangent, or belongs to a `torch.func` transform."""
    return torch.func.debug_unwrap(x, recurse=False) is not x or forward_ad.unpack_dual(x).tangent is not None


class _FirstDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], OptionalTensors], refusal: Callable[[], Error], *_: Any) -> Any:
        ctx.refusal = refusal
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise ctx.refusal()


def first_derivative(
    compute: Callable[[], OptionalTensors], depends_on: OptionalTensors, refusal: Callable[[], Error]
) -> OptionalTensors:
    """The gradients that `compute` returns. Differentiating them by any of `depends_on` raises the `refusal`."""
    if not torch.is_grad_enabled():  # In a backward pass, only create_graph=True turns it on.
        return compute()
    return _FirstDerivative.apply(compute, refusal, *depends_on)
