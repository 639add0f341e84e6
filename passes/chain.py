"""The passes, in order. Each is a function, and `autopar dump --after` knows it by its name."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import fx

from autopar.ir.context import DistributedContext
from autopar.passes.cache import cache
from autopar.passes.codegen.decoding import direct_calls, fewer_calls, invariants
from autopar.passes.codegen.in_place import in_place, multiply_add, use_methods
from autopar.passes.codegen.inductor import inductor
from autopar.passes.codegen.kernels import kernels
from autopar.passes.codegen.overlap import overlap
from autopar.passes.experts import sort_by_expert
from autopar.passes.gathered_gradients import gathered_gradients
from autopar.passes.gradient_buckets import gradient_buckets
from autopar.passes.hide_all_to_all import hide_all_to_all
from autopar.passes.host_values import host_values
from autopar.passes.lowered import Lowered, Settings
from autopar.passes.partition.partitioner import partition
from autopar.passes.prune import prune
from autopar.passes.recompute import recompute
from autopar.passes.recompute_ops import recompute_ops
from autopar.passes.stage_cut import stage_cut
from autopar.passes.weight_casts import weight_casts
from autopar.passes.weight_split import weight_split
from autopar.passes.zero import zero

# On the instructions, which all ranks of a stage share.
INSTRUCTION_PASSES: list[Callable[[Lowered], None]] = [
    gathered_gradients,
    partition,
    cache,
    sort_by_expert,
    hide_all_to_all,
    gradient_buckets,
    recompute,
    recompute_ops,
    prune,
    weight_casts,
    host_values,
    weight_split,
    zero,
    stage_cut,
]
# On the fx graph of each program, once it is emitted for a rank. The first makes a copy for the others to change.
PROGRAM_PASSES: list[Callable[[fx.Graph], fx.Graph]] = [
    overlap,
    invariants,
    inductor,
    fewer_calls,
    kernels,
    multiply_add,
    in_place,
    use_methods,
    direct_calls,
]
CHAIN = [*INSTRUCTION_PASSES, *PROGRAM_PASSES]


def lower(
    context: DistributedContext, settings: Settings, after: Callable[[str, Lowered], None] | None = None
) -> Lowered:
    """`after` is called with each pass's name, once it has run."""
    lowered = Lowered(context, settings)
    for run in INSTRUCTION_PASSES:
        run(lowered)
        if after:
            after(run.__name__, lowered)
    if context.state.statistics and not settings.previews:
        lowered.preview = lower(context, replace(settings, previews=True))
    return lowered


def generate(module: fx.GraphModule, backend: str, settings: Settings) -> Iterator[tuple[str, fx.Graph]]:
    """Yields each pass's name and its graph, which the next may change. The last graph is the one that runs."""
    applies = {inductor: backend == "inductor", fewer_calls: settings.generates, direct_calls: settings.generates}
    applies[multiply_add] = not settings.generates  # `fewer_calls` runs it, for fewer types
    applies[invariants] = settings.generates and settings.zero < 3
    graph = module.graph
    for run in PROGRAM_PASSES:
        graph = run(graph) if applies.get(run, True) else graph
        yield run.__name__, graph
