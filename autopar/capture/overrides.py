"""Functions that are traced in a form of our own, because torch's would hide what may be cut."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from autopar.rules.attention import attention, attention_backward

Tensor = torch.Tensor


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        output, logsumexp = attention(query, key, value, mask, *options)
        ctx.save_for_backward(query, key, value, output, logsumexp, mask)
        ctx.options = options
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


def _autocast(x: Tensor) -> Tensor:
    cast = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if cast else x


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    fused = (
        torch.backends.cuda.flash_sdp_enabled()  # sdpa_kernel sets this for every device
        and query.ndim == key.ndim == 4
        and key.shape == value.shape
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
        and dropout_p == 0
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
        and not (query.is_cuda and (query.dtype == torch.float64 or query.shape[3] % 8))
    )
    if not fused:
        with sdpa_kernel(SDPBackend.MATH):
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)  # type: ignore[arg-type]
    if attn_mask is not None:
        attn_mask = _autocast(attn_mask)[(None,) * (4 - attn_mask.ndim)]
    return _Attention.apply(_autocast(query), _autocast(key), _autocast(value), attn_mask, bool(is_causal), scale)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """In plain reductions, so that the classes may be cut, and the count of labels depends on the labels alone."""
    dim = min(1, input.ndim - 1)
    by_class = not target.is_floating_point() and target.shape == input.shape[:dim] + input.shape[dim + 1 :]
    if not by_class or size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    counted = target != ignore_index
    target = torch.where(counted, target, 0).long()
    highest = x.detach().amax(dim, keepdim=True)
    normaliser = (x - highest).exp().sum(dim).log() + highest.squeeze(dim)
    losses = normaliser - x.gather(dim, target.unsqueeze(dim)).squeeze(dim)
    weights = counted.to(x.dtype)
    if weight is not None:
        weights = weights * weight[target]
        losses = losses * weights
    if label_smoothing:
        every = normaliser.unsqueeze(dim) - x
        every = every if weight is None else every * weight.reshape(-1, *[1] * (x.ndim - dim - 1))
        losses = (1 - label_smoothing) * losses + label_smoothing * every.mean(dim)
    losses = torch.where(counted, losses, 0.0)
    if reduction != "none":
        losses = losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
    return losses if torch.is_autocast_enabled(x.device.type) else losses.to(input.dtype)


OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.cross_entropy: _cross_entropy,
}


class Overrides(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return OVERRIDES.get(function, function)(*args, **(kwargs or {}))
