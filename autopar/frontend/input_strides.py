"""How an input lies in memory, apart from its sizes. It decides whether `contiguous()` and `reshape()` copy.

>>> stride_pattern(torch.empty(4, 6).t())       # innermost dimension first
((0, 'dense'), (1, 'dense'))
>>> stride_pattern(torch.empty(4, 6)[:, :5])
((1, 'dense'), (0, 'gap'))
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.capture.shapes import innermost_first

# Empty for a contiguous tensor. A "tied" dimension has the stride of the one before it, as after `unfold`.
StridePattern = tuple[tuple[int, str], ...]


def stride_pattern(x: Tensor) -> StridePattern:
    # The stride of a dimension of size 1 means nothing, except that it can mark a tensor as channels-last.
    channels_last = x.ndim in (4, 5) and x.stride(1) == 1 and x.shape[2:].numel() > 1
    if not x.numel() or (x.is_contiguous() and not channels_last):
        return ()
    pattern, dense, last, shape, strides = [], 1, 0, x.shape, x.stride()
    for dim in innermost_first(shape, strides):
        if shape[dim] == 1:
            pattern += [(dim, "dense")] * channels_last
        elif strides[dim] == 0:
            pattern.append((dim, "broadcast"))
        else:
            pattern.append((dim, {dense: "dense", last: "tied"}.get(strides[dim], "gap")))
            dense, last = strides[dim] * shape[dim], strides[dim]
    return tuple(pattern)


def example_input(like: Tensor, shape: Sequence[int], pattern: StridePattern) -> Tensor:
    """A meta tensor with that shape and pattern, and otherwise like `like`."""
    kinds, strides, dense, last = dict(pattern), [0] * len(shape), 1, 0
    for dim in [*kinds, *(dim for dim in reversed(range(len(shape))) if dim not in kinds)]:
        if kinds.get(dim) != "broadcast":
            last = strides[dim] = last if kinds.get(dim) == "tied" else dense + (kinds.get(dim) == "gap")
            dense = strides[dim] * max(shape[dim], 1)
    return torch.empty_strided(shape, strides, dtype=like.dtype, device="meta", requires_grad=like.requires_grad)
