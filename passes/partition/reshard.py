"""The resharder: the cheapest series of moves from one layout to another, each along one axis.

sharded -> replicated: all-gather    partial -> replicated: all-reduce     replicated -> sharded: slice
sharded -> sharded: all-to-all       partial -> sharded: reduce-scatter    replicated -> partial: keep one copy
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache

import networkx as nx

from autopar.completion.layouts import collective_between, reshard_cost
from autopar.ir.graph import Op
from autopar.ir.instructions import AllGather, AllReduce, AllToAll, CountOnce, Instruction, ReduceScatter, Slice
from autopar.ir.layout import PARTIAL, REDUCTIONS, REPLICATED, Axis, Dims, Layout, Role, factors_of, placed
from autopar.ir.program import Local, Place, index_along, split_of

_STEP = 1e-4  # so that fewer moves win a tie


@cache
def route(dims: Dims, source: Layout, target: Layout, axes: tuple[Axis, ...]) -> tuple[float, tuple[Layout, ...]]:
    """The bytes sent, as a share of the full tensor's, and the layouts passed through after `source`."""
    if source == target:
        return 0.0, ()
    options = [sorted({have, need, REPLICATED}) for have, need in zip(source, target)]
    moves = nx.DiGraph()
    for layout in itertools.product(*options):
        moves.add_node(layout)
        for index, axis in enumerate(axes):
            share = 1 / math.prod(a.size for i, a in enumerate(axes) if layout[i] >= 0 and i != index)
            for placement in options[index]:
                if _possible(dims, layout, index, placement, axis):
                    weight = _STEP + share * reshard_cost(layout[index], placement, axis.size)
                    moves.add_edge(layout, placed(layout, index, placement), weight=weight)
    try:
        cost, path = nx.single_source_dijkstra(moves, source, target)
    except nx.NetworkXNoPath:
        return math.inf, ()
    return cost, tuple(path[1:])


def _possible(dims: Dims, layout: Layout, index: int, need: int, axis: Axis) -> bool:
    have, factors = layout[index], factors_of(dims)
    if have == need or (axis.role is Role.TIME and have != REPLICATED):
        return False
    # Of several axes on one ordinary factor, only the finest can come or go.
    if any(p >= 0 and not factors[p][1].batch and p in layout[index + 1 :] for p in (have, need)):
        return False
    if need <= PARTIAL:
        return have == REPLICATED and need == PARTIAL and min(layout) >= PARTIAL
    if have >= 0 and need >= 0:
        return factors[have][0] != factors[need][0]
    return have >= PARTIAL or need == REPLICATED


def moves(local: Local, layout: Layout, axes: tuple[Axis, ...], place: Place, op: Op | None) -> Iterator[Instruction]:
    """The instructions along the cheapest route. The last one's result is `local` in `layout`."""
    for step in route(local.dims, local.layout, layout, axes)[1]:
        before, local = local, local.laid_out(step)
        yield _move(before, local, axes).at(place, op, [local])
    assert local.layout == layout, f"no route for {local} to {layout}"


def _move(before: Local, after: Local, axes: tuple[Axis, ...]) -> Instruction:
    index = next(i for i, (have, need) in enumerate(zip(before.layout, after.layout)) if have != need)
    have, need, name = before.layout[index], after.layout[index], axes[index].name
    match collective_between(have, need):
        case "all_gather":
            return AllGather(before, name, split_of(before, index))
        case "all_to_all":
            return AllToAll(before, name, split_of(before, index), split_of(after, index))
        case "all_reduce":
            return AllReduce(before, name, REDUCTIONS[have])
        case "reduce_scatter":
            return ReduceScatter(before, name, split_of(after, index))
    member = index_along(index)
    return CountOnce(before, member) if need == PARTIAL else Slice(before, split_of(after, index), member)
