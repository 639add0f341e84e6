"""The cost of one layout under each choice of micro-batches, schedule, ZeRO, stage cut and recomputation.

All of it is sums over segments' summaries, so a candidate costs far less than lowering it would.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autopar import schedules
from autopar.completion.storage import zero_axes
from autopar.errors import PlanError
from autopar.ir.mesh import PIPELINE
from autopar.passes.lowered import GATHERS_IN_FLIGHT, batched
from autopar.planner.cost import Accounts, Holdings, Work, by_rank, combined
from autopar.planner.cuts import Cut, cheapest_cut, spans
from autopar.planner.outline import Site
from autopar.planner.prices import Prices
from autopar.planner.problem import stage_ranks, table
from autopar.planner.sizes import Sizes
from autopar.planner.space import Hub, State
from autopar.planner.strategy import Strategy
from autopar.planner.summary import Summary, Weights
from autopar.planner.survey import Staging, Survey, Venue
from autopar.schedules import Costs, Schedule
from autopar.schedules.lowering import RESIDENT_STAGES, gather_counts

_ACTIVATIONS, _WORKING, _MESSAGE = map(Work._fields.index, ("activations", "working", "message"))
_OVERFLOW = 20  # how much slower a stage is taken to be for each share of the limit by which it does not fit


class Setting(NamedTuple):
    microbatches: int
    schedule: str | Schedule
    chunks: int
    zero: int


@dataclass(frozen=True)
class Candidate:
    arranger: "Arranger" = field(repr=False)
    setting: Setting
    cut: Cut
    recomputed: tuple[int, ...]  # segments
    seconds: float
    peak: float
    fits: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """Of those that fit the fastest comes first, and of the others the smallest."""
        return not self.fits, self.seconds if self.fits else self.peak

    @property
    def strategy(self) -> Strategy:
        arranger, given = self.arranger, self.arranger.survey.problem.strategy
        segments = arranger.staging(self.setting).segments
        names = tuple(dict.fromkeys(segments[index].block for index in self.recomputed))
        recompute = (names or False) if given.recompute is None else given.recompute
        return arranger.strategy(self.setting).model_copy(update={"recompute": recompute})


class Arranger:
    """One layout on one venue."""

    def __init__(self, survey: Survey, venue: Venue, prices: Prices, layout: Mapping[Site | Hub, State], name: str):
        self.survey, self.venue, self.prices, self.layout, self.name = survey, venue, prices, layout, name
        self.mesh, self.ranks = venue.context.mesh, venue.context.mesh.size(PIPELINE)
        self.axes = [venue.context.axes[axis] for axis in venue.model_axes]
        venue.context.state.batch_axes = frozenset(venue.batch_axes)
        self._batch = [venue.context.axes[axis] for axis in venue.batch_axes]
        self._zero = [venue.context.axes[axis] for axis in zero_axes(venue.context)]
        # The loss is summed over the batch, and handed to every stage.
        self._closing = sum(prices.collective("all_reduce", 0, axis.name) for axis in self._batch)
        self._closing += prices.collective("broadcast", 0, PIPELINE) if self.ranks > 1 else 0.0
        self._summaries: dict[tuple[int, int], Summary] = {}
        self._stage_ranks: dict[tuple[str | Schedule, int], tuple[int, ...]] = {}
        self._even: dict[tuple[int, tuple[int, ...]], Cut] = {}

    def settings(self, microbatches: int) -> list[Setting]:
        """Those that can hold, simplest first. ZeRO 1 and 2 run alike, and so does 3 if all chunks stay gathered."""
        given, found = self.survey.problem.strategy, []
        for schedule, chunks in self.survey.schedules(self.ranks):
            zeros = [0, 2, 3][: 1 if not self._zero else 3 if self.ranks == 1 or chunks > RESIDENT_STAGES else 2]
            zeros = zeros[1:] if any(axis.name == "dp_shard" for axis in self._zero) else zeros
            options = [
                Setting(microbatches, schedule, chunks, z) for z in (zeros if given.zero is None else [given.zero])
            ]
            try:
                self.staging(options[0])
                found += options
            except PlanError as error:
                self.survey.refuse(error)
        return found

    def strategy(self, setting: Setting) -> Strategy:
        given = self.survey.problem.strategy
        count = given.demanded_microbatches or setting.microbatches
        return given.model_copy(update=setting._asdict() | {"microbatches": count})

    def stage_ranks(self, setting: Setting) -> tuple[int, ...]:
        if (key := setting[1:3]) not in self._stage_ranks:
            self._stage_ranks[key] = stage_ranks(self.strategy(setting), self.mesh)
        return self._stage_ranks[key]

    def staging(self, setting: Setting) -> Staging:
        return self.survey.staging(self.mesh, self.stage_ranks(setting))

    def summary(self, setting: Setting) -> Summary:
        survey, segments = self.survey, self.staging(setting).segments
        if (key := (setting.microbatches, id(segments))) not in self._summaries:
            parts = self.venue.data_ranks, setting.microbatches
            sizes = Sizes(survey.outline, self.prices, self.axes, *parts)
            self._summaries[key] = Summary(survey.problem, sizes, self.layout, segments, self.ranks > 1)
        return self._summaries[key]

    def bound(self, setting: Setting) -> float:
        """No step is shorter than its work shared evenly, after the first micro-batch has reached the last rank."""
        plain = self.summary(setting).plain
        filling = plain[:, 0].sum() * (self.ranks - 1) / len(self.stage_ranks(setting))
        return max(setting.microbatches * plain[:, :3].sum() / self.ranks + filling, plain[:, :2].sum())

    def even_cut(self, setting: Setting) -> Cut:
        if (key := (setting.microbatches, self.stage_ranks(setting))) not in self._even:
            seconds = self.summary(setting).plain[:, :3].sum(1)
            loads = spans(seconds / (seconds.sum() or 1))
            self._even[key] = self._cut(setting, lambda stage: loads)
        return self._even[key]

    def _cut(self, setting: Setting, loads: Callable[[int], np.ndarray]) -> Cut:
        stages, limits = len(self.stage_ranks(setting)), self.staging(setting).limits
        if stages == 1:
            return 0, len(limits)
        # Where pins leave no cut in order, the Completer still honours them op by op.
        found = cheapest_cut(loads, limits, stages) or cheapest_cut(loads, [(0, stages)] * len(limits), stages)
        assert found is not None
        return found

    def roomy_cut(self, setting: Setting, limit: float) -> Cut:
        """Balances the time with that of the recomputation which each stage's memory would force."""
        summary, ranks = self.summary(setting), self.stage_ranks(setting)
        whole = self._holdings(Weights.total(summary.weights), setting)
        resident = sum(self._accounts(setting).resident(whole)) / (summary.weights[:, 0].sum() or 1)
        seconds, saving = summary.plain[:, :3].sum(1), self._savings(summary)
        extra = (summary.recomputed[:, :3].sum(1) - seconds)[saving > 0].sum() / (saving.sum() or 1)
        time, fixed, saved = spans(seconds), spans(summary.weights[:, 0]) * resident, spans(saving)
        held, flights = spans(summary.plain[:, _ACTIVATIONS]), self._profile(setting)[1]
        room, total = limit - summary.recomputed[:, _WORKING].max(), seconds.sum() or 1

        def loads(stage: int) -> np.ndarray:
            chunks = ranks.count(ranks[stage])
            flight = flights[ranks[stage]] / chunks
            excess = np.maximum(fixed + held * flight - max(room, 0) / chunks, 0)
            freed = np.minimum(excess / flight, saved)
            beyond = (excess - freed * flight) * chunks / max(limit, fixed.max() / self.ranks, 1)
            return (time + freed * extra) / total + _OVERFLOW * beyond / len(ranks)

        return self._cut(setting, loads)

    def arrange(self, setting: Setting, limit: float) -> Candidate:
        candidate = self.evaluate(setting, self.even_cut(setting), limit)
        if self.ranks > 1 and (candidate.recomputed or not candidate.fits):
            other = self.evaluate(setting, self.roomy_cut(setting, limit), limit)
            return min(candidate, other, key=lambda each: each.rank)
        return candidate

    def evaluate(self, setting: Setting, cut: Cut, limit: float, play: bool = False) -> Candidate:
        """Recomputes as few segments as fit `limit`. With `play` the table is simulated, and otherwise scaled."""
        summary, accounts, ranks = self.summary(setting), self._accounts(setting), self.stage_ranks(setting)
        owners, (idle, flights) = np.repeat(ranks, np.diff(cut)), self._profile(setting)
        rows, held, recomputed = summary.plain.copy(), [], list[int]()
        buffers = by_rank(
            [work._replace(working=0.0) for work in _stage_works(rows.tolist(), cut)], ranks, accounts.microbatches
        )
        for rank in range(self.ranks):
            own = np.flatnonzero(owners == rank)
            held.append(self._holdings(Weights.total(summary.weights[own]), setting))
            if len(own) and self.survey.problem.strategy.recompute is None:
                free = limit - sum(accounts.resident(held[-1])) - buffers[rank].working
                recomputed += self._to_recompute(summary, own, flights[rank] / ranks.count(rank), free)
        rows[recomputed] = summary.recomputed[recomputed]
        works = _stage_works(rows.tolist(), cut)
        totals = by_rank(works, ranks, accounts.microbatches)
        room = [limit - sum(accounts.resident(holdings)) - work.working for holdings, work in zip(held, totals)]
        costs = accounts.costs(works, ranks, room)
        if play and len(ranks) > 1:
            timeline = schedules.simulate(table(self.strategy(setting), self.mesh, setting.microbatches, costs), costs)
            seconds, peaks = timeline.seconds, list(timeline.peak_bytes)
        else:
            seconds = _scaled_seconds(costs, ranks, setting.microbatches, idle)
            peaks = [work.activations * flights[rank] / ranks.count(rank) for rank, work in enumerate(totals)]
        seconds += max(accounts.exposed(each, work) + accounts.update(each) for each, work in zip(held, totals))
        seconds += self._closing
        peak = max(sum(accounts.memory(each, saved, work.working)) for each, saved, work in zip(held, peaks, totals))
        return Candidate(self, setting, cut, tuple(sorted(recomputed)), seconds, peak, peak <= limit)

    def _savings(self, summary: Summary) -> np.ndarray:
        saving = np.maximum(summary.plain[:, _ACTIVATIONS] - summary.recomputed[:, _ACTIVATIONS], 0)
        return saving * (self.survey.problem.strategy.recompute is None)

    def _to_recompute(self, summary: Summary, own: np.ndarray, flight: float, room: float) -> list[int]:
        """The fewest of a rank's segments that make it fit, or else come nearest; the cheapest a byte go first."""
        plain, again = summary.plain[own], summary.recomputed[own]
        need = plain[:, _ACTIVATIONS].sum() * flight + plain[:, _WORKING].max()
        if need <= room:
            return []
        saving = self._savings(summary)[own]
        useful = np.flatnonzero(saving > 0)
        order = useful[np.argsort((again - plain)[useful, :3].sum(1) / saving[useful], kind="stable")]
        growth = np.maximum(np.maximum.accumulate(again[order, _WORKING]) - plain[:, _WORKING].max(), 0)
        needs = np.concatenate([[need], need - np.cumsum(saving[order]) * flight + growth])
        return own[order[: np.argmax(needs <= max(room, needs.min()))]].tolist()

    def _accounts(self, setting: Setting) -> Accounts:
        zero, stages = setting.zero if self._zero else 0, len(self.stage_ranks(setting))
        return Accounts(self.prices, self.survey.problem.strategy, zero, setting.microbatches, stages)

    def _profile(self, setting: Setting) -> tuple[float, tuple[float, ...]]:
        schedule, count = setting.schedule, setting.microbatches
        if count == 1 and self.survey.problem.strategy.demanded_microbatches > 1:
            return _played(table(self.strategy(setting), self.mesh, 1))
        if isinstance(schedule, Schedule):
            return _played(schedule)
        # After two rounds a named schedule repeats itself, unless it holds every micro-batch.
        short = min(count, 2 * self.ranks + count % self.ranks)
        idle, flights = _named(schedule, self.ranks, setting.chunks, short)
        return idle, tuple(f * count / short if f == short * setting.chunks > 1 else f for f in flights)

    def _holdings(self, weights: Weights, setting: Setting) -> Holdings:
        cutting = self._zero if setting.zero else []
        parts = math.prod(axis.size for axis in cutting)

        def run(total: float) -> float:
            return max(total / _runs(int(total), int(weights.tensors)), weights.largest * total / (weights.stored or 1))

        def calls(total: float, kind: str, others: str) -> float:
            count = _runs(int(total), int(weights.tensors)) if total else 0
            seconds, size = 0.0, total / max(count, 1)
            for axis in cutting:
                seconds, size = seconds + self.prices.collective(kind, size, axis.name), size / axis.size
            rest = (axis for axis in self._batch if others and axis not in cutting)
            return count * (seconds + sum(self.prices.collective(others, size, axis.name) for axis in rest))

        copies, gathers, accounts = weights.used if cutting else weights.cast, 1.0, self._accounts(setting)
        group = run(copies)
        if accounts.layerwise:
            copies, gathers = min(copies, GATHERS_IN_FLIGHT * group), 2 * setting.microbatches
        elif accounts.regathers and (chunks := len(self.stage_ranks(setting)) / self.ranks) > RESIDENT_STAGES:
            copies *= RESIDENT_STAGES / chunks
            gathers = _gathers(setting.schedule, self.ranks, setting.chunks, setting.microbatches)
        copies += min(group, copies / GATHERS_IN_FLIGHT) if cutting else 0
        shared = weights.shared and self.prices.collective("send", weights.shared / parts, PIPELINE)
        reducing = calls(weights.gradients - weights.thin, "reduce_scatter", "all_reduce")
        size = weights.thin_operands / max(weights.thin_gathers, 1)
        for axis in self._batch if weights.thin else ():
            size *= axis.size
            reducing += (
                setting.microbatches * weights.thin_gathers * self.prices.collective("all_gather", size, axis.name)
            )
        if not cutting or len(self._batch) > 1:
            reducing += setting.microbatches * weights.thin_seconds * (self.venue.data_ranks - 1)
        return Holdings(
            stored=weights.stored / parts,
            trained=weights.trained / parts,
            trained_elements=weights.trained_elements / parts,
            tensors=weights.tensors,
            largest=weights.largest / parts,
            copies=copies,
            gradients=weights.gradients - weights.thin * (1 - 1 / parts),
            bucket=run(weights.gradients - weights.thin),
            gather_seconds=gathers * calls(weights.used, "all_gather", ""),
            reduce_seconds=reducing + weights.reduce_seconds + shared,
        )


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
def _runs(total: int, tensors: int) -> int:
    """Into how many buckets or groups the passes would put that many equal tensors."""
    return len(batched(dict.fromkeys(map(str, range(tensors)), total // max(tensors, 1)), total)) or 1


@lru_cache(maxsize=1024)
def _named(name: str, ranks: int, chunks: int, microbatches: int) -> tuple[float, tuple[float, ...]]:
    return _played(schedules.build(name, ranks, chunks, microbatches))


@lru_cache(maxsize=1024)
def _gathers(schedule: str | Schedule, ranks: int, chunks: int, microbatches: int) -> float:
    """How often ZeRO-3 gathers a stage, on average. A named schedule's count is scaled up from a few rounds."""
    if isinstance(schedule, Schedule):
        return statistics.mean(gather_counts(schedule))
    short = min(microbatches, 4 * ranks)
    return statistics.mean(gather_counts(schedules.build(schedule, ranks, chunks, short))) * microbatches / short


def _played(schedule: Schedule) -> tuple[float, tuple[float, ...]]:
    """With equal stages: a rank's idle time, and each rank's peak, in one stage's time and activations."""
    timeline = schedules.simulate(schedule, Costs.uniform(schedule.stages))
    return timeline.seconds * timeline.bubble / 3, timeline.peak_bytes
