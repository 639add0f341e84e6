"""Attention under a described mask as torch's flex attention, which skips hidden blocks and reads no value on the host.

It is off unless `AUTOPAR_UNTRIED` names "flex", because it has not been run on a GPU.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from autopar.ops.host import untried

_NARROWEST = 16  # head


def is_enabled(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    return device.type == "cuda" and dtype.itemsize <= 4 and width >= _NARROWEST and untried("flex")


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def block_mask(
    shape: Sequence[int], band: tuple[int | None, int | None], conditions: Sequence[Any], device: torch.device
) -> BlockMask:
    """The arguments are the fields of a `Mask`."""
    (samples, _, queries, keys), (lowest, highest) = shape, band
    tests = [
        (getattr(torch, relation), key.expand(samples, keys).contiguous(), query.expand(samples, queries).contiguous())
        for relation, key, query in conditions
    ]

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key >= 0 if lowest is None else key - query >= lowest
        seen = seen if highest is None else seen & (key - query <= highest)
        for compare, of_keys, of_queries in tests:
            seen = seen & compare(of_keys[sample, key], of_queries[sample, query])
        return seen

    return _compiled(create_block_mask)(visible, samples if tests else None, None, queries, keys, device=device)


def attend_flex(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None
) -> tuple[Tensor, Tensor]:
    options = {"block_mask": mask, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    output, extra = _compiled(flex_attention)(query, key, value, return_aux=AuxRequest(lse=True), **options)
    return output, extra.lse


def attend_flex_backward(
    gradient: Tensor, operands: Sequence[Tensor], mask: BlockMask, scale: float | None
) -> tuple[Tensor, ...]:
    """Runs the forward kernel again, since torch offers the backward one only through autograd."""
    query, key, value = leaves = [x.detach().requires_grad_() for x in operands]
    with torch.enable_grad():
        output, _ = attend_flex(query, key, value, mask, scale)
    return torch.autograd.grad(output, leaves, gradient)
