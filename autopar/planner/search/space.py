"""What the search needs to know of a problem on any of its meshes, each part worked out once."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from autopar import schedules
from autopar.completion.microbatches import complete_microbatches, interaction
from autopar.completion.pins import pin_shardings, pin_stages
from autopar.completion.stages import Limits, rough_work, segments, stage_limits
from autopar.errors import PlanError
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op, Value
from autopar.ir.layout import Role
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ops.library import pin
from autopar.planner.limits import MAX_PIPELINE_RANKS, MAX_SEARCHED_TP, pipeline_fault
from autopar.planner.problem import Problem
from autopar.planner.search.context_shapes import context_shapes
from autopar.planner.search.expert_shapes import expert_shapes
from autopar.planner.search.folding import FoldedGraph
from autopar.planner.search.segments import Segment, describe_segments
from autopar.schedules import Schedule

_CHUNKS = (2, 4)  # tried where a schedule interleaves
_MOST_MICROBATCHES = 512


class MeshCandidate(NamedTuple):
    """A shaped mesh with the pins read into it, and which of its axes shard the batch."""

    context: DistributedContext
    batch_axes: tuple[int, ...]

    @property
    def model_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.context.axes) - 1) if axis not in self.batch_axes)

    @property
    def data_ranks(self) -> int:
        """Those that share the graph's batch."""
        sharing = set(self.batch_axes) - set(self.context.separate_axes)
        return math.prod(self.context.axes[axis].size for axis in sharing)

    def __str__(self) -> str:
        axes = self.context.axes
        free = [axes[axis].name for axis in self.batch_axes if axes[axis].role is Role.FREE]
        return str(self.context.mesh) + (f" (the batch on {' and '.join(free)})" if free else "")


class Staging(NamedTuple):
    """The places at which a pipeline may be cut."""

    runs: list[list[Op]]
    segments: list[Segment]
    limits: Limits


class PipelineConfig(NamedTuple):
    microbatches: int
    schedule: str | Schedule
    chunks: int
    zero: int
    reduce_every: str = "step"


class SearchSpace:
    def __init__(self, problem: Problem) -> None:
        self.problem, self._errors = problem, list[PlanError]()
        self._shapes = list(shapes(problem)) if problem.mesh.unshaped else []
        self.base = self._first_context()
        self._shapes[1:1] = list(expert_shapes(self.base, self._shapes, problem.cluster.devices_per_host))
        self._shapes[1:1] = list(context_shapes(self.base, self._shapes, problem.cluster.devices_per_host))
        self._stagings: dict[object, Staging] = {}
        self._segments: dict[tuple[int, ...], list[Segment]] = {}
        self.folded = FoldedGraph(self.base, problem.trainable)

    def _first_context(self) -> DistributedContext:
        """The pins may name dimensions that only some shapes of a device count have. Earlier shapes are dropped."""
        if not self.problem.mesh.unshaped:
            return self.problem.context()
        failures: dict[tuple[str, ...], PlanError] = {}
        for index, sizes in enumerate(self._shapes):
            try:
                if tuple(sizes) not in failures:
                    context = self.problem.context(self.problem.mesh.reshaped(**sizes))
                    del self._shapes[:index]
                    return context
            except PlanError as error:
                failures[tuple(sizes)] = error
        if not failures:
            raise self.refusal()
        raise failures[max(failures, key=lambda names: ("tp" in names, "dp" in names))]

    def refuse(self, error: PlanError) -> None:
        """Notes why one option cannot hold. That matters only if none can."""
        self._errors.append(error)

    def refusal(self) -> PlanError:
        if self._errors:
            return self._errors[-1]
        advice = "Give the mesh's shape, or leave the schedule and the chunks to the planner."
        return PlanError(f"No pipeline over ({self.problem.mesh}) suits the model. {advice}")

    def context(self, mesh: Mesh) -> DistributedContext:
        """A fresh context, with the factors that are known already."""
        base, pins = self.base, self.problem.pins
        context = DistributedContext(base.graph, mesh, base.rules, base.factoring, base.local_inputs)
        context.state.early, context.per_rank = base.state.early, base.per_rank
        vars(context).update(input_only=base.input_only, weights=base.weights)
        pin_shardings(context, pins.shardings, pins.aliases, strict=True)
        return context

    def mesh_candidates(self) -> list[MeshCandidate]:
        """A freely named dimension may shard the batch and take ZeRO, unless a pin has it shard something else."""
        found = []
        longest = max(self.blocks, self._demanded_stages) if self._shapes else 0
        # A mesh lists its ranks, so only those that will be tried are made.
        others = (self.problem.mesh.reshaped(**each) for each in self._shapes[1:] if each.get(PIPELINE, 1) <= longest)
        for mesh in (self.base.mesh, *others):
            try:
                context = self.base if mesh is self.base.mesh else self.context(mesh)
            except PlanError as error:
                self.refuse(error)
                continue
            roles: list[tuple[bool, ...]] = []
            for axis, pins in zip(context.axes[:-1], context.pins):
                pinned = (context.factoring.factors(v)[min(p.allowed)] for v, p in pins.items() if min(p.allowed) >= 0)
                free = axis.role is Role.FREE and all(factor.batch for _, factor in pinned)
                roles.append((True, False) if free else (axis.role is Role.DATA,))
            for role in itertools.product(*roles):
                found.append(MeshCandidate(context, tuple(axis for axis, data in enumerate(role) if data)))
        return found

    @property
    def _demanded_stages(self) -> int:
        schedule = self.problem.strategy.schedule
        return schedule.ranks if isinstance(schedule, Schedule) else max(2, self.base.mesh.size(PIPELINE))

    def least_seconds(self, mesh_candidate: MeshCandidate) -> float:
        """A lower bound on the step time: the matmuls alone, spread over all ranks that get samples."""
        busy = min(self.base.batch_size / mesh_candidate.data_ranks, 1)
        context = mesh_candidate.context
        calls = math.prod(context.axes[axis].size for axis in context.separate_axes)
        return calls * self._arithmetic / (context.mesh.size() * busy)

    @cached_property
    def _arithmetic(self) -> float:
        return sum(self.folded.flops) / max(self.problem.cluster.flops.values())

    @cached_property
    def _interaction(self) -> tuple[Op | None, frozenset[Value]]:
        return interaction(self.base)

    @property
    def previews(self) -> bool:
        """Whether several micro-batches need an extra forward pass."""
        return bool(self._interaction[1])

    @cached_property
    def divisible(self) -> bool:
        """Whether several micro-batches keep the promise. Refuses a demand for them where they do not."""
        if self.base.batch_size > 1 and self._interaction[0] is None:
            return True
        if self.problem.strict and (count := self.problem.strategy.demanded_microbatches):
            complete_microbatches(self.context(self.base.mesh), count)
        return False

    def microbatch_counts(self, mesh_candidate: MeshCandidate) -> list[int]:
        """Ascending counts that split a rank's samples with little waste, none close to the one before."""
        demanded = self.problem.strategy.demanded_microbatches
        samples = -(-self.base.batch_size // mesh_candidate.data_ranks)
        if demanded == 1 or (not demanded and samples == 1) or not self.divisible:
            return [1]
        if demanded:
            return [demanded]
        counts = [1]
        for count in range(2, min(samples, _MOST_MICROBATCHES) + 1):
            least = 2 if samples % count or counts[-1] > 3 else 1.3
            even = samples % count == 0 or (-(-samples // count) * count <= 1.15 * samples and count >= 3 * counts[-1])
            if count == samples or (even and count >= least * counts[-1]):
                counts.append(count)
        return counts

    def schedules(self, ranks: int) -> list[tuple[str | Schedule, int]]:
        """The schedules and chunks to try, simplest first."""
        given = self.problem.strategy
        if isinstance(given.schedule, Schedule):
            return [(given.schedule, -(-given.schedule.stages // given.schedule.ranks))]
        # Stage pins and split points are written for a number of stages, and a lone rank has no bubble to fill.
        pinned = self.problem.pins.stages or given.split_points or self._has_pinned_values or ranks == 1
        names = [given.schedule] if given.schedule else [name for name in schedules.NAMES if name != "fthenb"]
        found: list[tuple[str | Schedule, int]] = []
        for name in names:
            usual = schedules.default_chunks(name)
            if given.chunks:
                legal = given.schedule or given.chunks in schedules.chunk_counts(name)
                counts = [given.chunks] if legal and (given.schedule or usual == 1 or given.chunks > 1) else []
            else:
                more = (c for c in _CHUNKS if usual > 1 and c in schedules.chunk_counts(name) and not pinned)
                counts = [count for count in more if count * ranks <= self.blocks]
                counts = counts or ([usual] if given.schedule or usual == 1 else [])
            for count in counts:
                if fault := pipeline_fault(ranks, count, given):
                    self.refuse(PlanError(fault))
                else:
                    found.append((name, count))
        return found[:1] if ranks == 1 else sorted(found, key=lambda pair: pair[1])

    @cached_property
    def _has_pinned_values(self) -> bool:
        return any(op.target is pin and op.args[3] for op in self.base.graph.ops)

    @cached_property
    def blocks(self) -> int:
        """How many segments there are when no block is opened."""
        return len(self._runs(self.context(self.base.mesh), 1))

    @cached_property
    def _work(self) -> dict[Op, float]:
        return {op: rough_work(self.base, op) for op in self.base.graph.ops if not op.backward}

    def _runs(self, context: DistributedContext, stages: int) -> list[list[Op]]:
        return segments(context, stages, self._work.__getitem__, self.problem.strategy.split_points)

    def staging(self, mesh: Mesh, stage_ranks: tuple[int, ...]) -> Staging:
        pinned, stages = self.problem.pins.stages or self._has_pinned_values, len(stage_ranks)
        key = (mesh, stage_ranks) if pinned else stages
        if key not in self._stagings:
            context = self.context(mesh) if pinned else self.base
            if pinned:
                pin_stages(context, self.problem.pins.stages, stage_ranks)
            runs = self._runs(context, stages)
            limits = stage_limits(context, runs, stages)
            lengths = tuple(map(len, runs))
            if lengths not in self._segments:
                self._segments[lengths] = describe_segments(self.folded, runs, self.problem.strategy.recompute)
            self._stagings[key] = Staging(runs, self._segments[lengths], limits)
        return self._stagings[key]


def shapes(problem: Problem) -> Iterator[dict[str, int]]:
    """The shapes of one to three dimensions over a device count, with `tp` innermost. The likelier come first."""
    count, host, given = problem.mesh.size(), problem.cluster.devices_per_host, problem.strategy
    if problem.strategy.search == "none" or count == 1:
        yield {"dp": count}
        return
    for pp in _divisors(count, MAX_PIPELINE_RANKS)[1 if given.schedule or (given.chunks or 1) > 1 else 0 :]:
        for tp in _divisors(count // pp, MAX_SEARCHED_TP):
            dp, within = count // pp // tp, host // tp
            found = [{"pp": pp, "dp": dp, "tp": tp}]
            if pp == 1 and given.zero != 0 and 1 < within < dp and host % tp == 0 and dp % within == 0:
                found.append({"dp_replicate": dp // within, "dp_shard": within, "tp": tp})
            for sizes in found:
                yield {name: size for name, size in sizes.items() if size > 1}


def _divisors(count: int, largest: int) -> list[int]:
    return [divisor for divisor in range(1, min(count, largest) + 1) if count % divisor == 0]
