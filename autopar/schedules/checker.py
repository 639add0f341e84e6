"""Proves that a table can run, before any rank starts it.

>>> check(Schedule(["0F0 0W0 0I0"]))
Traceback (most recent call last):
autopar.errors.ScheduleError: Rank 0, action 0W0: it runs before 0I0, which it needs. Move it after 0I0.
"""

from collections import Counter

from autopar.errors import ScheduleError
from autopar.schedules.dependencies import dependency_order
from autopar.schedules.messages import channels, other_end, peer, receive_for, send_for
from autopar.schedules.rendezvous import rendezvous_order
from autopar.schedules.table import COMPUTE, GATHERS, RECEIVES, SENDS, Action, B, F, I, Kind, Schedule, W


def check(schedule: Schedule) -> None:
    """Raises `ScheduleError` unless the table is complete, in dependency order and free of deadlock.

    A table with any SEND or RECV must have them all, in an order that finishes even if each blocks until its other
    end comes. One with any UNSHARD or RESHARD must have each stage gathered whenever it computes, and none at
    the end.
    """
    positions = _positions(schedule)
    _check_complete(schedule, positions)
    if schedule.communicates:
        _check_messages(schedule, positions)
        _check_channels(schedule)
    if schedule.gathers:
        _check_gathers(schedule)
    for _ in dependency_order(schedule):
        pass
    for _ in rendezvous_order(schedule) if schedule.communicates else ():
        pass


def _error(schedule: Schedule, action: Action, reason: str) -> ScheduleError:
    return ScheduleError(f"Rank {schedule.stage_ranks[action.stage]}, action {action}: {reason}")


def _positions(schedule: Schedule) -> dict[Action, int]:
    """Where in its row each action stands, but for the gathers, which may repeat."""
    entries = [(action, at) for row in schedule.rows for at, action in enumerate(row) if action.kind not in GATHERS]
    positions = dict(entries)
    if len(positions) < len(entries):
        action, count = Counter(action for action, _ in entries).most_common(1)[0]
        raise _error(schedule, action, f"it appears {count} times. Keep one.")
    return positions


def _require_order(schedule: Schedule, positions: dict[Action, int], first: Action, second: Action) -> None:
    """Both actions, which belong to one stage, are there and in this order."""
    if first not in positions:
        raise _error(schedule, first, f"it is missing, and {second} needs it. Add it before {second}.")
    if second not in positions:
        raise _error(schedule, second, f"it is missing, and must follow {first}. Add it after {first}.")
    if positions[first] > positions[second]:
        raise _error(schedule, second, f"it runs before {first}, which it needs. Move it after {first}.")


def _check_complete(schedule: Schedule, positions: dict[Action, int]) -> None:
    trains = schedule.trains
    for stage in range(schedule.stages):
        for microbatch in range(schedule.microbatches):
            forward, full = Action(stage, F, microbatch), Action(stage, B, microbatch)
            if forward not in positions:
                reason = f"it is missing. Every stage must run each of the {schedule.microbatches} micro-batches."
                raise _error(schedule, forward, reason)
            if not trains:
                continue
            inputs, weights = Action(stage, I, microbatch), Action(stage, W, microbatch)
            if inputs not in positions and weights not in positions:
                _require_order(schedule, positions, forward, full)
            elif full in positions:
                reason = f"the row also has part of this backward. Write either {full}, or {inputs} and {weights}."
                raise _error(schedule, full, reason)
            else:
                _require_order(schedule, positions, inputs, weights)
                _require_order(schedule, positions, forward, inputs)


def _check_messages(schedule: Schedule, positions: dict[Action, int]) -> None:
    stage_ranks = schedule.stage_ranks
    needed = set()
    for action in positions:
        if receive := receive_for(action, stage_ranks):
            _require_order(schedule, positions, receive, action)
            needed.add(receive)
        if send := send_for(action, stage_ranks):
            _require_order(schedule, positions, action, send)
            needed.add(send)
    for action in positions:
        if action.kind not in COMPUTE and action not in needed:
            if peer(action, stage_ranks) is None:
                raise _error(schedule, action, "no other rank has the stage at its other end. Remove it.")
            verb = "makes" if action.kind in SENDS else "uses"
            raise _error(schedule, action, f"no action {verb} this message. Remove it.")


def _check_channels(schedule: Schedule) -> None:
    """Messages carry no tags, so the n-th receive from a rank gets that rank's n-th send, whatever it holds."""
    stage_ranks = schedule.stage_ranks
    due = {pair: iter(receives) for pair, receives in channels(schedule.rows, stage_ranks).items()}
    for rank, row in enumerate(schedule.rows):
        for action in row:
            if action.kind in RECEIVES:
                sender = stage_ranks[other_end(action).stage]
                if (expected := next(due[sender, rank])) != action:
                    raise _error(
                        schedule,
                        action,
                        f"it would get {other_end(expected)} from rank {sender}, since messages between two ranks "
                        f"match in order. Post {expected} first.",
                    )


def _check_gathers(schedule: Schedule) -> None:
    for row in schedule.rows:
        gathered: dict[int, Action] = {}
        for action in row:
            stage = action.stage
            if action.kind is Kind.UNSHARD:
                if stage in gathered:
                    raise _error(schedule, action, f"stage {stage} is already gathered. Remove it.")
                gathered[stage] = action
            elif stage not in gathered and (action.kind in COMPUTE or action.kind is Kind.RESHARD):
                raise _error(schedule, action, f"stage {stage} is not gathered. Put {stage}UNSHARD before it.")
            elif action.kind is Kind.RESHARD:
                del gathered[stage]
        for stage, action in gathered.items():
            raise _error(schedule, action, f"stage {stage} stays gathered. Put {stage}RESHARD after its last use.")
