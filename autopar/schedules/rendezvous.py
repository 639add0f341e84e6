"""Plays a lowered table as if every SEND and RECV blocked until its other end came.

NCCL can behave so. A send ends only with its receive, all of a rank's messages may share one queue, and a compute
action may wait for the whole device, and so for every message posted before it: a kernel's first launch does, as do the
allocator's retry and Inductor's autotuner. A table that finishes here finishes under any mix of those.
"""

from collections.abc import Iterator

from autopar.errors import ScheduleError
from autopar.schedules.dependencies import slot_of
from autopar.schedules.messages import other_end
from autopar.schedules.table import MESSAGES, SENDS, Action, Schedule


def rendezvous_order(schedule: Schedule) -> Iterator[tuple[int, Action, int]]:
    """Yields (rank, action, slot) as `dependency_order` does, or raises at a deadlock.

    A SEND stands for its RECV too, and is yielded when both ranks have come to them.
    """
    owners, rows = schedule.stage_ranks, [iter(row) for row in schedule.rows]
    blocked: dict[int, Action] = {}
    runnable = list(range(len(rows)))
    while runnable:
        rank = runnable.pop()
        for action in rows[rank]:
            if action.kind in MESSAGES:
                other = other_end(action)
                if blocked.get(owners[other.stage]) != other:
                    blocked[rank] = action
                    break
                del blocked[owners[other.stage]]
                runnable.append(owners[other.stage])
                action = action if action.kind in SENDS else other
            yield owners[action.stage], action, slot_of(action, schedule)
    if blocked:
        raise _deadlock(owners, blocked)


def _deadlock(owners: tuple[int, ...], blocked: dict[int, Action]) -> ScheduleError:
    reasons, rank = dict[int, str](), min(blocked)
    while rank not in reasons:
        other = other_end(blocked[rank])
        reasons[rank] = f"Rank {rank}, action {blocked[rank]}: waits for {other} on rank {owners[other.stage]}."
        rank = owners[other.stage]
    cycle = " ".join(list(reasons.values())[list(reasons).index(rank) :])
    return ScheduleError(
        f"The schedule would deadlock on GPUs, where a message can hold up all that follows it in its row. {cycle} "
        "Leave out every SEND and RECV, and they are added in an order that is safe."
    )
