"""The searchers that `Strategy.search` names. Each picks a layout from its tables, and then how to arrange it."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from autopar.planner.search.cuts import Cut, neighbours
from autopar.planner.search.elimination import minimise
from autopar.planner.search.pipelines import Candidate, PipelineSearch
from autopar.planner.search.space import PipelineConfig
from autopar.planner.search.tables import Pairwise
from autopar.planner.strategy import Strategy

_STEPS_A_VARIABLE = 150
_STEPS_A_SETTING = 8


class Searcher(Protocol):
    def layout(self, model: Pairwise) -> list[int]:
        """A state for each variable."""

    def arrangements(self, pipelines: PipelineSearch, limit: float, cutoff: Callable[[], float]) -> Iterator[Candidate]:
        """Candidates under a limit in bytes. One that takes more than `cutoff()` seconds is of no interest."""


class Exact:
    def layout(self, model: Pairwise) -> list[int]:
        return minimise(model)

    def arrangements(self, pipelines: PipelineSearch, limit: float, cutoff: Callable[[], float]) -> Iterator[Candidate]:
        for count in pipelines.search_space.microbatch_counts(pipelines.mesh_candidate):
            settings = [each for each in pipelines.settings(count) if pipelines.bound(each) <= cutoff()]
            found = [pipelines.arrange(config, limit) for config in settings]
            yield from found
            # Without a pipeline, more micro-batches only save memory.
            quickest = min(found, key=lambda each: each.seconds, default=None)
            if pipelines.ranks == 1 and (quickest is None or (quickest.fits and not quickest.recomputed)):
                return


class Metropolis:
    """A move is taken if it helps, and otherwise with probability exp(-harm / temperature), which falls."""

    def __init__(self, strategy: Strategy) -> None:
        self.random, self.budget = random.Random(strategy.search_seed), strategy.search_budget

    def accepts(self, harm: float, temperature: float) -> bool:
        return harm <= 0 or self.random.random() < math.exp(-harm / temperature)

    def layout(self, model: Pairwise) -> list[int]:
        """A move gives one variable a random state, and drags along a random few around it. Only they are priced."""
        singles = [table.tolist() for table in model.singles]
        links: list[dict[int, np.ndarray]] = [{} for _ in singles]
        for (first, second), table in model.pairs.items():
            links[first][second], links[second][first] = table, table.T
        states = [self.random.randrange(len(table)) for table in singles]
        cost = least = float(model.cost(states))
        best, steps = list(states), self.budget or _STEPS_A_VARIABLE * len(singles)
        for step in range(steps if singles else 0):
            if step == steps // 2:
                states, cost = list(best), least
            moved = self._propose(model, links, states)
            harm = sum(singles[v][state] - singles[v][states[v]] for v, state in moved.items())
            for variable, state in moved.items():
                for other, table in links[variable].items():
                    if other not in moved or other > variable:
                        harm += table[state, moved.get(other, states[other])] - table[states[variable], states[other]]
            if self.accepts(harm, _temperature(step / steps) * abs(least) / len(singles) or 1):
                cost += harm
                for variable, state in moved.items():
                    states[variable] = state
                # Summed anew, since the running total loses the small terms beside a large one that has gone.
                if harm < 0 and cost < least and (cost := float(model.cost(states))) < least:
                    best, least = list(states), cost
        return best

    def _propose(self, model: Pairwise, links: list[dict[int, np.ndarray]], states: list[int]) -> dict[int, int]:
        start, reach = self.random.randrange(len(states)), int(2 ** self.random.uniform(0, 6))
        moved = {start: self.random.randrange(len(model.singles[start]))}
        frontier = list(links[start])
        while frontier and len(moved) < reach:
            variable = frontier.pop(self.random.randrange(len(frontier)))
            if variable not in moved:
                # It follows the neighbours that have moved; its old state only settles a near tie.
                costs = model.singles[variable]
                for other, table in links[variable].items():
                    costs = costs + (table[:, moved[other]] if other in moved else 0.1 * table[:, states[other]])
                moved[variable] = int(costs.argmin())
                frontier += links[variable] if moved[variable] != states[variable] else ()
        return moved

    def arrangements(self, pipelines: PipelineSearch, limit: float, cutoff: Callable[[], float]) -> Iterator[Candidate]:
        """A move changes one field of the strategy, or shifts one stage boundary."""
        counts = pipelines.search_space.microbatch_counts(pipelines.mesh_candidate)
        settings = [config for count in counts for config in pipelines.settings(count)]
        if not settings:
            return
        start = self.random.choice(settings)
        seen: dict[tuple[PipelineConfig, Cut | None], Candidate] = {}
        current = seen[start, None] = pipelines.arrange(start, limit)
        yield current
        steps = self.budget or _STEPS_A_SETTING * len(settings)
        for step in range(steps):
            config, cuts = current.config, list(neighbours(current.cut, pipelines.staging(current.config).limits))
            if cuts and self.random.random() < 0.3:
                key: tuple[PipelineConfig, Cut | None] = config, self.random.choice(cuts)
            else:
                key = self.random.choice([other for other in settings if _distance(config, other) <= 1]), None
            if key not in seen:
                seen[key] = pipelines.evaluate(*key, limit) if key[1] else pipelines.arrange(key[0], limit)  # type: ignore[arg-type]
                yield seen[key]
            if self.accepts(_energy(seen[key]) - _energy(current), 0.3 * _temperature(step / steps)):
                current = seen[key]


def _temperature(progress: float) -> float:
    return 0.01**progress


def _distance(first: PipelineConfig, second: PipelineConfig) -> int:
    return (first.microbatches != second.microbatches) + (first[1:3] != second[1:3]) + (first.zero != second.zero)


def _energy(candidate: Candidate) -> float:
    misfit, measure = candidate.rank
    return math.log(max(measure, 1e-12)) + 100 * misfit


SEARCHERS: dict[str, Callable[[Strategy], Searcher]] = {"exact": lambda strategy: Exact(), "mcmc": Metropolis}
