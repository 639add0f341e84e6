"""Ops that are traced as simpler ones, which have rules. One that returns NotImplemented is traced as it is."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from autopar.capture.decompositions.losses import REDUCED_LOSSES
from autopar.capture.decompositions.statistics import STATISTICS
from autopar.capture.decompositions.strides import STRIDES
from autopar.ops.attention import attention, attention_backward
from autopar.rules.registry import overloads
from autopar.torch_private import get_decompositions, tree_map_only

aten = torch.ops.aten

_FROM_TORCH = [
    # Decomposed, a loss's count depends on the labels alone.
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.nll_loss2d_forward, aten.nll_loss2d_backward),
    # Torch's kernels for these do the same, step by step.
    *(aten.logsumexp, aten.trace, aten.addr, aten.norm, aten.dist, aten.renorm, aten.block_diag),
    *(aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle, aten.affine_grid_generator),
    *(aten.glu, aten.glu_backward),
    *(aten._unsafe_masked_index, aten._unsafe_masked_index_put_accumulate, aten.cudnn_batch_norm_backward),
]
_CUDNN_SAMPLING = 0, 0, True  # bilinear, zeros outside, aligned corners: the one case that torch gives to cuDNN
_VIEWS = "alias diagonal expand narrow permute split_with_sizes squeeze t transpose unbind unfold unsqueeze view"


def _copied_view(view: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0].clone(memory_format=torch.contiguous_format)
    return tree_map_only(Tensor, torch.Tensor.contiguous, view(x, *args[1:], **kwargs))


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> Any:
    """One op a gradient: they are sharded differently, and a schedule may run the weight's later."""
    *options, (of_x, of_weight, of_bias) = rest
    if of_x != of_weight and not of_bias:
        return NotImplemented
    kernel = aten.convolution_backward.default
    return (
        kernel(gradient, x, weight, None, *options, [True, False, False])[0] if of_x else None,
        kernel(gradient, x, weight, None, *options, [False, True, False])[1] if of_weight else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if of_bias else None,
    )


def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    """A broadcast and a reshape, so that the copies are a factor that can be sharded."""
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    spaced = x.reshape([n for size in shape for n in (1, size)])
    copies = spaced.expand([n for pair in zip(counts, shape) for n in pair])
    copies = copies.clone(memory_format=torch.contiguous_format)
    return copies.reshape([count * size for count, size in zip(counts, shape)])


def _addbmm(x: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


def _trilinear(*args: Any) -> Tensor:
    factors = []
    for factor, missing in zip(args[:3], args[3:6]):
        dims = [dim for dim in range(factor.ndim + len(missing)) if dim not in missing]
        factors += [factor, dims]
    return torch.einsum(*factors, [dim for dim in range(args[0].ndim + len(args[3])) if dim not in args[6]])


def _native_attention(kernel: Any, count: int) -> Callable[..., Any]:
    def decomposition(*args: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
        dropout, causal = [*args[count:], False, False][:2]
        if dropout or (causal and attn_mask is not None):
            return NotImplemented
        mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        return kernel(*args[:count], mask, causal, scale)

    return decomposition


def _cudnn_grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(x, grid, *_CUDNN_SAMPLING)


def _cudnn_grid_sampler_backward(x: Tensor, grid: Tensor, gradient: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(gradient, x, grid, *_CUDNN_SAMPLING, [True, True])


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions(_FROM_TORCH),
        **{
            op: partial(_copied_view, getattr(aten, name))
            for name in _VIEWS.split()
            for op in overloads(getattr(aten, f"{name}_copy"))
        },
        **REDUCED_LOSSES,
        **STATISTICS,
        **STRIDES,
        aten.convolution_backward.default: _convolution_backward,
        aten.repeat.default: _repeat,
        aten.addbmm.default: _addbmm,
        aten._trilinear.default: _trilinear,
        aten.cudnn_grid_sampler.default: _cudnn_grid_sampler,
        aten.cudnn_grid_sampler_backward.default: _cudnn_grid_sampler_backward,
        aten._scaled_dot_product_flash_attention_for_cpu.default: _native_attention(attention, 3),
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _native_attention(attention_backward, 6),
    }
