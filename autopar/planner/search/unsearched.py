"""`search="none"`: the pins and the Completer alone, with a plain default for each field that is open."""

import math

from autopar import schedules
from autopar.completion import Guidance, complete, usual_batch_axes
from autopar.ir.context import DistributedContext
from autopar.ir.mesh import PIPELINE
from autopar.planner.problem import Problem, stage_ranks
from autopar.planner.strategy import Strategy
from autopar.schedules import Schedule


def without_search(problem: Problem) -> tuple[DistributedContext, Strategy]:
    """The completed context, and the strategy with every field decided."""
    mesh = problem.mesh.reshaped(dp=problem.mesh.size()) if problem.mesh.unshaped else problem.mesh
    context, given, ranks = problem.context(mesh), problem.strategy, mesh.size(PIPELINE)
    schedule = given.schedule or ("vpp" if (given.chunks or 1) > 1 else "1f1b")
    if isinstance(schedule, Schedule):
        count, chunks = given.microbatches or schedule.microbatches, -(-schedule.stages // schedule.ranks)
    else:
        sharing = set(usual_batch_axes(context)) - set(context.separate_axes)
        samples = context.batch_size // math.prod(context.axes[axis].size for axis in sharing)
        count = given.microbatches or (max(1, min(samples, 4 * ranks)) if ranks > 1 else 1)
        chunks = given.chunks or schedules.default_chunks(schedule)
    usual = 3 if "dp_shard" in mesh.dim_names else 2 if given.reduce_every == "microbatch" else 0
    zero = usual if given.zero is None else given.zero
    recompute = given.least_recompute(problem.cluster)
    decided = {"schedule": schedule, "chunks": chunks, "zero": zero, "recompute": recompute}
    decided["reduce_every"] = given.reduce_every or "step"
    strategy, demanded = given.model_copy(update=decided | {"microbatches": count}), given.demands_microbatches
    owners, strict = stage_ranks(strategy, mesh), demanded and problem.strict
    complete(context, problem.pins, Guidance(owners, count, strict, zero=zero, split_points=given.split_points))
    return context, strategy if demanded else strategy.model_copy(update={"microbatches": context.state.microbatches})
