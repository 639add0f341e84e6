"""Decides whether ZeRO-3 gathers the weights once for a whole `generate`, or again for each token."""

import math
from dataclasses import replace

from autopar.ir.context import DistributedContext
from autopar.passes.lowered import Settings
from autopar.planner.cost.step import Cost


def for_generation(settings: Settings, context: DistributedContext, cost: Cost) -> Settings:
    """Once, as ZeRO-1 does for a step, if they fit in the room that a step's activations and gathered weights leave."""
    needed, origin = [0] * len(cost.memory), (0,) * len(context.axes)
    grid = context.grid
    for name, value in context.graph.parameters.items():
        elements = math.prod(grid.local_shape(context.dims(value), context.layout(value), origin))
        for holder in context.state.storage[name].holders:
            needed[holder] += elements * value.dtype.itemsize
    peaks = (each.total - each.activations - each.gathered + size for each, size in zip(cost.memory, needed))
    sparing = 3 if context.gathers_experts and len(context.state.stage_ranks) == 1 else settings.zero
    zero = min(settings.zero, 1) if max(peaks) <= cost.memory_limit else sparing
    return replace(settings, zero=zero, recompute=False, generates=True)
