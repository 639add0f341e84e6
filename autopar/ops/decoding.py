"""Kernels for one new token of each sample, as in `generate`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from autopar.ops.attention import additive_mask
from autopar.ops.host import reads_values
from autopar.ops.masks import ALL, Band, Tile, untiled_mask

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """From Hopper on, torch would pick cuDNN, which builds a kernel for each number of keys, and so for each token."""
    if reads_values(query.device):
        return scaled_dot_product_attention(query, key, value, bias, scale=scale)
    with sdpa_kernel(_WITHOUT_CUDNN):
        return scaled_dot_product_attention(query, key, value, bias, scale=scale)


def attend_one(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """The queries of a group stand as the rows of one head, so that its keys are read once and never repeated."""
    samples, heads, _, width = query.shape
    shared = key.shape[1]
    if shared == heads:
        return _attend(query, key, value, bias, scale)
    if bias is not None and bias.shape[1] != 1:
        bias = bias.reshape(len(bias), shared, heads // shared, -1)
    rows = query.reshape(samples, shared, -1, width)
    return _attend(rows, key, value, bias, scale).reshape(samples, heads, 1, -1)


def bias_for_one(
    like: Tensor, vectors: Sequence[Tensor], axes: Sequence[str], relations: Sequence[str], band: Band, *rest: Any
) -> Tensor | None:
    """A mask's one row, or None if it hides nothing. It takes what `described_mask` does, and needs no tiles."""
    fill, dtype, shape, keys = rest
    if band == (None, None) and tuple(relations) == ("true",) and axes[0].replace("_", "") in ("bk", "k"):
        visible = vectors[0].reshape(-1, 1, 1, keys)
        return None if visible.is_cpu and visible.all() else additive_mask(visible.bool(), dtype, False, fill)
    mask = untiled_mask(
        like, vectors, axes, relations, band, fill, dtype, shape, keys, vectors if like.is_cpu else None
    )
    if not mask.conditions and mask.band == (None, None):
        return None
    visible = mask.visible(Tile(ALL, slice(0, 1), slice(0, keys)))
    return additive_mask(visible.expand(-1, -1, -1, keys), dtype, False, fill)


def scalar_on(rank: Any, number: float, dtype: torch.dtype) -> Tensor:
    """A number as a tensor on the rank's device, which nothing may write to."""
    return _scalar(number, dtype, rank.device)


@lru_cache(maxsize=256)
def _scalar(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), number, dtype=dtype, device=device)
