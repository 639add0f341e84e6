"""What the planner is given, and how a decided strategy completes a context."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from autopar import schedules
from autopar.completion import Guidance, Pins, complete, make_context
from autopar.completion.decisions import Decisions, recall
from autopar.errors import PlanError
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Graph
from autopar.ir.layout import EXPERTS
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import Storage
from autopar.passes.lowered import Settings
from autopar.planner.cost.cluster import Cluster
from autopar.planner.cost.instructions import instruction_costs
from autopar.planner.strategy import Strategy
from autopar.schedules import Action, Costs, Kind, Schedule
from autopar.schedules.lowering import gather_counts


@dataclass(frozen=True)
class Problem:
    graph: Graph
    mesh: Mesh
    pins: Pins
    strategy: Strategy
    cluster: Cluster
    stored_bytes: Mapping[str, int] = field(default_factory=dict)  # per element of each parameter, as it is stored
    trainable: frozenset[str] = frozenset()
    strict: bool = True  # whether to refuse micro-batches that were asked for, where samples interact
    bounded: bool = True  # whether to refuse a plan that does not fit

    @property
    def memory_limit(self) -> int:
        return self.strategy.memory_limit or self.cluster.usable_bytes

    def itemsize(self, name: str) -> int:
        return self.stored_bytes.get(name, self.graph.parameters[name].dtype.itemsize)

    def context(self, mesh: Mesh | None = None, earlier: Decisions | None = None) -> DistributedContext:
        local = self.strategy.inputs == "local"
        context = make_context(self.graph, mesh or self.mesh, self.pins, local, earlier, self.mesh.unshaped)
        context.per_rank = self.strategy.inputs == "per_rank"
        return context


def stage_ranks(strategy: Strategy, mesh: Mesh) -> tuple[int, ...]:
    """Each stage's pipeline rank, under a strategy whose schedule and chunks are decided."""
    schedule, ranks = strategy.schedule, mesh.size(PIPELINE)
    if isinstance(schedule, Schedule):
        schedules.check(schedule)
        stated = {"pp": ranks, "microbatches": strategy.microbatches}
        for name, found in {"pp": schedule.ranks, "microbatches": schedule.microbatches}.items():
            if stated[name] not in (None, found):
                raise PlanError(f"The schedule is written for {name}={found}, not {name}={stated[name]}. Change one.")
        return schedule.stage_ranks
    assert schedule is not None and strategy.chunks is not None
    return tuple(schedules.stage_ranks(schedule, ranks, strategy.chunks))


def table(strategy: Strategy, mesh: Mesh, microbatches: int, costs: Costs | None = None) -> Schedule:
    """The compute-only table of a decided strategy. A trace in which samples interact has one micro-batch."""
    schedule, ranks = strategy.schedule, stage_ranks(strategy, mesh)
    if microbatches == 1 and strategy.microbatches != 1:
        rows = [[stage for stage, owner in enumerate(ranks) if owner == rank] for rank in range(max(ranks) + 1)]
        return Schedule(
            [[*(Action(s, Kind.F, 0) for s in row), *(Action(s, Kind.B, 0) for s in row[::-1])] for row in rows]
        )
    if isinstance(schedule, Schedule):
        return schedule
    assert schedule is not None and strategy.chunks is not None
    return schedules.build(schedule, mesh.size(PIPELINE), strategy.chunks, microbatches, costs)


def settings(cluster: Cluster, strategy: Strategy, context: DistributedContext, schedule: Schedule) -> Settings:
    costs = cache(lambda: instruction_costs(context, cluster))  # few ops have a choice of algorithms
    gathers = gather_counts(schedule) if strategy.zero == 3 else ()
    zero, recompute = strategy.zero or 0, strategy.recompute or False
    reduce_every = strategy.reduce_every or "step"
    if context.separate_axes and len(context.state.stage_ranks) > 1:
        # Data ranks whose schedules differ can meet only before and after them.
        zero, gathers, reduce_every = min(zero, 2), (), "step"
    return Settings(
        lambda each: costs().seconds(each),
        zero,
        recompute,
        schedule.splits_backward,
        strategy.gradient_dtype,
        gathers,
        strategy.fuses,
        reduce_every,
        strategy.inputs != "per_rank",
        alternates=not any(a.kind is b.kind is Kind.F for a, b in pairwise(schedule.rows[0])),
        moving_pays=lambda *sizes: costs().moving_pays(*sizes),
    )


def repeat(
    problem: Problem, decisions: Decisions, microbatches: int, strict: bool, generates: bool = False
) -> DistributedContext:
    """Completes a new trace as an earlier one was, with no search. The problem's strategy is the decided one."""
    context, ranks = problem.context(earlier=decisions), stage_ranks(problem.strategy, problem.mesh)
    context.gathers_experts = generates and context.per_rank and problem.mesh.size(EXPERTS) > 1
    layouts, stages = recall(context, decisions)
    storage = {
        name: Storage(problem.mesh, stored.dims, stored.storage, stored.holders)
        for name, stored in decisions.parameters.items()
    }
    guidance = Guidance(ranks, microbatches, strict, decisions.batch_axes, layouts, stages, storage=storage)
    complete(context, problem.pins, guidance)
    return context
