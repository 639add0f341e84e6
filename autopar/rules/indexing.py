"""Look-ups and scatters.

A rank that holds part of the indexed dimension serves the indices in its range and gives zeros for the rest, so the
result is a partial sum. That is how an embedding and a loss work on a sharded vocabulary.
"""

import math
from typing import Any

import torch

from autopar.ir.graph import Op, Value
from autopar.ir.program import Call, Local
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, broadcast, describe, numbered, unshardable

aten = torch.ops.aten


def _in_range(index: torch.Tensor, start: int, count: int, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Local indices, and which are this rank's. One outside the full dimension stays outside, so the kernel raises."""
    mine = (index >= start) & (index < start + count)
    return torch.where(mine | (index < 0) | (index >= total), index - start, 0), mine


def embed_rows(weight: torch.Tensor, indices: torch.Tensor, start: int, total: int) -> torch.Tensor:
    local, mine = _in_range(indices, start, weight.shape[0], total)
    return torch.where(mine.unsqueeze(-1), aten.embedding(weight, local), 0)


def embed_rows_backward(
    gradient: torch.Tensor, indices: torch.Tensor, shape: list[int], start: int, padding: int
) -> torch.Tensor:
    mine = (indices >= start) & (indices < start + shape[0]) & (indices != padding)
    gradient = torch.where(mine.unsqueeze(-1), gradient, 0)
    return aten.embedding_dense_backward(gradient, torch.where(mine, indices - start, 0), shape[0], -1, False)


@rule(aten.embedding)
def _embedding(op: Op) -> Rule:
    def local(site: Site) -> Call:
        weight, indices = site.operands
        if not weight.is_sharded(0):
            return site.call()
        return Call(embed_rows, (weight, indices, weight.start(0), op.operands[0].shape[0]))

    return describe(op, "rows width, ... -> ... width", contiguous=["rows"], linear=[[0]], local=local)


@rule(aten.embedding_dense_backward)
def _embedding_backward(op: Op) -> Rule:
    def local(site: Site) -> Call:
        table = site.results[0]
        if not table.is_sharded(0):
            return site.call()
        return Call(embed_rows_backward, (*site.operands, table.shape, table.start(0), site.arguments["padding_idx"]))

    whole = ["rows", *broadcast(op.operands[1])] if op.arguments["scale_grad_by_freq"] else []
    return describe(op, "... width, ... -> rows width", whole=whole, contiguous=["rows"], linear=[[0]], local=local)


def gather_range(x: torch.Tensor, dim: int, index: torch.Tensor, start: int, total: int) -> torch.Tensor:
    local, mine = _in_range(index, start, x.shape[dim], total)
    return torch.where(mine, x.gather(dim, local), 0)


def scatter_add_range(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, start: int, total: int
) -> torch.Tensor:
    local, mine = _in_range(index, start, x.shape[dim], total)
    return x.scatter_add(dim, local, torch.where(mine, source, 0))


def gather_from(x: Local, dim: int, index: Local) -> Call:
    if x.is_sharded(dim):
        return Call(gather_range, (x, dim, index, x.start(dim), x.value.shape[dim]))
    return Call(aten.gather.default, (x, dim, index))


def scatter_add_to(x: Local, dim: int, index: Local, source: Local) -> Call:
    if x.is_sharded(dim):
        return Call(scatter_add_range, (x, dim, index, source, x.start(dim), x.value.shape[dim]))
    return Call(aten.scatter_add.default, (x, dim, index, source))


def _beside(x: Value, index: Value, dim: int, label: Any) -> list[Any]:
    """The labels of a tensor that `index` runs beside: it shares the other dimensions that are as long as its own."""
    return [label if i == dim % x.ndim else i if x.shape[i] == index.shape[i] else None for i in range(x.ndim)]


def _unequal(index: Value, dim: int, *others: Value) -> list[int]:
    return [i for i in range(index.ndim) if i != dim % index.ndim and any(x.shape[i] != index.shape[i] for x in others)]


@rule(aten.gather.default)
def _gather(op: Op) -> Rule:
    (x, index), dim = op.operands, op.args[1]
    if x.ndim != index.ndim or not x.ndim:
        return unshardable(op)

    def local(site: Site) -> Call:
        return gather_from(site.operands[0], dim, site.operands[1])

    whole = [*_unequal(index, dim, x), *([] if x.dtype.is_floating_point else ["range"])]
    labels = [_beside(x, index, dim, "range"), numbered(index), numbered(index)]
    return describe(op, labels, whole=whole, contiguous=["range"], linear=[[0]], local=local)


@rule(aten.scatter_add.default)
def _scatter_add(op: Op) -> Rule | None:
    (x, index, source), dim = op.operands, op.args[1]
    if x.ndim != index.ndim or not x.ndim or source.shape != index.shape:
        return _scatter(op)

    def local(site: Site) -> Call:
        return scatter_add_to(site.operands[0], dim, *site.operands[1:])

    whole = [*_unequal(index, dim, x), *([] if x.dtype.is_floating_point else ["range", dim % x.ndim])]
    labels = [_beside(x, index, dim, "range"), numbered(index), numbered(index), _beside(x, index, dim, "range")]
    return describe(op, labels, whole=whole, contiguous=["range"], addends=[0], linear=[[0, 2]], local=local)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce)
def _scatter(op: Op) -> Rule:
    values, dim = (*op.operands, *op.results), op.args[1]
    if any(value.ndim != values[0].ndim for value in values) or not values[0].ndim:
        return unshardable(op)
    unequal = [dim, *_unequal(op.operands[1], dim, *values)]
    return describe(op, [numbered(value, unequal) for value in values])


@rule(aten.index_select.default)
def _index_select(op: Op) -> Rule:
    (x, index), dim = op.operands, op.args[1]
    if not x.ndim:
        return unshardable(op)
    labels = [numbered(x, without=[dim]), [dim % x.ndim] * index.ndim, numbered(op.results[0])]
    return describe(op, labels, linear=[[0]])


@rule(aten.index_add.default, aten.index_copy.default, aten.index_reduce, aten.index_fill)
def _index_write(op: Op) -> Rule:
    (x, index, *source), dim = op.operands, op.args[1]
    if not x.ndim:
        return unshardable(op)
    table = numbered(x, without=[dim])
    labels = [table, [dim % x.ndim] * index.ndim, *map(numbered, source), table]
    if op.target is aten.index_add.default and x.dtype.is_floating_point:
        return describe(op, labels, addends=[0], linear=[[0, 2]])
    return describe(op, labels, reduction=None)


@rule(aten.searchsorted.Tensor, aten.bucketize.Tensor, aten.isin.Tensor_Tensor, aten.take)
def _search(op: Op) -> Rule:
    """Each element of one operand is looked up in all of the others, or in its own row of them."""
    sought = op.arguments.get("index") or op.arguments.get("elements") or op.arguments["self"]
    position = 1 if op.target in (aten.searchsorted.Tensor, aten.take.default) else 0
    by_row = op.target is aten.searchsorted.Tensor
    labels = [
        numbered(sought) if index == position else numbered(value, [-1] if by_row else range(value.ndim))
        for index, value in enumerate(op.operands)
    ]
    return describe(op, [*labels, numbered(sought)], local=Site.packed)


rule(aten.searchsorted.Scalar, aten.bucketize.Scalar)(unshardable)


@rule(aten.histc, aten.put, aten.masked_scatter, aten.masked_scatter_backward, aten.repeat_interleave.Tensor)
def _by_flat_position(op: Op) -> Rule:
    # Counts over a range that is given add up. Without one, the range is that of the full tensor.
    if op.target is aten.histc.default and op.arguments["min"] != op.arguments["max"]:
        return describe(op, "... -> _")
    return unshardable(op)


def _keeps_order(op: Op) -> bool:
    """Whether the result, read row by row, has the operand's elements in their order."""
    if op.target is not aten.permute.default:
        return op.target is aten.reshape.default
    moved = [dim for dim in op.args[1] if op.operands[0].shape[dim] != 1]
    return moved == sorted(moved)


def _counts_up(index: Value, length: Any) -> int | None:
    """If `index` is `arange(length)`, reshaped, the dimension (from the right) along which it counts."""
    dims = [dim - index.ndim for dim, size in enumerate(index.shape) if size != 1]
    op = index.producer
    while op is not None and _keeps_order(op):
        op = op.operands[0].producer
    if op is None or len(dims) != 1 or index.shape[dims[0]] != length:
        return None
    if getattr(op.target, "overloadpacket", None) is not aten.arange:
        return None
    return dims[0] if op.arguments.get("start", 0) == 0 and op.arguments.get("step", 1) == 1 else None


def count_up(shape: list[int], like: torch.Tensor) -> torch.Tensor:
    return torch.arange(math.prod(shape), device=like.device).reshape(shape)


@rule(aten.index.Tensor, aten._unsafe_index, aten.index_put.default, aten._unsafe_index_put, contextual=True)
def _index(op: Op) -> Rule | None:
    """Advanced indexing. A dimension indexed by `arange` is shared with the result, as in `x[arange(batch), last]`."""
    x, indices = op.operands[0], op.args[1]
    used = [dim for dim, index in enumerate(indices) if index is not None]
    if any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in used):
        return None
    counting: dict[int, int] = {}
    for dim in used:
        along = _counts_up(indices[dim], x.shape[dim])
        if along is not None and along not in counting.values():
            counting[dim] = along
    table = [counting.get(dim) if dim in used else dim for dim in range(x.ndim)]
    picked = list(range(-max(indices[dim].ndim for dim in used), 0))
    rest = [dim for dim in range(x.ndim) if dim not in used]
    first = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    selection = [*rest[:first], *picked, *rest[first:]]
    labels = [table, *(broadcast(indices[dim]) for dim in used)]

    def local(site: Site) -> Call:
        def index(dim: int, part: Local | None) -> Any:
            return Call(count_up, (part.shape, part)) if part is not None and dim in counting else part

        return site.call(indices=[index(dim, part) for dim, part in enumerate(site.arguments["indices"])])

    if "values" not in op.arguments:
        return describe(op, [*labels, selection], linear=[[0]], local=local)
    values = op.operands[-1]
    if values.ndim > len(selection):
        return None
    summed = op.arguments["accumulate"] and x.dtype.is_floating_point
    whole = [] if summed else [label for label in picked if label not in table]
    labels += [selection[len(selection) - values.ndim :], table]
    return describe(op, labels, whole=whole, addends=[0], linear=[[0, len(op.operands) - 1]], local=local)
