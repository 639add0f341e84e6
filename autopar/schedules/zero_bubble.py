"""Splits each B of a table into I and W, and moves the Ws into idle time (arXiv 2401.10241).

The upstream stage waits only for I, and nothing waits for W. So the order of the other actions stays, and a rank
runs its oldest W when it would otherwise wait, when it is out of memory, and at the end:

    0F0 0F1 0B0 0F2 0B1 0B2   ->   0F0 0F1 0I0 0W0 0F2 0I1 0W1 0I2 0W2
    1F0 1B0 1F1 1B1 1F2 1B2        1F0 1I0 1F1 1I1 1W0 1F2 1I2 1W1 1W2
"""

from collections import deque
from collections.abc import Sequence

from autopar.schedules.costs import Costs
from autopar.schedules.dependencies import dependency_order
from autopar.schedules.simulator import durations, empty_arrivals, memory_changes, peak_bytes, transfer_delays
from autopar.schedules.table import Action, B, F, I, Schedule, W

# The share of a W that must fit into a gap. One that overhangs delays the next action but leaves less for the end;
# which matters more depends on the costs, so each share is tried.
_FITS = (1.0, 0.5)
# Sums of equal floats differ in their last bits, which must not decide a tie.
_ROUNDING = 1e-9


def memory_limits(stage_ranks: Sequence[int], microbatches: int, costs: Costs) -> tuple[float, ...]:
    """The limit of each rank: that of the costs, or else what the fullest rank would hold under 1F1B."""
    if costs.memory_limit is not None:
        return costs.memory_limit
    ranks = max(stage_ranks) + 1
    sizes: list[float] = [0] * ranks
    for rank, size in zip(stage_ranks, costs.activation_bytes):
        sizes[rank] += size
    return (max(min(ranks - rank, microbatches) * size for rank, size in enumerate(sizes)),) * ranks


def split_backward(schedule: Schedule, costs: Costs) -> Schedule:
    """The table of F and B actions, split. No rank exceeds its limit, unless it did before and then by no more."""
    limits = [
        max(limit, peak_bytes(row, costs)) * (1 + _ROUNDING)
        for limit, row in zip(memory_limits(schedule.stage_ranks, schedule.microbatches, costs), schedule.rows)
    ]
    order = list(dependency_order(schedule))
    attempts = (_place(schedule, order, costs, limits, fit) for fit in _FITS)
    return Schedule._generated(min(attempts, key=lambda attempt: attempt[0])[1])


def _place(
    schedule: Schedule, order: list[tuple[int, Action, int]], costs: Costs, limits: list[float], fit: float
) -> tuple[float, list[list[Action]]]:
    """The step time and the rows when a W goes into each gap that holds the share `fit` of it."""
    seconds_of, changes, delays = durations(costs), memory_changes(costs), transfer_delays(schedule, costs)
    weight_seconds, weight_changes = seconds_of[W], changes[W]
    least_gaps = [seconds * (fit - _ROUNDING) for seconds in weight_seconds]
    arrivals, microbatches = empty_arrivals(schedule), schedule.microbatches
    rows: list[list[Action]] = [[] for _ in schedule.rows]
    deferred: list[deque[Action]] = [deque() for _ in schedule.rows]
    clocks, room = [0.0] * schedule.ranks, list(limits)
    for rank, action, slot in order:
        stage, kind, microbatch = action
        row, queue, clock, free = rows[rank], deferred[rank], clocks[rank], room[rank]
        arrival = arrivals[slot - microbatches]
        growth = changes[F if kind is F else I][stage]
        while queue and (growth > free or arrival - clock >= least_gaps[queue[0][0]]):
            oldest = queue.popleft()
            row.append(oldest)
            clock += weight_seconds[oldest[0]]
            free -= weight_changes[oldest[0]]
        # Where even one deferred W would not fit, the backward is not split.
        if kind is B and growth <= free:
            kind, action = I, Action(stage, I, microbatch)
            queue.append(Action(stage, W, microbatch))
        row.append(action)
        clock = clocks[rank] = (arrival if arrival > clock else clock) + seconds_of[kind][stage]
        room[rank] = free - changes[kind][stage]
        arrivals[slot] = clock + delays[slot // microbatches]
    for rank, queue in enumerate(deferred):
        rows[rank] += queue
        clocks[rank] += sum(weight_seconds[action.stage] for action in queue)
    return max(clocks), rows
