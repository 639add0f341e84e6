"""Completes where each parameter is stored. Its gradient and its optimizer state follow it."""

import math

from autopar.ir.context import DistributedContext
from autopar.ir.factoring import balance
from autopar.ir.graph import Value
from autopar.ir.layout import REPLICATED, Layout, placed, sharding_axes
from autopar.ir.storage import Storage

_EVEN_ENOUGH = 0.98


def zero_axes(context: DistributedContext) -> list[int]:
    """The axes over which ZeRO shards: those that shard the batch, less `dp_replicate`."""
    return [axis for axis in sorted(context.state.batch_axes) if context.axes[axis].name != "dp_replicate"]


def complete_storage(context: DistributedContext, zero: int) -> None:
    state, axes = context.state, zero_axes(context) if zero else []
    holders = {
        name: tuple(sorted({state.stage_ranks[stage] for stage in context.stages_of(value)}))
        for name, value in context.graph.parameters.items()
    }
    state.storage, nearby = {}, next((ranks for ranks in holders.values() if ranks), (0,))
    for name, value in context.graph.parameters.items():
        nearby = holders[name] or nearby[-1:]  # an unused parameter stays beside its neighbours
        state.storage[name] = Storage(context.mesh, context.dims(value), _shard_further(context, value, axes), nearby)


def _shard_further(context: DistributedContext, value: Value, axes: list[int]) -> Layout:
    layout, factors = context.layout(value), context.factoring.factors(value)
    for axis in (axis for axis in axes if layout[axis] == REPLICATED):
        evenness = {}
        for index, (_, factor) in enumerate(factors):
            # Only the finest split of a factor can be gathered alone.
            if all(other < axis for other in sharding_axes(layout, index)):
                parts = math.prod(context.axes[each].size for each in (axis, *sharding_axes(layout, index)))
                evenness[index] = min(balance(factor.units, parts), _EVEN_ENOUGH)
        if evenness:
            layout = placed(layout, axis, max(evenness, key=evenness.__getitem__))
    return layout
