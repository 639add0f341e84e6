"""When a rank may let go of what it has sent.

Waiting for a send could block, or deadlock, until its receive is posted. But a message from a peer proves that the peer
has posted every receive that comes earlier in its row. So sent tensors are freed as the step goes on, at no wait.
"""

from collections import defaultdict

from autopar.schedules.messages import other_end, peer
from autopar.schedules.table import SENDS, Action, Kind, Schedule


def receipts(schedule: Schedule, rank: int) -> dict[Action, list[Action]]:
    """For each RECV of `rank` in a lowered table, the SENDs of `rank` that its message shows to be expected."""
    found: dict[Action, list[Action]] = defaultdict(list)
    for row in schedule.rows:
        posted = []
        for action in row:
            if action.kind in (Kind.RECV_F, Kind.RECV_B) and peer(action, schedule.stage_ranks) == rank:
                posted.append(other_end(action))
            elif action.kind in SENDS and peer(action, schedule.stage_ranks) == rank:
                found[other_end(action)], posted = posted, []
    return dict(found)
