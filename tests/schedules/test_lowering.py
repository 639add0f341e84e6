import random
from itertools import accumulate

import pytest

from autopar.errors import ScheduleError
from autopar.schedules import Costs, Kind, Schedule, build, check, forward_only, lower, simulate
from tests.schedules.reference import finishes_when_messages_block, plays, random_table, shapes


def only(schedule, *kinds):
    return tuple(tuple(action for action in row if action.kind in kinds) for row in schedule.rows)


def test_any_sound_table_lowers_to_one_that_plays():
    generator = random.Random(3)
    for _ in range(300):
        table = random_table(generator)
        resident = generator.choice([None, 1, 2, 3])
        for schedule in table, forward_only(table):
            lowered = lower(schedule, gathers=True, resident=resident)
            check(lowered)
            assert plays(lowered) and finishes_when_messages_block(lowered), schedule
            assert only(lowered, Kind.F, Kind.B, Kind.I, Kind.W) == schedule.rows
            assert lower(lowered, gathers=True) == lowered
            for rank, row in enumerate(only(lowered, Kind.UNSHARD, Kind.RESHARD)):
                if resident is None:
                    assert len(row) == 2 * schedule.stage_ranks.count(rank)
                else:
                    assert max(accumulate(1 if action.kind is Kind.UNSHARD else -1 for action in row)) <= resident


@pytest.mark.parametrize(("name", "ranks", "chunks"), shapes(range(2, 9), [1, 2]))
def test_named_schedules_finish_when_messages_block_and_lose_no_time(name, ranks, chunks):
    generator = random.Random(ranks)
    for microbatches in (*range(1, ranks + 3), 2 * ranks + 1):
        forward, inputs, weights = ([generator.randint(0, 9) for _ in range(ranks * chunks)] for _ in range(3))
        costs = Costs(forward, inputs, weights, 0, forward, forward)
        table = build(name, ranks, chunks, microbatches, costs)
        check(lowered := lower(table, costs=costs))
        assert finishes_when_messages_block(lowered)
        assert simulate(lowered, costs).spans == simulate(table, costs).spans


def test_gathers_can_be_added_to_a_table_that_communicates():
    generator = random.Random(4)
    for _ in range(100):
        schedule = lower(random_table(generator))
        gathered = lower(schedule, gathers=True, resident=1)
        assert gathered.gathers and plays(gathered)
        assert only(gathered, *schedule.kinds) == schedule.rows


def test_forward_only_keeps_the_forwards():
    schedule = lower(build("zb-v", 3, 2, 5), gathers=True)
    assert forward_only(schedule).rows == only(schedule, Kind.F)


def receive_buffers(schedule):
    """The most receives that any rank has posted and not yet used."""
    peak = 0
    for row in schedule.rows:
        posted = set()
        for stage, kind, microbatch in row:
            if kind.startswith("RECV"):
                posted.add((stage, kind[-1], microbatch))
            else:
                posted.discard((stage, "B" if kind is Kind.I else kind, microbatch))
            peak = max(peak, len(posted))
    return peak


@pytest.mark.parametrize(("name", "ranks", "chunks"), shapes([2, 4], [1, 2, 3]))
def test_receive_buffers_do_not_grow_with_the_microbatches(name, ranks, chunks):
    few, many = (build(name, ranks, chunks, microbatches) for microbatches in (16, 64))
    assert receive_buffers(lower(many)) == receive_buffers(lower(few))
    assert receive_buffers(lower(forward_only(many))) == receive_buffers(lower(forward_only(few)))


def test_receives_and_gathers_start_before_the_previous_action():
    row = [str(action) for action in lower(build("vpp", 2, 2, 4), gathers=True).rows[1]]
    assert row.index("1RECV_F1") < row.index("1F0")
    assert row.index("3UNSHARD") < row.index("1F1") < row.index("3F0")


def test_the_stage_needed_latest_is_evicted():
    lowered = lower(Schedule(["0F0 1F0 2F0 2B0 1B0 0B0"]), gathers=True, resident=2)
    assert (
        str(lowered)
        == "0UNSHARD 1UNSHARD 0F0 0RESHARD 2UNSHARD 1F0 2F0 2B0 2RESHARD 0UNSHARD 1B0 1RESHARD 0B0 0RESHARD"
    )
    with pytest.raises(ScheduleError, match="resident=0"):
        lower(lowered, gathers=True, resident=0)
