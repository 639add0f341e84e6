"""Which message an action needs or makes. The lowering and the checker share these facts.

For a stage 1 whose neighbours are on other ranks:

    0SEND_F0 -> 1RECV_F0, 1F0, 1SEND_F0 -> 2RECV_F0        2SEND_B0 -> 1RECV_B0, 1B0, 1SEND_B0 -> 0RECV_B0
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from autopar.schedules.table import SENDS, Action, B, F, I, Kind

_RECEIVE_KINDS = {F: Kind.RECV_F, B: Kind.RECV_B, I: Kind.RECV_B}
_SEND_KINDS = {F: Kind.SEND_F, B: Kind.SEND_B, I: Kind.SEND_B}
_OTHER_ENDS = {
    Kind.SEND_F: (1, Kind.RECV_F),
    Kind.RECV_F: (-1, Kind.SEND_F),
    Kind.SEND_B: (-1, Kind.RECV_B),
    Kind.RECV_B: (1, Kind.SEND_B),
}


def other_end(message: Action) -> Action:
    """The RECV that matches a SEND, or the SEND that matches a RECV."""
    offset, kind = _OTHER_ENDS[message.kind]
    return Action(message.stage + offset, kind, message.microbatch)


def peer(message: Action, stage_ranks: Sequence[int]) -> int | None:
    """The rank at the other end of a SEND or RECV; None if there is no such stage or it shares the rank."""
    stage = message.stage + _OTHER_ENDS[message.kind][0]
    if 0 <= stage < len(stage_ranks) and stage_ranks[stage] != stage_ranks[message.stage]:
        return stage_ranks[stage]
    return None


def receive_for(action: Action, stage_ranks: Sequence[int]) -> Action | None:
    """The RECV that brings the action's input, if that comes from another rank."""
    return _message(action, _RECEIVE_KINDS.get(action.kind), stage_ranks)


def send_for(action: Action, stage_ranks: Sequence[int]) -> Action | None:
    """The SEND that carries the action's result, if that goes to another rank."""
    return _message(action, _SEND_KINDS.get(action.kind), stage_ranks)


def _message(action: Action, kind: Kind | None, stage_ranks: Sequence[int]) -> Action | None:
    if kind is None:
        return None
    message = Action(action.stage, kind, action.microbatch)
    return None if peer(message, stage_ranks) is None else message


def channels(rows: Iterable[Iterable[Action]], stage_ranks: Sequence[int]) -> dict[tuple[int, int], list[Action]]:
    """For each (sender, receiver), the RECVs in the one order that matches the sends of `rows`."""
    receives: dict[tuple[int, int], list[Action]] = defaultdict(list)
    for rank, row in enumerate(rows):
        for action in row:
            if action.kind in SENDS:
                receive = other_end(action)
                receives[rank, stage_ranks[receive.stage]].append(receive)
    return receives
