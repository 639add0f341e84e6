"""The order that data imposes on a table; the checker, the simulator and the placement of W all walk it.

A micro-batch passes through a chain of steps: forward through the stages, then backward. With two stages:

    step    0    1    2         3
    action  0F   1F   1B or 1I  0B or 0I

Each step waits for the one before it and for nothing else. Its result has the slot `step * microbatches + microbatch`.
"""

from collections.abc import Iterator
from itertools import pairwise

from autopar.errors import ScheduleError
from autopar.schedules.table import RECEIVES, SENDS, Action, F, Kind, Schedule, W

NO_SLOT = -1


def crossings(schedule: Schedule) -> list[bool]:
    """For each step, whether its result goes to another rank."""
    ranks = schedule.stage_ranks + schedule.stage_ranks[::-1]
    return [here != there for here, there in pairwise(ranks)] + [False]


def slot_of(action: Action, schedule: Schedule) -> int:
    """The slot that an F, B or I fills or a SEND carries, and `NO_SLOT` for the other actions."""
    stage, kind, microbatch = action
    if microbatch is None or kind is W or kind in RECEIVES:
        return NO_SLOT
    step = stage if kind is F or kind is Kind.SEND_F else 2 * schedule.stages - 1 - stage
    return step * schedule.microbatches + microbatch


def dependency_order(schedule: Schedule) -> Iterator[tuple[int, Action, int]]:
    """Yields every (rank, action, slot) after all that it waits for, in linear time, or raises at a deadlock."""
    rows, microbatches = schedule.rows, schedule.microbatches
    needs_send = crossings(schedule) if schedule.communicates else [False] * (2 * schedule.stages)
    available: set[int] = set(range(-microbatches, 0))  # The inputs of step 0.
    waiting: dict[int, int] = {}
    positions = [0] * len(rows)
    runnable = list(range(len(rows)))
    while runnable:
        rank = runnable.pop()
        row = rows[rank]
        for position in range(positions[rank], len(row)):
            action = row[position]
            if (slot := slot_of(action, schedule)) == NO_SLOT:
                yield rank, action, NO_SLOT
                continue
            computes = action.kind not in SENDS
            if computes and slot - microbatches not in available:
                waiting[slot - microbatches] = rank
                positions[rank] = position
                break
            yield rank, action, slot
            if not (computes and needs_send[slot // microbatches]):
                available.add(slot)
                if slot in waiting:
                    runnable.append(waiting.pop(slot))
        else:
            positions[rank] = len(row)
    if waiting:
        raise _deadlock(schedule, positions, waiting)


def _deadlock(schedule: Schedule, positions: list[int], waiting: dict[int, int]) -> ScheduleError:
    """Follows the waits to their cycle, and leaves out the ranks that are only held up by it."""
    awaited = {rank: slot for slot, rank in waiting.items()}
    reasons: dict[int, str] = {}
    rank = min(awaited)
    while rank in awaited and rank not in reasons:
        step, microbatch = divmod(awaited[rank], schedule.microbatches)
        stage = min(step, 2 * schedule.stages - 1 - step)
        direction = "forward" if step == stage else "backward"
        source = schedule.stage_ranks[stage]
        reasons[rank] = (
            f"Rank {rank}, action {schedule.rows[rank][positions[rank]]}: waits for the "
            f"{direction} of stage {stage}, micro-batch {microbatch}, on rank {source}."
        )
        rank = source
    cycle = list(reasons.values())[list(reasons).index(rank) if rank in reasons else 0 :]
    return ScheduleError(
        f"The schedule would deadlock. {' '.join(cycle)} Move one of these actions later, or what it waits for earlier."
    )
