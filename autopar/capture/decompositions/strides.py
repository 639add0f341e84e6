"""Ops that address memory, as ops that address elements: strides are known while tracing, and not on a rank.

`x.as_strided((4, 3, 2), (5, 1, 1))` of a 4 x 5 tensor is traced as `x[:, [[0, 1], [1, 2], [2, 3]]]`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    get_proxy_slot,
    set_proxy_slot,
)

aten = torch.ops.aten


def _is_itself(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> bool:
    """Whether the view has the elements of `x`, in their order."""
    kept = [[pair for pair in zip(*layout) if pair[0] != 1] for layout in ((x.shape, x.stride()), (size, stride))]
    return offset in (None, x.storage_offset()) and kept[0] == kept[1]


def _memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _covers(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> bool:
    """Whether the view has each element of `x` once, so that it is a reshape between two permutations."""
    count = 1
    for dim in reversed(_memory_order(stride)):
        if size[dim] != 1 and stride[dim] != count:
            return False
        count *= size[dim]
    dense = x.permute(_memory_order(x.stride())).is_contiguous()
    return dense and count == x.numel() and offset in (None, x.storage_offset())


def _reread(x: Tensor, order: list[int], size: Sequence[int], new_order: list[int]) -> Tensor:
    """`x`, written to memory with its dimensions in `order`, and read back with those of `size` in `new_order`."""
    memory = x.permute(order).reshape([size[dim] for dim in new_order])
    return memory.permute([new_order.index(dim) for dim in range(len(size))])


def _address(
    x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> tuple[list[int], Tensor, tuple[Any, ...]]:
    """The dimensions of `x` in the order of memory, `x` flattened in that order, and the view as an index into that."""
    order = _memory_order(x.stride())
    memory, start = x.permute(order), 0 if offset is None else offset - x.storage_offset()
    reach = [(length - 1) * step for length, step in zip(size, stride)]
    if not memory.is_contiguous() or start < 0 or start + sum(reach) >= x.numel():
        raise NotImplementedError(
            f"as_strided({tuple(size)}, {tuple(stride)}) may reach memory that is not part of its tensor, which no "
            "rank has. Call it on a contiguous tensor that holds all of those elements, or use unfold"
        )
    # Rows that the view keeps apart stay a dimension, so the batch can still be sharded.
    by_row = bool(x.ndim and size) and (size[0], stride[0]) == (memory.shape[0], memory.stride(0))
    by_row = by_row and start + sum(reach[1:]) < stride[0]
    index = aten.full.default([], start, dtype=torch.int64, device=x.device)
    for length, step in list(zip(size, stride))[by_row:]:
        index = index.unsqueeze(-1) + torch.arange(length, device=x.device) * step
    return order, memory.reshape(size[0], -1) if by_row else memory.reshape(-1), (*[None] * by_row, index)


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    if 0 in size:
        return x.new_empty(size)
    if _is_itself(x, size, stride, offset):
        elements = x.reshape(size)
    elif _covers(x, size, stride, offset):
        elements = _reread(x, _memory_order(x.stride()), size, _memory_order(stride))
    else:
        _, flat, index = _address(x, size, stride, offset)
        elements = aten.index.Tensor(flat, index)
    return _strided_as(elements, aten.as_strided.default, x, size, stride, offset)


def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if 0 in size:
        return x.clone()
    if _is_itself(x, size, stride, offset):
        elements = source.reshape(x.shape).to(x.dtype)
    elif _covers(x, size, stride, offset):
        elements = _reread(source, _memory_order(stride), x.shape, _memory_order(x.stride())).to(x.dtype)
    else:
        order, flat, index = _address(x, size, stride, offset)
        written = aten.index_put.default(flat, index, source.to(x.dtype)).reshape([x.shape[dim] for dim in order])
        elements = written.permute([order.index(dim) for dim in range(x.ndim)])
    return _strided_as(elements, aten.as_strided_scatter.default, x, source, size, stride, offset)


def _strided_as(elements: Tensor, op: Any, *args: Any) -> Tensor:
    """`elements` with the strides that `op` would give, which the views that follow are traced by."""
    with disable_proxy_modes_tracing():
        like = op(*args)
    slot = get_proxy_slot(aten.alias.default(elements), get_proxy_mode().tracer)  # type: ignore[union-attr]
    set_proxy_slot(like, get_proxy_mode().tracer, slot)  # type: ignore[union-attr]
    return like


def _determinant(op: Any, x: Tensor) -> Any:
    """The gradient of a contiguous matrix counts on the factors being those of its transpose."""
    return op(x.mT) if x.is_contiguous() and not x.is_complex() and x.numel() and x.shape[-1] > 1 else NotImplemented


STRIDES: dict[Any, Callable[..., Any]] = {
    **{op: partial(_determinant, op) for op in (aten._linalg_det.default, aten._linalg_slogdet.default)},
    aten.as_strided.default: _as_strided,
    aten.as_strided_copy.default: lambda *args: _as_strided(*args).clone(memory_format=torch.contiguous_format),
    aten.as_strided_scatter.default: _as_strided_scatter,
}
