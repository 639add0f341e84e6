"""The largest problems that are planned. Each limit lies well above real use, and keeps planning short."""

from autopar.errors import PlanError
from autopar.ir.layout import Role, axes_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.planner.strategy import Strategy
from autopar.schedules import Schedule

MAX_MESH_DIMS = 6  # beside `pp`; each one doubles the ways to shard the batch
MAX_PIPELINE_RANKS = 256
MAX_STAGES = 512
MAX_PIPELINE_WORK = 512  # `pp` times those ways, since a pipeline is arranged for each of them
MAX_FORWARDS = 1 << 17  # stages times micro-batches, which is the length of the schedule's table
MAX_SEARCHED_TP = 256  # of the shapes that are tried for a bare device count


def check_limits(mesh: Mesh, strategy: Strategy) -> None:
    if (dims := len(axes_of(mesh)) - 1) > MAX_MESH_DIMS:
        raise PlanError(
            f"The mesh ({mesh}) has {dims} dimensions above size 1 beside 'pp', and at most {MAX_MESH_DIMS} are "
            "planned. Merge some: two dimensions of size 2 can be one of size 4."
        )
    if fault := pipeline_fault(mesh.size(PIPELINE), strategy.chunks or 1, strategy):
        raise PlanError(fault)
    free = sum(axis.role is Role.FREE for axis in axes_of(mesh)) * (not mesh.unshaped)
    if mesh.size(PIPELINE) << free > MAX_PIPELINE_WORK:
        raise PlanError(
            f"The mesh ({mesh}) has {free} freely named dimensions, and with so many a pipeline has at most "
            f"{MAX_PIPELINE_WORK >> free} ranks. Merge some of them, or name them dp and tp."
        )


def pipeline_fault(ranks: int, chunks: int, strategy: Strategy) -> str | None:
    """Why that pipeline is too large to plan, if it is."""
    stages = strategy.schedule.stages if isinstance(strategy.schedule, Schedule) else ranks * chunks
    if ranks > MAX_PIPELINE_RANKS:
        return f"A pipeline has at most {MAX_PIPELINE_RANKS} ranks, not pp={ranks}. Put the others on dp or tp."
    if stages > MAX_STAGES:
        return f"A pipeline has at most {MAX_STAGES} stages (pp times chunks), not {stages}. Use fewer chunks."
    if stages * (count := strategy.demanded_microbatches) > MAX_FORWARDS:
        return (
            f"Stages times micro-batches may be at most {MAX_FORWARDS}, not {stages} times {count}. Use at most "
            f"{MAX_FORWARDS // stages} micro-batches, and accumulate gradients over several steps."
        )
    return None
