"""`scaled_dot_product_attention` as one op with its own backward, wherever its arguments allow that."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from autopar.capture.derivatives import is_transformed
from autopar.ops.attention import attention, attention_backward
from autopar.ops.dropout_attention import dropout_attention, dropout_attention_backward, quadratic_form
from autopar.ops.hashing import draw_keys, threshold

Tensor = torch.Tensor
native_attention = F.scaled_dot_product_attention
_FEW_SCORES = 256**2  # of one head. So few are quicker to save for the backward pass than to make again.
_DROPS_BY_BLOCKS_ON_CUDA = False  # It has not been timed there, where Inductor fuses the quadratic form.


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        output, logsumexp = attention(query, key, value, mask, *options)
        ctx.save_for_backward(query, key, value, output, logsumexp, mask)
        ctx.options = options
        return output.clone()  # The model may write to it. The graph keeps no such copy.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return *attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None
        (*inputs, _, _, mask), (causal, scale) = ctx.saved_tensors, ctx.options
        options = {"attn_mask": mask, "is_causal": causal, "scale": scale, "enable_gqa": True}
        return *_differentiable(lambda *x: _unfused(*x, **options), inputs, gradient), None, None, None


class _DropoutAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, p, ctx.causal, scale = arguments
        ctx.save_for_backward(*tensors)
        ctx.options = p, [], [], [], None, 0 if ctx.causal else None, -math.inf, scale
        return dropout_attention(*tensors, *ctx.options).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return *dropout_attention_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 6
        (*inputs, rows, columns, mask), (p, *_, scale) = ctx.saved_tensors, ctx.options
        if ctx.causal:
            mask = gradient.new_ones(rows.shape[2], columns.shape[0], dtype=torch.bool).tril()
        gradients = _differentiable(lambda *x: quadratic_form(*x, rows, columns, mask, p, scale), inputs, gradient)
        return *gradients, *[None] * 6


def _differentiable(unfused: Any, saved: list[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    """With create_graph=True the gradients need a derivative of their own, which the backward ops lack."""
    # Each gets a gradient of its own, even if they are one tensor.
    inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in saved]
    with torch.autocast(gradient.device.type, enabled=False):
        return torch.autograd.grad(unfused(*inputs), inputs, gradient, create_graph=True)


def _unfused(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return native_attention(*args, **kwargs)


def _autocast(x: Tensor) -> Tensor:
    cast = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if cast else x


def _suits_kernels(query: Tensor, value: Tensor) -> bool:
    """`sdpa_kernel` picks among kernels that agree, but for the math one, which upcasts from half precision."""
    flags = torch.backends.cuda  # they hold for every device
    allowed = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    refused = query.is_cuda and (query.dtype == torch.float64 or query.shape[3] % 8 or value.shape[3] % 8)
    return (allowed or query.dtype.itemsize >= 4) and not refused


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = [_autocast(x) for x in (query, key, value)]
    fused = (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
        and all(x.numel() != 0 and x.dtype == operands[0].dtype and not is_transformed(x) for x in operands)
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
        and (_suits_kernels(operands[0], value) if dropout_p == 0 else _drops_by_blocks(dropout_p, query, key))
    )
    if not fused:
        return _unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None:
        attn_mask = _autocast(attn_mask)[(None,) * (4 - attn_mask.ndim)]
    if dropout_p != 0:
        keys = draw_keys(query.detach(), [*query.shape[:3], key.shape[2]])
        return _DropoutAttention.apply(*operands, *keys, attn_mask, dropout_p, bool(is_causal), scale)
    if (width := value.shape[3]) == query.shape[3]:
        return _Attention.apply(*operands, attn_mask, bool(is_causal), scale)
    # The kernels take one width. Zeros add nothing to a score, and give columns of the output that are dropped.
    widest, scale = max(width, query.shape[3]), int(query.shape[3]) ** -0.5 if scale is None else scale
    operands = [x if x.shape[3] == widest else F.pad(x, (0, widest - x.shape[3])) for x in operands]
    return _Attention.apply(*operands, attn_mask, bool(is_causal), scale)[..., :width].contiguous()


def _drops_by_blocks(p: Any, query: Tensor, key: Tensor) -> bool:
    few = statically_known_true(query.shape[2] * key.shape[2] < _FEW_SCORES)
    tried = not query.is_cuda or _DROPS_BY_BLOCKS_ON_CUDA
    return tried and not few and isinstance(p, float) and 0 < p < 1 and threshold(1 - p) < 2**31
