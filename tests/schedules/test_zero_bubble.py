import random
from dataclasses import replace

import pytest

from autopar.schedules import Costs, Kind, build, check, simulate
from tests.schedules.reference import shapes

SHAPES = [shape for shape in shapes([1, 2, 3, 5, 8], [1, 2, 3]) if shape[0].startswith("zb")]


@pytest.mark.parametrize("deferred", [0.4, 1, 1.5])
def test_the_default_limit_is_the_peak_of_1f1b(deferred):
    for name, ranks, chunks in SHAPES:
        costs = Costs.uniform(ranks * chunks, weight_gradient_bytes=deferred)
        for microbatches in 1, 4, 7, 16:
            schedule = build(name, ranks, chunks, microbatches, costs)
            check(schedule)
            assert max(simulate(schedule, costs).peak_bytes) <= min(ranks, microbatches) * chunks + 1e-6


def test_uneven_stages_keep_to_each_ranks_limit():
    generator = random.Random(6)
    for name, ranks, chunks in SHAPES * 4:
        columns = [[generator.randint(0, 9) for _ in range(ranks * chunks)] for _ in range(5)]
        costs = Costs(*columns[:3], generator.random(), *columns[3:], memory_limit=[0] * ranks)
        microbatches = generator.randint(1, 12)
        floors = simulate(build(name, ranks, chunks, microbatches, costs), costs).peak_bytes
        costs = replace(costs, memory_limit=[floor + generator.randint(0, 20) for floor in floors])
        schedule = build(name, ranks, chunks, microbatches, costs)
        check(schedule)
        assert all(peak <= limit for peak, limit in zip(simulate(schedule, costs).peak_bytes, costs.memory_limit))


def test_a_tight_limit_gives_1f1b_memory_and_a_loose_one_a_faster_step():
    tight, loose = (Costs.uniform(4, memory_limit=[limit] * 4) for limit in (0, 100))
    frugal, fast = (simulate(build("zb-h1", 4, 1, 12, costs), costs) for costs in (tight, loose))
    assert frugal.peak_bytes == (4, 3, 2, 1)
    assert fast.seconds < frugal.seconds


def test_a_backward_stays_whole_where_its_w_would_not_fit():
    schedule = build("zb-h1", 4, 1, 8, Costs.uniform(4, weight_gradient_bytes=1.5))
    assert Kind.B in {action.kind for action in schedule.rows[0]}
    assert Kind.B not in {action.kind for action in schedule.rows[-1]}
