"""The cost of one layout under each choice of micro-batches, schedule, ZeRO, stage cut and recomputation.

All of it is sums over segments' summaries, so a candidate costs far less than lowering it would.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from autopar import schedules
from autopar.completion.storage import zero_axes
from autopar.errors import PlanError
from autopar.ir.mesh import PIPELINE
from autopar.passes.lowered import CHEAP_OPS
from autopar.planner.cost.ops import OpCostModel
from autopar.planner.cost.step import StepCostModel, Work, by_rank, combined, forward_seconds
from autopar.planner.problem import stage_ranks, table
from autopar.planner.search.cuts import Cut, cheapest_cut, longest_stage, spans
from autopar.planner.search.folding import Decision
from autopar.planner.search.footprints import Footprints
from autopar.planner.search.segments import Summary
from autopar.planner.search.sizes import Sizes
from autopar.planner.search.space import MeshCandidate, PipelineConfig, SearchSpace, Staging
from autopar.planner.search.tables import FanoutNode, JointChoice
from autopar.planner.strategy import Strategy
from autopar.schedules import Costs, Schedule
from autopar.schedules.lowering import RESIDENT_STAGES

_ACTIVATIONS, _WORKING, _MESSAGE = map(Work._fields.index, ("activations", "working", "message"))
_OVERFLOW = 20  # how much slower a stage is taken to be for each share of the limit by which it does not fit


class _Budget(NamedTuple):
    """The memory that one pipeline rank has for its segments."""

    own: np.ndarray  # the segments
    flight: float  # how many micro-batches of each it holds at its peak
    room: float
    to_come: np.ndarray | None  # see `Summary.to_come`; None if all gradients are there from the start

    def need(self, rows: np.ndarray) -> float:
        if self.to_come is not None:
            return _single_peak(rows, self.to_come)
        return rows[self.own, _ACTIVATIONS].sum() * self.flight + rows[self.own, _WORKING].max()


@dataclass(frozen=True)
class Candidate:
    pipelines: "PipelineSearch" = field(repr=False)
    config: PipelineConfig
    cut: Cut
    recomputed: tuple[str, ...]  # for lack of memory: the cheap ops, and blocks
    seconds: float
    peak: float
    fits: bool

    @property
    def key(self) -> object:
        return self.pipelines, self.config, self.cut, self.recomputed

    @property
    def rank(self) -> tuple[bool, float]:
        """The sort key: the fastest of the candidates that fit comes first, and then the smallest of the others."""
        return not self.fits, self.seconds if self.fits else self.peak

    @property
    def strategy(self) -> Strategy:
        problem = self.pipelines.search_space.problem
        least = problem.strategy.least_recompute(problem.cluster)
        recompute = (*least, *self.recomputed) if isinstance(least, tuple) else self.recomputed or least
        return self.pipelines.strategy(self.config).model_copy(update={"recompute": recompute})


class PipelineSearch:
    """Searches the pipeline configurations for one layout on one candidate mesh."""

    def __init__(
        self,
        search_space: SearchSpace,
        mesh_candidate: MeshCandidate,
        op_costs: OpCostModel,
        layout: Mapping[Decision | FanoutNode, JointChoice],
        name: str,
    ):
        self.search_space, self.mesh_candidate, self.op_costs, self.layout, self.name = (
            search_space,
            mesh_candidate,
            op_costs,
            layout,
            name,
        )
        self.mesh, self.ranks = mesh_candidate.context.mesh, mesh_candidate.context.mesh.size(PIPELINE)
        self.axes = [mesh_candidate.context.axes[axis] for axis in mesh_candidate.model_axes]
        summed = sorted([*mesh_candidate.batch_axes, *mesh_candidate.context.context_axes])
        mesh_candidate.context.state.batch_axes = frozenset(summed)
        self._batch = [mesh_candidate.context.axes[axis] for axis in summed]
        self._zero = [mesh_candidate.context.axes[axis] for axis in zero_axes(mesh_candidate.context)]
        self._meets_in_schedule = self.ranks == 1 or not mesh_candidate.context.separate_axes
        # The loss is summed over the batch, and handed to every stage.
        self._closing = sum(op_costs.collective("all_reduce", 0, axis.name) for axis in self._batch)
        self._closing += op_costs.collective("broadcast", 0, PIPELINE) if self.ranks > 1 else 0.0
        given = search_space.problem.strategy
        self._strategies = {when: given.model_copy(update={"reduce_every": when}) for when in ("step", "microbatch")}
        self._summaries: dict[tuple[int, int], Summary] = {}
        self._stage_ranks: dict[tuple[str | Schedule, int], tuple[int, ...]] = {}
        self._even: dict[tuple[int, tuple[int, ...]], Cut] = {}
        footprints = Footprints(op_costs, self._batch, self._zero, self.ranks, mesh_candidate.data_ranks)
        # Stages repeat, within a cut and between cuts.
        self._footprint = cache(
            lambda held, config: footprints.of(held, config, self._step_costs(config), len(self.stage_ranks(config)))
        )

    def settings(self, microbatches: int) -> list[PipelineConfig]:
        """The valid configurations, simplest first. ZeRO 1 and 2 run alike, as does 3 if all chunks stay gathered."""
        given, found = self.search_space.problem.strategy, []
        for schedule, chunks in self.search_space.schedules(self.ranks):
            regathers = self.ranks == 1 or (chunks > RESIDENT_STAGES and self._meets_in_schedule)
            zeros = [0, 2, 3][: 1 if not self._zero else 3 if regathers else 2]
            zeros = zeros[1:] if any(axis.name == "dp_shard" for axis in self._zero) else zeros
            zeros = [z for z in zeros if z or given.reduce_every != "microbatch"] or [2]
            options = [
                PipelineConfig(microbatches, schedule, chunks, z, given.reduce_every or "step")
                for z in (zeros if given.zero is None else [given.zero])
            ]
            try:
                self.staging(options[0])
                found += options
            except PlanError as error:
                self.search_space.refuse(error)
        return found

    def strategy(self, config: PipelineConfig) -> Strategy:
        given = self.search_space.problem.strategy
        count = given.demanded_microbatches or config.microbatches
        return given.model_copy(update=config._asdict() | {"microbatches": count})

    def stage_ranks(self, config: PipelineConfig) -> tuple[int, ...]:
        if (key := config[1:3]) not in self._stage_ranks:
            self._stage_ranks[key] = stage_ranks(self.strategy(config), self.mesh)
        return self._stage_ranks[key]

    def staging(self, config: PipelineConfig) -> Staging:
        return self.search_space.staging(self.mesh, self.stage_ranks(config))

    def summary(self, config: PipelineConfig) -> Summary:
        search_space, segments = self.search_space, self.staging(config).segments
        if (key := (config.microbatches, id(segments))) not in self._summaries:
            parts = self.mesh_candidate.data_ranks, config.microbatches
            sizes = Sizes(search_space.folded, self.op_costs, self.axes, *parts)
            self._summaries[key] = Summary(search_space.problem, sizes, self.layout, segments, self.ranks > 1)
        return self._summaries[key]

    def bound(self, config: PipelineConfig) -> float:
        """No step is shorter than its work shared evenly, after the first micro-batch has reached the last rank."""
        plain = self.summary(config).plain
        filling = plain[:, 0].sum() * (self.ranks - 1) / len(self.stage_ranks(config))
        return max(config.microbatches * plain[:, :3].sum() / self.ranks + filling, plain[:, :2].sum())

    def even_cut(self, config: PipelineConfig) -> Cut:
        if (key := (config.microbatches, self.stage_ranks(config))) not in self._even:
            seconds = self.summary(config).plain[:, :3].sum(1)
            loads = spans(seconds / (seconds.sum() or 1), self._longest(config, seconds))
            self._even[key] = self._cut(config, lambda stage: loads)
        return self._even[key]

    def _longest(self, config: PipelineConfig, seconds: np.ndarray) -> int:
        return longest_stage(seconds, self.staging(config).limits, len(self.stage_ranks(config)))

    def _cut(self, config: PipelineConfig, loads: Callable[[int], np.ndarray]) -> Cut:
        stages, limits = len(self.stage_ranks(config)), self.staging(config).limits
        if stages == 1:
            return 0, len(limits)
        # Where pins leave no cut in order, the Completer still honours them op by op.
        found = cheapest_cut(loads, limits, stages) or cheapest_cut(loads, [(0, stages)] * len(limits), stages)
        assert found is not None
        return found

    def roomy_cut(self, config: PipelineConfig, limit: float, ops: bool) -> Cut:
        """The cut that balances the stages' times, with the recomputation that each one's memory would force."""
        summary, ranks = self.summary(config), self.stage_ranks(config)
        everything = self._footprint(summary.held(), config)
        resident = sum(self._step_costs(config).resident(everything)) / (summary.weights[:, 0].sum() or 1)
        rows, is_open = summary.lean if ops else summary.plain, self.search_space.problem.strategy.recompute is None
        seconds = rows[:, :3].sum(1)
        saving = np.maximum(rows[:, _ACTIVATIONS] - summary.recomputed[:, _ACTIVATIONS], 0) * is_open
        extra = (summary.recomputed[:, :3].sum(1) - seconds)[saving > 0].sum() / (saving.sum() or 1)
        sums, flights = partial(spans, longest=self._longest(config, seconds)), self._profile(config)[1]
        time, fixed, saved, held = map(sums, (seconds, summary.weights[:, 0] * resident, saving, rows[:, _ACTIVATIONS]))
        room, total = limit - summary.recomputed[:, _WORKING].max(), seconds.sum() or 1
        scale = max(limit, summary.weights[:, 0].sum() * resident / self.ranks, 1)

        @cache
        def loads(chunks: int, flight: float) -> np.ndarray:
            excess = np.maximum(fixed + held * flight - max(room, 0) / chunks, 0)
            freed = np.minimum(excess / flight, saved)
            return (time + freed * extra) / total + _OVERFLOW * (excess - freed * flight) * chunks / scale / len(ranks)

        counts = Counter(ranks)
        return self._cut(config, lambda stage: loads(count := counts[ranks[stage]], flights[ranks[stage]] / count))

    def arrange(self, config: PipelineConfig, limit: float) -> Candidate:
        candidate = self._best_cut(config, limit)
        if (candidate.recomputed or not candidate.fits) and (leaner := self._leaner(config)):
            return min(candidate, self._best_cut(leaner, limit), key=lambda each: each.rank)
        return candidate

    def _leaner(self, config: PipelineConfig) -> PipelineConfig | None:
        """A setting that costs time, and so is tried only where memory is short."""
        given = self.search_space.problem.strategy
        if not self._zero:  # With nothing to gather, ZeRO-3 casts each layer's weights for each use.
            return config._replace(zero=3) if given.zero is None and given.param_dtype and self.ranks == 1 else None
        is_open = given.reduce_every is None and config.microbatches > 1 and self._meets_in_schedule
        return config._replace(reduce_every="microbatch") if is_open and config.zero >= 2 else None

    def _best_cut(self, config: PipelineConfig, limit: float) -> Candidate:
        candidate = self.evaluate(config, self.even_cut(config), limit)
        if self.ranks > 1 and (candidate.recomputed or not candidate.fits):
            other = self.evaluate(config, self.roomy_cut(config, limit, CHEAP_OPS in candidate.recomputed), limit)
            return min(candidate, other, key=lambda each: each.rank)
        return candidate

    def evaluate(self, config: PipelineConfig, cut: Cut, limit: float, play: bool = False) -> Candidate:
        """Recomputes no more than `limit` calls for. With `play` the table is simulated, and otherwise scaled."""
        summary, step_costs, ranks = self.summary(config), self._step_costs(config), self.stage_ranks(config)
        owners, (idle, flights) = np.repeat(ranks, np.diff(cut)), self._profile(config)
        rows, held, budgets = summary.plain, [], []
        to_come = summary.to_come if step_costs.late_gradients else None
        buffers = by_rank(
            [work._replace(working=0.0) for work in _stage_works(rows.tolist(), cut)], ranks, step_costs.microbatches
        )
        for rank in range(self.ranks):
            own = np.flatnonzero(owners == rank)
            held.append(self._footprint(summary.held(own), config))
            if len(own) and self.search_space.problem.strategy.recompute is None:
                free = limit - sum(step_costs.resident(held[-1])) - buffers[rank].working
                budgets.append(_Budget(own, flights[rank] / ranks.count(rank), free, to_come))
        ops, blocks = self._recomputation(summary, budgets)
        rows = (summary.lean if ops else rows).copy()
        if blocks:
            rows[blocks] = summary.recomputed[blocks]
        recomputed = (CHEAP_OPS,) * ops + tuple(dict.fromkeys(summary.segments[index].block for index in blocks))
        works = _stage_works(rows.tolist(), cut)
        totals = by_rank(works, ranks, step_costs.microbatches)
        room = [limit - sum(step_costs.resident(footprint)) - work.working for footprint, work in zip(held, totals)]
        costs = step_costs.costs(works, ranks, room)
        if play and len(ranks) > 1:
            timeline = schedules.simulate(table(self.strategy(config), self.mesh, config.microbatches, costs), costs)
            seconds, peaks = timeline.seconds, list(timeline.peak_bytes)
        else:
            seconds = _scaled_seconds(costs, ranks, config.microbatches, idle)
            peaks = [work.activations * flights[rank] / ranks.count(rank) for rank, work in enumerate(totals)]
        if to_come is not None:
            peaks = [_single_peak(rows, to_come) - totals[0].working]
        seconds += max(step_costs.exposed(each, work) + step_costs.update(each) for each, work in zip(held, totals))
        seconds += self._closing
        if config.microbatches > 1 and self.search_space.previews:
            seconds += forward_seconds([work.forward for work in works], ranks, config.microbatches)
        peak = max(sum(step_costs.memory(each, saved, work.working)) for each, saved, work in zip(held, peaks, totals))
        return Candidate(self, config, cut, recomputed, seconds, peak, peak <= limit)

    def _recomputation(self, summary: Summary, budgets: list[_Budget]) -> tuple[bool, list[int]]:
        """Whether to recompute cheap ops, and which segments in full: the quickest way to fit, or to come nearest."""
        if all(budget.need(summary.plain) <= budget.room for budget in budgets):
            return False, []
        options = []
        for ops in (False,) if summary.least.ops else (False, True):
            rows = summary.lean if ops else summary.plain
            overflows, seconds, segments = zip(*(_blocks_to_recompute(summary, rows, each) for each in budgets))
            options.append((max(overflows), max(seconds), ops, sorted(chain(*segments))))
        return min(options)[2:]

    def _step_costs(self, config: PipelineConfig) -> StepCostModel:
        zero, stages = config.zero if self._zero else 0, len(self.stage_ranks(config))
        return StepCostModel(self.op_costs, self._strategies[config.reduce_every], zero, config.microbatches, stages)

    def _profile(self, config: PipelineConfig) -> tuple[float, tuple[float, ...]]:
        schedule, count = config.schedule, config.microbatches
        if count == 1 and self.search_space.problem.strategy.demanded_microbatches > 1:
            return _played(table(self.strategy(config), self.mesh, 1))
        if isinstance(schedule, Schedule):
            return _played(schedule)
        # After two rounds a named schedule repeats itself, unless it holds every micro-batch.
        short = min(count, 2 * self.ranks + count % self.ranks)
        idle, flights = _named(schedule, self.ranks, config.chunks, short)
        return idle, tuple(f * count / short if f == short * config.chunks > 1 else f for f in flights)


def _blocks_to_recompute(summary: Summary, rows: np.ndarray, budget: _Budget) -> tuple[float, float, list[int]]:
    """The fewest of a rank's segments that make it fit, or else come nearest; the cheapest a byte go first.

    Before them it returns the bytes that still do not fit, and the rank's seconds for one micro-batch.
    """
    own, flight, room, to_come = budget
    plain, need = rows[own], budget.need(rows)
    if need <= room:
        return 0.0, plain[:, :3].sum(), []
    again = summary.recomputed[own]
    saving, extra = plain[:, _ACTIVATIONS] - again[:, _ACTIVATIONS], (again - plain)[:, :3].sum(1)
    useful = np.flatnonzero(saving > 0)
    order = useful[np.argsort(extra[useful] / saving[useful], kind="stable")]
    growth = np.maximum(np.maximum.accumulate(again[order, _WORKING]) - plain[:, _WORKING].max(), 0)
    needs = np.concatenate([[need], need - np.cumsum(saving[order]) * flight + growth])
    if to_come is not None:  # the peak moves as segments are recomputed
        rows = rows.copy()
        for count, segment in enumerate(order.tolist(), 1):
            rows[segment] = again[segment]
            needs[count] = _single_peak(rows, to_come)
    count = int(np.argmax(needs <= max(room, needs.min())))
    return max(needs[count] - room, 0.0), plain[:, :3].sum() + extra[order[:count]].sum(), own[order[:count]].tolist()


def _single_peak(rows: np.ndarray, to_come: np.ndarray) -> float:
    """The most that one pass through all segments needs, beyond the memory that is set aside for gradients."""
    return (rows[:, _ACTIVATIONS].cumsum() + rows[:, _WORKING] - to_come).max()


def _stage_works(rows: list[list[float]], cut: Cut) -> list[Work]:
    works = [combined(rows[start:stop]) for start, stop in pairwise(cut)]  # type: ignore[arg-type]
    if len(works) == 1:
        return works
    # No stage waits for the first one's backward, and each of the others keeps what it has received.
    first = works[0]._replace(input_gradient=0.0, weight_gradient=works[0].seconds - works[0].forward)
    later = (
        work._replace(activations=work.activations + before.message, deferred=work.deferred + before.message)
        for before, work in pairwise(works)
    )
    return [first._replace(deferred=first.activations + first.message), *later]


def _scaled_seconds(costs: Costs, ranks: tuple[int, ...], microbatches: int, idle: float) -> float:
    seconds = np.array([costs.forward, costs.input_gradient, costs.weight_gradient]).sum(0)
    return microbatches * np.bincount(ranks, seconds).max() + idle * (seconds.mean() + 2 * costs.transfer)


@lru_cache(maxsize=1024)
def _named(name: str, ranks: int, chunks: int, microbatches: int) -> tuple[float, tuple[float, ...]]:
    return _played(schedules.build(name, ranks, chunks, microbatches))


def _played(schedule: Schedule) -> tuple[float, tuple[float, ...]]:
    """Simulates equal stages. Returns the idle time and each rank's peak, in units of one stage's time and memory."""
    timeline = schedules.simulate(schedule, Costs.uniform(schedule.stages))
    return timeline.seconds * timeline.bubble / 3, timeline.peak_bytes
