import random
from collections import Counter

import pytest

from autopar.errors import ScheduleError
from autopar.schedules import Schedule, build, check, lower
from autopar.schedules.messages import other_end, send_for
from tests.schedules.reference import finishes_when_messages_block, plays, random_table, shapes, with_early_receives


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("0F0 0F0 0B0", "Rank 0, action 0F0: it appears 2 times"),
        ("0F0 0F1 | 1F0", "Rank 1, action 1F1: it is missing"),
        ("0F0 0F999999999", "Rank 0, action 0F1: it is missing"),
        ("0F0 | 1F0 1B0", "Rank 0, action 0B0: it is missing"),
        ("0F0 0I0", "action 0W0: it is missing"),
        ("0F0 0W0", "action 0I0: it is missing"),
        ("0F0 0B0 0W0", "action 0B0: .* either 0B0, or 0I0 and 0W0"),
        ("0B0 0F0", "action 0B0: it runs before 0F0"),
        ("0F0 0W0 0I0", "action 0W0: it runs before 0I0"),
        ("1F0 0F0", "deadlock. Rank 0, action 1F0: waits for the forward of stage 0"),
        ("0F0 0B0 0F1 0B1 | 1F0 1F1 1B0 1B1", "deadlock. Rank 0, action 0B0: .* Rank 1, action 1F1: waits"),
        ("0F0 0B0 | 1F0 1B0 3F0 3B0 | 2F0 2B0", r"deadlock\. Rank 1, action 1B0: .* Rank 2, action 2B0"),
        ("0F0 0SEND_F0 | 1F0", "Rank 1, action 1RECV_F0: it is missing"),
        ("0F0 | 1RECV_F0 1F0", "Rank 0, action 0SEND_F0: it is missing"),
        ("0SEND_F0 0F0 | 1RECV_F0 1F0", "action 0SEND_F0: it runs before 0F0"),
        ("0F0 0SEND_F0 | 1F0 1RECV_F0", "action 1F0: it runs before 1RECV_F0"),
        ("0F0 0SEND_F0 1RECV_F0 1F0", "action 0SEND_F0: no other rank"),
        ("0F0 0SEND_F0 | 1RECV_F0 1F0 1SEND_B0", "action 1SEND_B0: no action makes"),
        (
            "0F0 0SEND_F0 0F1 0SEND_F1 | 1RECV_F1 1RECV_F0 1F0 1F1",
            "Rank 1, action 1RECV_F1: it would get 0SEND_F0 from rank 0",
        ),
        ("0F0 0RECV_B0 0B0 0SEND_F0 | 1RECV_F0 1F0 1B0 1SEND_B0", "deadlock. Rank 0, action 0B0"),
        ("0UNSHARD 0F0 0RESHARD 0B0", "action 0B0: stage 0 is not gathered"),
        ("0UNSHARD 0UNSHARD 0F0 0RESHARD", "already gathered"),
        ("0UNSHARD 0F0", "stays gathered"),
    ],
)
def test_broken_tables_are_rejected_with_a_reason(table, reason):
    schedule = Schedule(table.split("|"))
    with pytest.raises(ScheduleError, match=reason):
        check(schedule)


@pytest.mark.parametrize(("name", "ranks", "chunks"), shapes([2, 3, 8], [1, 2]))
def test_receives_posted_ahead_of_the_work_that_leads_to_them_are_refused(name, ranks, chunks):
    for microbatches in 1, 2, 5, 16:
        early = with_early_receives(build(name, ranks, chunks, microbatches))
        assert plays(early) and not finishes_when_messages_block(early)
        with pytest.raises(ScheduleError, match=r"deadlock on GPUs.*Rank 0, action \d+RECV_.*Leave out every SEND"):
            check(early)


def naive(schedule):
    """With all receives first, in their senders' order, and each send straight after what makes it."""
    owners = schedule.stage_ranks
    rows = [[entry for action in row for entry in (action, send_for(action, owners)) if entry] for row in schedule.rows]
    receives = [other_end(action) for row in rows for action in row if action.kind.startswith("SEND")]
    return Schedule([a for a in receives if owners[a.stage] == rank] + row for rank, row in enumerate(rows))


def accepted(schedule):
    try:
        check(schedule)
    except ScheduleError:
        return False
    return True


@pytest.mark.parametrize("lowered", [False, True])
def test_the_verdict_on_a_moved_action_is_that_of_playing_the_table(lowered):
    generator, verdicts = random.Random(1), Counter()
    for _ in range(1000):
        schedule = random_table(generator)
        rows = [list(row) for row in (lower(schedule, gathers=True, resident=2) if lowered else schedule).rows]
        row = generator.choice(rows)
        position = generator.randrange(len(row))
        row.insert(max(0, position + generator.randint(-4, 4)), row.pop(position))
        moved = Schedule(rows)
        verdict = accepted(moved)
        assert verdict == (plays(moved) and finishes_when_messages_block(moved) if lowered else plays(naive(moved))), (
            moved
        )
        verdicts[verdict] += 1
    assert min(verdicts[True], verdicts[False]) > 200


def test_no_action_of_a_lowered_table_can_be_dropped():
    generator = random.Random(2)
    for _ in range(300):
        rows = [list(row) for row in lower(random_table(generator), gathers=True).rows]
        row = generator.choice(rows)
        row.pop(generator.randrange(len(row)))
        schedule = Schedule(rows)
        # One stage that loses its only backward is a sound forward-only table.
        assert not accepted(schedule) or not schedule.trains
