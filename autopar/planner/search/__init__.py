"""The search: from a `Problem` to its `Plan`, in four steps.

    meshes      mesh shapes, and which free dimensions shard the batch        space.py
    layouts     a few for each mesh, from tables over the folded graph        layouts.py
    candidates  micro-batches, schedule, ZeRO, stage cuts and recomputation   pipelines.py
    finalists   the best are simulated, and the very best lowered and priced  here

The objective is the least predicted step time under the memory limit; if nothing fits, the least memory.
Nothing depends on a clock or on the order of a set, so every process finds the same plan.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from autopar.completion import Guidance, complete
from autopar.errors import PlanError
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op
from autopar.ir.layout import Role
from autopar.passes.collectives import transfers
from autopar.passes.lowered import Lowered, Settings
from autopar.planner.cost.estimate import estimate
from autopar.planner.cost.step import Cost
from autopar.planner.plan import ModelIdentity, Plan, RunnerUp, make_plan
from autopar.planner.plan.explain import describe_memory, describe_strategy, format_bytes
from autopar.planner.problem import Problem, settings, table
from autopar.planner.search.cuts import neighbours
from autopar.planner.search.layouts import Layouts
from autopar.planner.search.pipelines import Candidate
from autopar.planner.search.progress import showing_progress
from autopar.planner.search.searchers import SEARCHERS
from autopar.planner.search.space import SearchSpace
from autopar.planner.search.unsearched import without_search
from autopar.planner.strategy import Strategy

_SLACK = 1.25, 1.1  # a candidate whose bound is this far above the best is not looked at; for a small and a large graph
_CLOSE = 1.3  # nor is one lowered whose estimate is
_TOO_CLOSE, _TIED, _TIED_OPS = 1.03, 4, 30_000  # of a large graph, so many that are this close, with about so many ops
_PLAYED, _PLAYED_ACTIONS = 24, 60_000  # at most so many tables are simulated, with about so many actions in all
_POLISHED = 3
_LOWERED, _LOWERED_OPS = 12, 2500  # likewise for lowering
_USUAL_ERROR = 1.15  # a lowered plan's time over its estimate, at most
_SPARE = 0.95  # of the memory that a plan was expected to take
_ATTEMPTS = 4
_RUNNERS_UP = 5
_TIE = 1 - 1e-9

Lower = Callable[[DistributedContext, Settings], Lowered]


class Priced(NamedTuple):
    strategy: Strategy
    lowered: Lowered
    cost: Cost


def search(problem: Problem, model: ModelIdentity, lower: Lower) -> tuple[Plan, Lowered]:
    """The plan and its programs. `lower` runs the passes."""
    if problem.strategy.search == "none":
        priced = _price(problem, *without_search(problem), lower)
        _check_fits(problem, priced)
        return make_plan(problem, model, *priced), priced.lowered
    with showing_progress() as show:
        state = _Search(problem, show, lower)
        winner, priced, ranked = state.run()
    _check_fits(problem, priced)
    notes = state.layouts[winner.pipelines.mesh_candidate].notes(winner.pipelines)
    return make_plan(problem, model, *priced, _runners_up(ranked), notes), priced.lowered


class _Search:
    def __init__(self, problem: Problem, show: Callable[[str], None], lower: Lower) -> None:
        self.problem, self.show, self.lower, self.search_space = problem, show, lower, SearchSpace(problem)
        self.searcher = SEARCHERS[problem.strategy.search](problem.strategy)
        self.mesh_candidates, self.layouts = self.search_space.mesh_candidates(), dict[object, Layouts]()
        self.best, self.priced = math.inf, dict[object, tuple[Candidate, Priced]]()
        self._nearest: dict[object, tuple[Candidate, Priced]] = {}  # by layout, the latest to be lowered
        ops = len(problem.graph.ops) + 1
        self.large = _TIED * ops > _LOWERED_OPS
        self.lowerings = min(_TIED, _TIED_OPS // ops + 1) if self.large else min(_LOWERED, _LOWERED_OPS // ops)

    def run(self) -> tuple[Candidate, Priced, list[Candidate]]:
        """The summaries can be off. If no finalist's real programs fit, the search runs again with less room."""
        limit = room = float(self.problem.memory_limit)
        for attempt in range(_ATTEMPTS):
            ranked = self.finalists(list(self.candidates(room)), room)
            for candidate in self.worth_lowering(ranked):
                self.price(candidate)
            winner, priced = _first_best(list(self.priced.values()), limit)
            if priced.cost.peak_bytes <= limit or not ranked[0].fits:
                break
            needed = self.price(ranked[0]).cost.peak_bytes
            room = 0.0 if attempt == _ATTEMPTS - 2 else ranked[0].peak * min(limit / needed, 0.99)
        if winner.recomputed and priced.cost.peak_bytes < min(limit, winner.peak) * _SPARE:
            # The summaries took it for larger than it is, so it may do with less recomputation.
            room = limit * winner.peak / priced.cost.peak_bytes
            self.price(winner.pipelines.evaluate(winner.config, winner.cut, room, play=True))
            winner, priced = _first_best(list(self.priced.values()), limit)
        ranked = ranked[: 100 * _RUNNERS_UP]
        for _ in range(self.lowerings):
            best = self.corrected(winner, winner).rank
            rival = min(ranked, key=lambda each: self.corrected(each, winner).rank)
            if self.corrected(rival, winner).rank >= best:
                break
            self.price(rival)
            winner, priced = _first_best(list(self.priced.values()), limit)
        # One that still seems better was not priced as the winner was, so the two figures cannot be compared.
        others = [self.corrected(each, winner) for each in (winner, *(x for x, _ in self.priced.values()), *ranked)]
        return winner, priced, [each for each in others if each.rank >= others[0].rank]

    def price(self, candidate: Candidate) -> Priced:
        if candidate.key not in self.priced:
            self.show(f"lowering ({candidate.pipelines.mesh_candidate})")
            found = _price(self.problem, self.complete(candidate), candidate.strategy, self.lower)
            self.priced[candidate.key] = self._nearest[candidate.pipelines] = candidate, found
        return self.priced[candidate.key][1]

    def corrected(self, candidate: Candidate, winner: Candidate) -> Candidate:
        """With its programs' figures if it was lowered. Else they are off as were its layout's, or the winner's."""
        like = self.priced.get(candidate.key) or self._nearest.get(candidate.pipelines)
        estimate, (*_, cost) = like or self.priced[winner.key]
        ratio = cost.step_seconds / (estimate.seconds or 1)
        seconds = cost.step_seconds if estimate.key == candidate.key else candidate.seconds * ratio
        # A large error is the winner's own, and must not hide another mesh.
        seconds = seconds if like else min(seconds, candidate.seconds * _USUAL_ERROR)
        peak = candidate.peak / estimate.peak * cost.peak_bytes if estimate.peak else cost.peak_bytes
        if not like and candidate.pipelines.ranks == 1 < winner.pipelines.ranks:  # A pipeline's errors are its own too.
            seconds, peak = min(seconds, candidate.seconds), min(peak, candidate.peak)
        return replace(candidate, seconds=seconds, peak=peak, fits=peak <= self.problem.memory_limit)

    def worth_lowering(self, ranked: list[Candidate]) -> list[Candidate]:
        """As many as a small graph allows; for a large one, those that the summaries cannot tell from the first."""

        def within(ratio: float) -> list[Candidate]:
            misfit, measure = ranked[0].rank
            return [each for each in ranked[:_PLAYED] if each.rank <= (misfit, ratio * measure)]

        if not self.large:
            return _varied(within(_CLOSE), self.lowerings)
        # Those that differ in their ZeRO stage alone share the summaries' error, which then keeps their order.
        distinct: dict[object, Candidate] = {}
        for each in within(_TOO_CLOSE):
            distinct.setdefault(replace(each, config=each.config._replace(zero=0)).key, each)
        return _varied(list(distinct.values()), self.lowerings if ranked[0].fits else 1)

    def candidates(self, room: float) -> Iterator[Candidate]:
        self.best = math.inf
        for index, mesh_candidate in enumerate(self.mesh_candidates):
            self.show(f"planning mesh {index + 1} of {len(self.mesh_candidates)} ({mesh_candidate})")
            if self.search_space.least_seconds(mesh_candidate) > self.cutoff():
                continue
            if mesh_candidate not in self.layouts:
                self.layouts[mesh_candidate] = Layouts(self.search_space, mesh_candidate, self.searcher)
            found: list[Candidate] = []
            for kind in ("usual", "small"):
                for pipelines in getattr(self.layouts[mesh_candidate], kind):
                    for candidate in self.searcher.arrangements(pipelines, room, self.cutoff):
                        found.append(candidate)
                        self.best = min(self.best, candidate.seconds if candidate.fits else math.inf)
                quickest = min(found, key=lambda each: each.seconds, default=None)
                if quickest is None or quickest.seconds > self.best or (quickest.fits and not quickest.recomputed):
                    break
            yield from found

    def cutoff(self) -> float:
        return _SLACK[self.large] * self.best

    def finalists(self, candidates: list[Candidate], room: float) -> list[Candidate]:
        """All candidates in order, with the first simulated, and the very first with their boundaries tuned."""
        if not candidates:
            raise self.search_space.refusal()
        self.show("simulating schedules")
        ranked, played, actions = sorted(candidates, key=lambda each: each.rank), list[Candidate](), 0
        for candidate in ranked[:_PLAYED]:
            if actions > _PLAYED_ACTIONS and len(played) >= _POLISHED and any(each.fits for each in played):
                break
            played.append(candidate.pipelines.evaluate(candidate.config, candidate.cut, room, play=True))
            actions += _actions(candidate)
        # Those that were not simulated may now seem the best.
        while len(played) < len(ranked) and actions < 2 * _PLAYED_ACTIONS:
            if (candidate := ranked[len(played)]).rank >= min(each.rank for each in played):
                break
            played.append(candidate.pipelines.evaluate(candidate.config, candidate.cut, room, play=True))
            actions += _actions(candidate)
        played.sort(key=lambda each: each.rank)
        polished = len(played) if actions < _PLAYED_ACTIONS / 10 else _POLISHED
        played[:polished] = [_polish(candidate, room, _PLAYED_ACTIONS // polished) for candidate in played[:polished]]
        played.sort(key=lambda each: each.rank)
        return played + ranked[len(played) :]

    def complete(self, candidate: Candidate) -> DistributedContext:
        pipelines, config = candidate.pipelines, candidate.config
        context, mesh_candidate = self.search_space.context(pipelines.mesh), pipelines.mesh_candidate
        fixed: list[dict] = [{} for _ in context.axes[:-1]]
        for site, state in pipelines.layout.items():
            for axis, option in zip(mesh_candidate.model_axes, state):
                if context.axes[axis].role is not Role.CONTEXT:
                    fixed[axis][site] = option.choice if isinstance(site, Op) else option.gives[0][0]
        ranks, runs, cut = pipelines.stage_ranks(config), pipelines.staging(config).runs, candidate.cut
        stages = {op: stage for stage in range(len(ranks)) for run in runs[cut[stage] : cut[stage + 1]] for op in run}
        guidance = Guidance(ranks, config.microbatches, True, mesh_candidate.batch_axes, fixed, stages, config.zero)
        complete(context, self.problem.pins, guidance)
        return context


def _actions(candidate: Candidate) -> int:
    return 3 * candidate.config.microbatches * (len(candidate.cut) - 1)


def _polish(candidate: Candidate, room: float, budget: int) -> Candidate:
    """Shifts boundaries while that helps: the cut knew neither the schedule nor which stages share a rank."""
    pipelines, config = candidate.pipelines, candidate.config
    while (count := budget // (_actions(candidate) + 100)) > 0:
        cuts = list(neighbours(candidate.cut, pipelines.staging(config).limits))
        if len(cuts) > count:
            cuts = heapq.nsmallest(count // 2 + 1, cuts, key=lambda cut: pipelines.evaluate(config, cut, room).rank)
        budget -= len(cuts) * (_actions(candidate) + 100)
        shifted = (pipelines.evaluate(config, cut, room, play=True) for cut in cuts)
        best = min(shifted, key=lambda each: each.rank, default=candidate)
        if best.rank >= (candidate.rank[0], candidate.rank[1] * _TIE):
            break
        candidate = best
    return candidate


def _price(problem: Problem, context: DistributedContext, strategy: Strategy, lower: Lower) -> Priced:
    """A padded or longer batch gathers the weights that this one leaves in their shards, so that must fit too."""

    def cost_of(lowered: Lowered) -> Cost:
        return estimate(problem, strategy, lowered, list(transfers(lowered)))

    schedule = table(strategy, context.mesh, context.state.microbatches)
    lowered = lower(context, settings(problem.cluster, strategy, context, schedule))
    cost, limit = cost_of(lowered), problem.memory_limit
    # A gather holds a weight at most twice: packed, and unpacked.
    most = 2 * sum(context.graph.nbytes(context.graph.parameters[name]) for name in lowered.stationary)
    if most and cost.peak_bytes + most > limit:
        gathering = cost_of(lower(context, replace(lowered.settings, moves_tokens=False)))
        if gathering.peak_bytes > max(limit, cost.peak_bytes):
            cost = cost.model_copy(update={"peak_bytes": gathering.peak_bytes, "memory": gathering.memory})
    return Priced(strategy, lowered, cost)


def _first_best(tried: list[tuple[Candidate, Priced]], limit: float) -> tuple[Candidate, Priced]:
    def rank(pair: tuple[Candidate, Priced]) -> tuple[bool, float]:
        cost = pair[1].cost
        return (True, cost.peak_bytes) if cost.peak_bytes > limit else (False, cost.step_seconds)

    return min(tried, key=rank)


def _describe(candidate: Candidate) -> str:
    pipelines = candidate.pipelines
    fields = describe_strategy(candidate.strategy, pipelines.ranks > 1)
    return f"{pipelines.mesh_candidate}: {fields}" + (f", layout with {pipelines.name}" if pipelines.name else "")


def _varied(ranked: list[Candidate], count: int) -> list[Candidate]:
    """The first `count`, of which at most two share a mesh as long as there are others."""
    mesh_candidates = [each.pipelines.mesh_candidate for each in ranked]
    turns = sorted(range(len(ranked)), key=lambda index: mesh_candidates[:index].count(mesh_candidates[index]) // 2)
    return [ranked[index] for index in sorted(turns[:count])]


def _next_best(candidates: list[Candidate]) -> list[Candidate]:
    """The best that differ from the first."""
    others = {_describe(each): each for each in reversed(candidates)}
    del others[_describe(candidates[0])]
    return _varied(sorted(others.values(), key=lambda each: each.rank), _RUNNERS_UP)


def _runners_up(candidates: list[Candidate]) -> list[RunnerUp]:
    return [
        RunnerUp(description=_describe(each), step_seconds=each.seconds, peak_bytes=round(each.peak), fits=each.fits)
        for each in _next_best(candidates)
    ]


def _check_fits(problem: Problem, priced: Priced) -> None:
    cost, given, mesh = priced.cost, problem.strategy, priced.lowered.context.mesh
    if cost.peak_bytes <= problem.memory_limit or not problem.bounded:
        return
    worst = max(cost.memory, key=lambda memory: memory.total)
    state = worst.parameters + worst.gradients + worst.optimizer
    fixed = [name for name in ("microbatches", "zero", "recompute") if getattr(given, name) is not None]
    devices = math.ceil(mesh.size() * cost.peak_bytes / problem.memory_limit)
    remedies = {
        'search="exact"': given.search == "none",
        f"leaving {' and '.join(fixed)} to the planner": fixed,
        f"more devices (about {devices} or more)": True,
        "a bare device count, so that the planner shapes the mesh": not problem.mesh.unshaped and mesh.size() > 1,
        'an optimizer with less state, such as optimizer="sgd"': worst.optimizer > 0.1 * worst.total,
        "training fewer parameters": worst.gradients + worst.optimizer > 0.3 * worst.total,
        "a smaller batch or shorter sequences": state < 0.7 * worst.total,
        "param_dtype=torch.bfloat16": state < 0.7 * worst.total and given.param_dtype is None,
        "a higher memory_limit": given.memory_limit is not None,
    }
    raise PlanError(
        f"No plan fits the memory limit of {format_bytes(problem.memory_limit)} a device. The least memory found is "
        f"{format_bytes(cost.peak_bytes)} ({cost.peak_bytes} bytes), on the mesh ({mesh}) with "
        f"{describe_strategy(priced.strategy, len(cost.memory) > 1)}: {describe_memory(worst)}. "
        f"What would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )
