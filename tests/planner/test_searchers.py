import itertools

import numpy as np
import pytest

from autopar import Strategy
from autopar.completion.stages import cheapest_cut, longest_stage, spans
from autopar.planner.search import elimination
from autopar.planner.search.searchers import Metropolis
from autopar.planner.search.tables import Pairwise


def random_model(seed, variables=6):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 5, variables)
    linked = [pair for pair in itertools.combinations(range(variables), 2) if random.random() < 0.3 + seed % 3 / 3]
    return Pairwise(
        [random.random(n) for n in counts], {(a, b): random.random((counts[a], counts[b])) for a, b in linked}
    )


def brute_force(model):
    return min(map(model.cost, itertools.product(*(range(len(table)) for table in model.singles))))


@pytest.mark.parametrize("seed", range(12))
def test_each_searcher_against_brute_force(seed):
    model = random_model(seed)
    least = brute_force(model)
    assert model.cost(elimination.minimise(model)) == pytest.approx(least, rel=1e-12)
    assert model.cost(Metropolis(Strategy()).layout(model)) <= 1.05 * least


@pytest.mark.parametrize("seed", range(6))
def test_highs_takes_the_core_when_tables_would_be_too_large(seed, monkeypatch):
    model, cores, solve = random_model(seed), [], elimination._integer_program
    monkeypatch.setattr(elimination, "_integer_program", lambda *args: cores.append(solve(*args)) or cores[-1])
    assert model.cost(elimination.minimise(model, largest=2)) == pytest.approx(brute_force(model), rel=1e-7)
    assert len(cores) == 1


def test_the_chain_follows_its_own_seed_and_budget():
    model = random_model(2, variables=30)
    runs = [Metropolis(Strategy(search_seed=seed, search_budget=5)).layout(model) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]
    assert model.cost(Metropolis(Strategy()).layout(model)) < model.cost(runs[0])


@pytest.mark.parametrize("seed", range(8))
def test_the_stage_cut_against_brute_force(seed):
    random, count, stages = np.random.default_rng(seed), 9, 4
    work, slowness = random.random(count), 1 + random.random(stages)
    loads = spans(work)
    limits = [(0, stages)] * count
    limits[4] = (1 + seed % 2,) * 2

    def cost(cut):
        return sum((slowness[stage] * work[cut[stage] : cut[stage + 1]].sum()) ** 4 for stage in range(stages))

    cuts = [(0, *inner, count) for inner in itertools.combinations(range(1, count), stages - 1)]
    legal = [cut for cut in cuts if cut[limits[4][0]] <= 4 < cut[limits[4][0] + 1]]
    assert cheapest_cut(lambda stage: slowness[stage] * loads, limits, stages) == min(legal, key=cost)


@pytest.mark.parametrize("seed", range(8))
def test_looking_at_short_stages_alone_finds_the_same_cut(seed):
    work, limits = np.random.default_rng(seed).random(80) ** 4, [(0, 16)] * 80
    longest = longest_stage(work, limits, 16)
    found, expected = (cheapest_cut(lambda _, n=n: spans(work, n), limits, 16) for n in (longest, None))
    assert longest < 50 and found == expected
