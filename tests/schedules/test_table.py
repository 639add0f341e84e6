import copy
import random

import pytest

from autopar.errors import ScheduleError
from autopar.schedules import Action, Kind, Schedule, lower
from tests.schedules.reference import random_table


def test_actions_print_and_parse():
    for text, action in {
        "1F0": Action(1, Kind.F, 0),
        "12SEND_B34": Action(12, Kind.SEND_B, 34),
        "2UNSHARD": Action(2, Kind.UNSHARD, None),
    }.items():
        assert (str(action), Action.parse(text)) == (text, action)


def test_tables_round_trip():
    generator = random.Random(0)
    for _ in range(50):
        schedule = lower(random_table(generator), gathers=True)
        for twin in Schedule.parse(str(schedule)), Schedule(schedule.rows), copy.deepcopy(schedule):
            assert twin == schedule and hash(twin) == hash(schedule)


def test_all_spellings_give_one_table():
    schedule = Schedule.parse("\ufeff\r\n 1f0,1i0 ,\t1W0,\r\n\r\n0F0 2F0 2b0 0B0\r\n")
    assert schedule == Schedule([["1F0", Action(1, Kind.I, 0), "1w0"], "0F0 2F0 2B0 0B0"])
    assert (schedule.ranks, schedule.stages, schedule.microbatches) == (2, 3, 1)
    assert schedule.stage_ranks == (1, 0, 1)
    assert schedule.splits_backward and not Schedule(["0F0 0B0"]).splits_backward


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (["0F0", "1X0"], "Rank 1: '1X0' is not an action"),
        (["0F"], "'0F' is not an action"),
        (["0UNSHARD1"], "is not an action"),
        ([[Action(-1, Kind.F, 0)]], "'-1F0' is not an action"),
        ([[None]], "'None' is not an action"),
        ([Action(0, Kind.F, 0)], "0F0 is not a row"),
        ("0F0 0B0", "Schedule.parse"),
        (None, "list of rows"),
        ([], "empty"),
        (["0F0", ""], "Rank 1 has no actions"),
        (["0F0", "0B0"], "Rank 1, action 0B0: stage 0 is also on rank 0"),
        (["0F0", "999999999F0"], "no rank runs stage 1"),
    ],
)
def test_malformed_tables_are_refused(rows, reason):
    with pytest.raises(ScheduleError, match=reason):
        Schedule(rows)
