import pytest

from autopar.errors import ScheduleError
from autopar.schedules import NAMES, Costs, build, check, chunk_counts, default_chunks, forward_only, lower, stage_ranks
from tests.schedules.reference import plays, shapes


@pytest.mark.parametrize("name", NAMES)
def test_every_size_passes_the_checker(name):
    assert default_chunks(name) in chunk_counts(name)
    for _, ranks, chunks in (shape for shape in shapes(range(1, 9), range(1, 5)) if shape[0] == name):
        for microbatches in range(1, 25):
            schedule = build(name, ranks, chunks, microbatches)
            check(schedule)
            assert schedule.trains and schedule.splits_backward == name.startswith("zb")
            assert schedule.microbatches == microbatches
            assert schedule.stage_ranks == stage_ranks(name, ranks, chunks)


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 2), (2, 1), (2, 5), (3, 6), (4, 3), (5, 7), (8, 17)])
def test_lowered_schedules_play(ranks, microbatches):
    for name, _, chunks in shapes([ranks], [1, 2, 4]):
        schedule = build(name, ranks, chunks, microbatches)
        for lowered in lower(schedule, gathers=True, resident=2), lower(forward_only(schedule)):
            check(lowered)
            assert plays(lowered)


def test_chunks_go_round_robin_or_in_a_v():
    assert stage_ranks("vpp", 3, 2) == (0, 1, 2, 0, 1, 2)
    assert stage_ranks("zb-v", 3, 2) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("zbv", 2, 2, 4), "nearest names are 'zb-v'"),
        (("1f1b", 2, 2, 4), "Write chunks=1, or choose one of .*'vpp'"),
        (("zb-v", 2, 1, 4), "Write chunks=2"),
        (("vpp", 0, 2, 4), "ranks=0"),
        (("vpp", 2, 1.5, 4), "chunks=1.5"),
        (("vpp", 2, 2, 0), "microbatches=0"),
        (("zb-v", 2, 2, 4, Costs.uniform(2)), "describe 2 stages but the schedule has 4"),
        (("zb-v", 2, 2, 4, Costs.uniform(4, memory_limit=[1] * 4)), "one limit a rank"),
    ],
)
def test_impossible_requests_are_refused(arguments, reason):
    with pytest.raises(ScheduleError, match=reason):
        build(*arguments)
