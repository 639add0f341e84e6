"""Small passes from a compute-only table to the one that the executor plays.

>>> print(lower(Schedule(["0F0 0B0", "1F0 1B0"]), gathers=True))
0UNSHARD 0RECV_B0 0F0 0SEND_F0 0B0 0RESHARD
1UNSHARD 1RECV_F0 1F0 1B0 1SEND_B0 1RESHARD
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import groupby

from autopar.errors import ScheduleError
from autopar.schedules.messages import channels, other_end, receive_for, send_for
from autopar.schedules.table import COMPUTE, Action, F, Kind, Row, Schedule

# How many receives a rank posts beyond the one it needs now. Each holds a buffer, and one hides a transfer behind
# one action; the second covers a neighbour that runs ahead.
RECEIVES_AHEAD = 2


def forward_only(schedule: Schedule) -> Schedule:
    """The F actions alone. Dropping actions only removes waits, so a sound table stays free of deadlock."""
    return Schedule([action for action in row if action.kind is F] for row in schedule.rows)


def lower(schedule: Schedule, gathers: bool = False, resident: int | None = None) -> Schedule:
    """Adds sends and receives and, with `gathers`, UNSHARD and RESHARD. What the table already spells out stays.

    `resident` bounds how many stages of a rank are gathered at once.
    """
    if resident is not None and resident < 1:
        raise ScheduleError(f"resident={resident} leaves no room for the stage that runs. Give at least 1, or None.")
    if gathers and not schedule.gathers:
        schedule = Schedule._generated(_add_gathers(row, resident or schedule.stages) for row in schedule.rows)
    return schedule if schedule.communicates else _add_communication(schedule)


def _add_communication(schedule: Schedule) -> Schedule:
    stage_ranks = schedule.stage_ranks
    rows = [_add_sends(row, stage_ranks) for row in schedule.rows]
    unposted = {pair: deque(receives) for pair, receives in channels(rows, stage_ranks).items()}
    return Schedule._generated(_add_receives(rank, row, stage_ranks, unposted) for rank, row in enumerate(rows))


def _add_sends(row: Row, stage_ranks: Sequence[int]) -> list[Action]:
    return [entry for action in row for entry in (action, send_for(action, stage_ranks)) if entry is not None]


def _add_receives(
    rank: int, row: list[Action], stage_ranks: Sequence[int], unposted: dict[tuple[int, int], deque[Action]]
) -> list[Action]:
    """Posts each receive a little before its use, and before it all that its channel carries earlier."""
    needs = [receive_for(action, stage_ranks) for action in row]
    upcoming = deque(receive for receive in needs if receive is not None)
    posted: set[Action] = set()
    lowered: list[Action] = []
    ahead = 0
    for action, need in zip(row, needs):
        ahead -= need is not None
        while action.kind in COMPUTE and upcoming and ahead < RECEIVES_AHEAD:
            receive = upcoming.popleft()
            channel = unposted.get((stage_ranks[other_end(receive).stage], rank))
            while channel and receive not in posted:
                lowered.append(channel.popleft())
                posted.add(lowered[-1])
            ahead += 1
        lowered.append(action)
    return lowered


def _add_gathers(row: Row, resident: int) -> list[Action]:
    """While one stage runs, the next is gathered. When room is short, the stage needed latest gives way."""
    runs = _runs(row)
    uses: dict[int, deque[int]] = defaultdict(deque)
    for index, (stage, _) in enumerate(runs):
        uses[stage].append(index)
    gathered: list[int] = []
    lowered: list[Action] = []
    for index, (stage, actions) in enumerate(runs):
        wanted = [upcoming for upcoming, _ in runs[index : index + min(2, resident)]]
        for missing in wanted:
            if missing in gathered:
                continue
            if len(gathered) == resident:
                evicted = max(gathered, key=lambda other: uses[other][0])
                gathered.remove(evicted)
                lowered.append(Action(evicted, Kind.RESHARD))
            gathered.append(missing)
            lowered.append(Action(missing, Kind.UNSHARD))
        lowered += actions
        uses[stage].popleft()
        if not uses[stage]:
            gathered.remove(stage)
            lowered.append(Action(stage, Kind.RESHARD))
    return lowered


def _runs(row: Row) -> list[tuple[int, list[Action]]]:
    """The row cut wherever another stage starts to compute."""
    current = next((action.stage for action in row if action.kind in COMPUTE), row[0].stage)
    owners = [current := action.stage if action.kind in COMPUTE else current for action in row]
    return [(stage, [action for _, action in run]) for stage, run in groupby(zip(owners, row), lambda pair: pair[0])]
