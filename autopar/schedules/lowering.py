"""Small passes from a compute-only table to the one that the executor plays.

>>> print(lower(Schedule(["0F0 0B0", "1F0 1B0"]), gathers=True))
0UNSHARD 0F0 0SEND_F0 0RECV_B0 0B0 0RESHARD
1UNSHARD 1RECV_F0 1F0 1B0 1SEND_B0 1RESHARD

Under NCCL a send ends only with its receive, all of a rank's messages may share one queue, and a compute action may
wait for the whole device: a kernel's first launch does, as do the allocator's retry and Inductor's autotuner. So a
table must finish even if every SEND and RECV blocks until its other end comes. Stages on one rank exchange no messages.
Tied weights' gradients and lent parameters are not in the table, but also travel in one order that all ranks share.
"""

from collections import Counter, defaultdict, deque
from itertools import accumulate, groupby

from autopar.errors import ScheduleError
from autopar.schedules.costs import Costs
from autopar.schedules.dependencies import dependency_order
from autopar.schedules.messages import other_end, receive_for, send_for
from autopar.schedules.simulator import simulate
from autopar.schedules.table import COMPUTE, RECEIVES, Action, ActionRow, F, Kind, Schedule

RESIDENT_STAGES = 2  # gathered at once under ZeRO-3: the one that runs, and the next


def forward_only(schedule: Schedule) -> Schedule:
    """The F actions alone. Dropping actions only removes waits, so a sound table stays free of deadlock."""
    return Schedule([action for action in row if action.kind is F] for row in schedule.rows)


def lower(
    schedule: Schedule, gathers: bool = False, resident: int | None = None, costs: Costs | None = None
) -> Schedule:
    """Adds sends and receives and, with `gathers`, UNSHARD and RESHARD. What the table already spells out stays.

    `resident` bounds how many stages of a rank are gathered at once. `costs`, equal stages by default, decide how
    early receives are posted.
    """
    if resident is not None and resident < 1:
        raise ScheduleError(f"resident={resident} leaves no room for the stage that runs. Give at least 1, or None.")
    if gathers and not schedule.gathers:
        schedule = Schedule._generated(_add_gathers(row, resident or schedule.stages) for row in schedule.rows)
    return schedule if schedule.communicates else _add_messages(schedule, costs or Costs.uniform(schedule.stages))


def gather_counts(schedule: Schedule) -> tuple[int, ...]:
    """How often ZeRO-3 gathers each stage in a step."""
    rows = schedule.rows if schedule.gathers else (_add_gathers(row, RESIDENT_STAGES) for row in schedule.rows)
    counts = Counter(action.stage for row in rows for action in row if action.kind is Kind.UNSHARD)
    return tuple(counts[stage] for stage in range(schedule.stages))


def receive_buffers(schedule: Schedule) -> list[int]:
    """By rank of a lowered table, the most receives that are posted and not yet used."""
    changes = (
        [(action.kind in RECEIVES) - bool(receive_for(action, schedule.stage_ranks)) for action in row]
        for row in schedule.rows
    )
    return [max(accumulate(row)) for row in changes]


def _add_messages(schedule: Schedule, costs: Costs) -> Schedule:
    """Puts all ranks' actions in one order, by when they end, and adds both ends of a message at the same point of it.

    Every row then follows that order, so the earliest action that is left can always run, even if messages block. And a
    receive is posted before the compute action during which its data is sent, so the transfer overlaps that action.
    """
    ends = {span.action: span.end for span in simulate(schedule, costs).spans}
    clocks, timed = [0.0] * schedule.ranks, []
    for rank, action, _ in dependency_order(schedule):
        clocks[rank] = ends.get(action, clocks[rank])
        timed.append((clocks[rank], rank, action))
    rows: list[list[Action]] = [[] for _ in schedule.rows]
    for _, rank, action in sorted(timed, key=lambda entry: entry[0]):  # ties stay in dependency order
        rows[rank].append(action)
        if send := send_for(action, schedule.stage_ranks):
            receive = other_end(send)
            rows[rank].append(send)
            rows[schedule.stage_ranks[receive.stage]].append(receive)
    return Schedule._generated(rows)


def _add_gathers(row: ActionRow, resident: int) -> list[Action]:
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


def _runs(row: ActionRow) -> list[tuple[int, list[Action]]]:
    """The row, divided wherever another stage starts to compute."""
    current = next((action.stage for action in row if action.kind in COMPUTE), row[0].stage)
    owners = [current := action.stage if action.kind in COMPUTE else current for action in row]
    return [(stage, [action for _, action in run]) for stage, run in groupby(zip(owners, row), lambda pair: pair[0])]
