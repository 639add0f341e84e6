"""The ops of routed experts. In the graph their rows are the pairs in token order, so any layout is right.

    rows   = to_pairs(x, k)                         [tokens * k, width]
    hidden = expert_matmul(rows, experts, weight)   each row by the weight of its own expert
    y      = from_pairs(hidden, k, summed=True)     [tokens, width]

`passes/experts.py` later sorts the rows by expert once for a whole layer, and calls the kernels on sorted rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.ops.host import untried
from autopar.ops.library import define
from autopar.ops.routing import Route, route_all, side_by_side, sort_rows, unsort_rows

aten = torch.ops.aten
_ALIGNMENT = 16  # bytes, of the rows that a grouped matmul's kernel reads
_MOST_GROUPS = 1023  # that the kernel takes
_HOPPER, _BLACKWELL = 9, 10


def _aligned(x: Tensor) -> Tensor:
    """`x` with rows or columns that start where the kernel needs them to, which an uneven sharding can upset."""
    step = _ALIGNMENT // x.itemsize
    if x.stride(-2) == 1 != x.stride(-1):
        return _aligned(x.mT).mT
    strides = x.stride()[:-1]
    if x.stride(-1) == 1 and all(stride and stride % step == 0 for stride in (*strides, x.storage_offset() + step)):
        return x
    return x.new_empty(*x.shape[:-1], -(-x.shape[-1] // step) * step)[..., : x.shape[-1]].copy_(x)


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor | None, *options: object) -> Tensor:
    ends = ends if ends is None else ends.contiguous()
    return aten._grouped_mm.default(_aligned(left), _aligned(right), ends, *options)


def _generation(x: Tensor) -> int:
    """Of the GPU that holds `x`, or 0."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else 0


def _has_grouped_kernel(left: Tensor, right: Tensor, route: Route) -> bool:
    """Elsewhere torch would loop over the experts too, and read their sizes again for each matmul.

    The calls that have run on a GPU are those of torch's own forward and backward: on Hopper, and with no padding.
    """
    usable = left.dtype is torch.bfloat16 and left.numel() > 0 and right.numel() > 0 and route.count <= _MOST_GROUPS
    if not usable or (generation := _generation(left)) not in (_HOPPER, _BLACKWELL):
        return False
    padded = any(x.shape[-1] * x.itemsize % _ALIGNMENT for x in (left, right))
    return (generation == _HOPPER and not padded) or untried("grouped")


def _by_row(rows: Tensor) -> Tensor:
    """By column, an expert's rows would not start at an aligned address, and the kernel would abort."""
    return _aligned(rows.contiguous())


def sorted_matmul(rows: Tensor, route: Route, weight: Tensor, transposed: bool) -> Tensor:
    weight = weight.mT if transposed else weight
    if _has_grouped_kernel(rows, weight, route):
        return grouped_matmul(_by_row(rows), weight, route.ends)
    result = rows.new_empty(len(rows), weight.shape[2])
    for own, matrix, place in zip(rows.split(route.sizes), weight, result.split(route.sizes)):
        torch.mm(own, matrix, out=place)
    return result


def sorted_outer(left: Tensor, right: Tensor, route: Route) -> Tensor:
    if _has_grouped_kernel(left, right, route):
        result = grouped_matmul(_by_row(left).t(), _by_row(right), route.ends)
        if _generation(left) == _BLACKWELL:  # There the kernel does not write the result of an expert that has no rows.
            idle = route.ends.diff(prepend=route.ends.new_zeros(1)) == 0
            result.masked_fill_(idle[:, None, None], 0)
        return result
    result = left.new_empty(route.count, left.shape[1], right.shape[1])
    outer_into(left, right, route, result, overwrite=True)
    return result


def outer_into(left: Tensor, right: Tensor, route: Route, total: Tensor, overwrite: bool) -> None:
    if total.dtype != left.dtype or _has_grouped_kernel(left, right, route):
        (total.copy_ if overwrite else total.add_)(sorted_outer(left, right, route))
        return
    for own, other, place in zip(left.split(route.sizes), right.split(route.sizes), total):
        torch.mm(own.t(), other, out=place) if overwrite else place.addmm_(own.t(), other)


def sorted_lookup(route: Route, table: Tensor) -> Tensor:
    return route.experts.of(table)


def sorted_sums(rows: Tensor, route: Route) -> Tensor:
    return route.experts.total(rows)


def _alone(kernel: Callable[..., Tensor], rows: int, gives_rows: bool) -> Callable[..., Tensor]:
    """The op by itself, whose first `rows` arguments it sorts. After the experts comes their table, or their count."""

    def run(*args: Any) -> Tensor:
        experts, *rest = args[rows:]
        route = route_all(experts, len(rest[0]) if gives_rows else rest.pop())
        result = kernel(*(sort_rows(side_by_side(x, route.k), route, False) for x in args[:rows]), route, *rest)
        return unsort_rows(result, route, False).flatten(0, 1) if gives_rows else result

    return run


def _to_pairs(x: Tensor, k: int) -> Tensor:
    return x.repeat_interleave(k, 0) if x.ndim == 2 else x.flatten(0, 1).clone()


def _from_pairs(rows: Tensor, k: int, summed: bool) -> Tensor:
    return side_by_side(rows, k).sum(1) if summed else side_by_side(rows, k).clone()


# From [tokens, width], shared by a token's pairs, or from [tokens, k, width]; and back.
to_pairs = define(
    "to_pairs(Tensor x, int k) -> Tensor", _to_pairs, lambda x, k: x.new_empty(x.shape[0] * k, x.shape[-1])
)
from_pairs = define(
    "from_pairs(Tensor rows, int k, bool summed) -> Tensor",
    _from_pairs,
    lambda rows, k, summed: rows.new_empty(rows.shape[0] // k, *[k] * (not summed), rows.shape[1]),
)
expert_matmul = define(
    "expert_matmul(Tensor rows, Tensor experts, Tensor weight, bool transposed) -> Tensor",
    _alone(sorted_matmul, 1, gives_rows=True),
    lambda rows, experts, weight, transposed: rows.new_empty(rows.shape[0], weight.shape[1 if transposed else 2]),
)
# For each expert, `left.T @ right` over its rows: a weight's gradient.
expert_outer = define(
    "expert_outer(Tensor left, Tensor right, Tensor experts, int count) -> Tensor",
    _alone(sorted_outer, 2, gives_rows=False),
    lambda left, right, experts, count: left.new_empty(count, left.shape[1], right.shape[1]),
)
# Each pair's row of a table of biases, and its gradient.
expert_lookup = define(
    "expert_lookup(Tensor experts, Tensor table) -> Tensor",
    _alone(sorted_lookup, 0, gives_rows=True),
    lambda experts, table: table.new_empty(experts.numel(), table.shape[1]),
)
expert_sums = define(
    "expert_sums(Tensor rows, Tensor experts, int count) -> Tensor",
    _alone(sorted_sums, 1, gives_rows=False),
    lambda rows, experts, count: rows.new_empty(count, rows.shape[1]),
)
SORTED_KERNELS: dict[Any, Callable[..., Tensor]] = {
    expert_matmul: sorted_matmul,
    expert_outer: sorted_outer,
    expert_lookup: sorted_lookup,
    expert_sums: sorted_sums,
}
