"""The passes, in order."""

from collections.abc import Callable

from autopar.passes.gathered_gradients import gathered_gradients
from autopar.passes.gradient_buckets import gradient_buckets
from autopar.passes.lowered import Lowered, Settings
from autopar.passes.partition import partition
from autopar.passes.prune import prune
from autopar.passes.recompute import recompute
from autopar.passes.stage_cut import stage_cut
from autopar.passes.weight_split import weight_split
from autopar.passes.zero import zero

from autopar.ir.context import DistributedContext

CHAIN: list[Callable[[Lowered], None]] = [
    gathered_gradients,
    partition,
    gradient_buckets,
    recompute,
    prune,
    weight_split,
    zero,
    stage_cut,
]


def lower(
    context: DistributedContext, settings: Settings, after: Callable[[str, Lowered], None] | None = None
) -> Lowered:
    """`after` is called with each pass's name, once it has run."""
    lowered = Lowered(context, settings)
    for run in CHAIN:
        run(lowered)
        if after:
            after(run.__name__, lowered)
    return lowered
