"""`flex_attention` as `scaled_dot_product_attention` under its `mask_mod`, which a rewrite may then describe.

A `score_mod`, and the statistics if someone reads them, take the quadratic form.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_mask, noop_mask

from autopar.capture.decompositions.attention import scaled_dot_product_attention
from autopar.errors import CaptureError
from autopar.torch_private import FLEX_ONE_BLOCK, TransformGetItemToIndex

Tensor = torch.Tensor
native_flex_attention = torch.ops.higher_order.flex_attention


def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: tuple[Any, ...], scale: float, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and largest score, to base 2."""
    block_size, mask_mod = block_mask[-2:]
    if mask_mod is noop_mask and block_size != FLEX_ONE_BLOCK:
        raise CaptureError(
            "flex_attention is given a BlockMask with no mask_mod. Compiled, it follows the blocks, and uncompiled it "
            "ignores them. Give the BlockMask a mask_mod that hides the same keys, or pass block_mask=None."
        )
    mask = _mask(mask_mod, query, key)
    key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    group, precise = query.shape[1] // key.shape[1], torch.promote_types(query.dtype, torch.float32)
    scores = query.to(precise) @ key.repeat_interleave(group, 1).to(precise).mT * scale
    scores = torch.where(mask, _modified(score_mod, scores), -math.inf)
    largest = scores.detach().amax(-1)
    blind = largest.isneginf()
    scores = scores.masked_fill(blind.unsqueeze(-1), 0)
    if _keeps_scores(score_mod):
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    else:
        weights = scores.softmax(-1).masked_fill(blind.unsqueeze(-1), 0).to(query.dtype)
        output = weights @ value.repeat_interleave(group, 1).to(query.dtype)
    return output, scores.logsumexp(-1).masked_fill(blind, -math.inf) / math.log(2), largest / math.log(2)


def _mask(mask_mod: Callable[..., Tensor], query: Tensor, key: Tensor) -> Tensor:
    """With a size of 1 for the samples or the heads if it is the same for all. The first mask is never computed."""
    lengths = query.shape[2], key.shape[2], query.device
    full = create_mask(mask_mod, query.shape[0], query.shape[1], *lengths)
    samples, heads = (None if full.stride(dim) == 0 else query.shape[dim] for dim in (0, 1))
    return create_mask(mask_mod, samples, heads, *lengths)


def _modified(score_mod: Callable[..., Tensor], scores: Tensor) -> Tensor:
    for dim in reversed(range(4)):
        score_mod = torch.vmap(score_mod, (0, *(0 if each == dim else None for each in range(4))))
    with TransformGetItemToIndex():
        return score_mod(scores, *(torch.arange(size, device=scores.device) for size in scores.shape))


def _keeps_scores(score_mod: Callable[..., Any]) -> bool:
    """Whether it returns its score untouched. It is given objects with which nothing else can be done."""
    score = object()
    try:
        return score_mod(score, *[object()] * 4) is score
    except Exception:  # It has just run on real scores, so the objects are what it failed on.
        return False
