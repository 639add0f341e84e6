"""`routed_experts`, for hand-written models, and the same in the place of the experts of transformers' models."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autopar.capture.patches import patched
from autopar.errors import CaptureError
from autopar.ops.experts import expert_lookup, expert_matmul, expert_outer, expert_sums, from_pairs, to_pairs

# Each backward is made of these functions again, so they have derivatives of any order.


class _ToPairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, k: int) -> Tensor:
        ctx.options = k, x.ndim == 2
        return to_pairs(x, k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _FromPairs.apply(gradient, *ctx.options), None


class _FromPairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, k: int, summed: bool) -> Tensor:
        ctx.k = k
        return from_pairs(rows, k, summed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _ToPairs.apply(gradient, ctx.k), None, None


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(rows, experts, weight)
        ctx.transposed = transposed
        return expert_matmul(rows, experts, weight, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows, experts, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        sides = (gradient, rows) if ctx.transposed else (rows, gradient)
        # The weight's comes first, so that it is ready to fill the wait for the tokens' all-to-all.
        of_weight = _Outer.apply(*sides, experts, len(weight)) if needed[2] else None
        return (
            _Matmul.apply(gradient, experts, weight, not ctx.transposed) if needed[0] else None,
            None,
            of_weight,
            None,
        )


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, experts: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(left, right, experts)
        return expert_outer(left, right, experts, count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        left, right, experts = ctx.saved_tensors
        return _Matmul.apply(right, experts, gradient, True), _Matmul.apply(left, experts, gradient, False), None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(experts)
        ctx.count = len(table)
        return expert_lookup(experts, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, _Sums.apply(gradient, *ctx.saved_tensors, ctx.count)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(experts)
        return expert_sums(rows, experts, count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Lookup.apply(*ctx.saved_tensors, gradient), None, None


def routed_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor], Tensor],
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """A mixture of experts that drops no token. It runs in eager mode too, and under `ep` its experts are sharded.

    For each token it is the sum over its k `experts` e, each times its entry of `weights`, of
    `linear(activation(linear(x, up[e], up_bias[e])), down[e], down_bias[e])`. The shapes are `x` (..., width),
    `experts` and `weights` (..., k), `up` (count, hidden, width) and `down` (count, out, hidden after the activation).
    `activation` gets a matrix, and must treat each row by itself.
    """
    tables = [up, down, *(bias for bias in (up_bias, down_bias) if bias is not None)]
    fits = x.ndim == experts.ndim > 0 and experts.shape == weights.shape and experts.shape[:-1] == x.shape[:-1]
    fits = fits and up.ndim == down.ndim == 3 and up.shape[2] == x.shape[-1] and experts.shape[-1] > 0
    fits = fits and all(bias is None or bias.shape == w.shape[:2] for bias, w in ((up_bias, up), (down_bias, down)))
    if not fits or len(up) != len(down) or experts.is_floating_point():
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, experts, weights, *tables))
        raise CaptureError(
            f"routed_experts got the shapes {shapes}. It needs x (..., width), whole numbers in experts (..., k), "
            "weights (..., k), up (count, hidden, width), down (count, out, hidden), and biases (count, hidden or out)."
        )
    tokens, experts, weights = (each.reshape(-1, each.shape[-1]) for each in (x, experts, weights))
    first, second = (tuple(map(_autocast, layer)) for layer in ((up, up_bias), (down, down_bias)))
    return _mixture(tokens, experts, weights, first, second, activation, True).reshape(*x.shape[:-1], -1)


def _autocast(x: Tensor | None) -> Any:
    if x is None or x.dtype is torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def _mixture(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    up: Any,
    down: Any,
    activation: Callable[[Tensor], Tensor],
    transposed: bool,
    norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`up` and `down` are each a weight with its bias. The matmuls run in the weights' type."""
    k, dtype = int(experts.shape[1]), up[0].dtype

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None) -> Tensor:
        # Scaling before the matmul, on the expert's rank, spares the backward pass a copy of each pair's result.
        rows = _Matmul.apply((rows if scale is None else rows * scale).to(dtype), experts, weight, transposed)
        if bias is None:
            return rows
        bias = _Lookup.apply(experts, bias)
        return rows + (bias if scale is None else bias * scale).to(dtype)

    rows, scale = _ToPairs.apply(x.to(dtype), k), _ToPairs.apply(weights.unsqueeze(2), k)
    rows = activation(linear(rows, *up))
    if norm is None:
        rows = linear(rows, down[0], down[1], scale)
    else:
        rows = (norm(linear(rows, *down), to_pairs(experts.unsqueeze(2), k).squeeze(1)) * scale).to(dtype)
    return _FromPairs.apply(rows, k, True).to(x.dtype).clone()  # The model may write to it.


def stock_experts() -> AbstractContextManager[None]:
    """Has transformers' `ExpertsInterface` answer with ours, wherever it would pick one of its own plain forms."""
    library: Any = sys.modules.get("transformers.integrations.moe")
    if library is None:
        return nullcontext()
    interface = library.ALL_EXPERTS_FUNCTIONS
    original = interface.get_interface
    names = ("grouped_mm_experts_forward", "batched_mm_experts_forward", "auto_experts_forward")
    plain = [getattr(library, name, None) for name in names]

    def get_interface(name: str | None, default: Callable[..., Tensor]) -> Callable[..., Tensor]:
        stock = original(name, default)

        def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
            given = (*args, *kwargs.values())
            ordered = list(kwargs) == ["hidden_states", "top_k_index", "top_k_weights"][len(args) :]
            usual = ordered and len(given) == 3 and all(isinstance(each, Tensor) and each.ndim == 2 for each in given)
            if not usual or getattr(module, "_is_expert_parallel", False):
                return stock(module, *args, **kwargs)
            return _stock_mixture(module, given[0], given[1], given[2], autocast=stock is default)

        return forward if stock is default or stock in plain else stock

    return patched(interface, "get_interface", get_interface)


def _stock_mixture(module: Any, x: Tensor, experts: Tensor, weights: Tensor, autocast: bool) -> Tensor:
    """Reads the attributes that the interface promises. Its grouped matmuls ignore autocast, and its loop does not."""
    gated = getattr(module, "has_gate", True)
    layers = [
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None)
        for name in ("gate_up_proj" if gated else "up_proj", "down_proj")
    ]
    up, down = (tuple(map(_autocast, layer)) for layer in layers) if autocast else layers
    norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    activation = module._apply_gate if gated else module.act_fn
    return _mixture(x, experts, weights, up, down, activation, not module.is_transposed, norm)
