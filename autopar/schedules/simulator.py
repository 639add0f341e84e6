"""Plays a table against estimated costs. Each action starts as soon as its rank is free and its input has arrived.

>>> from autopar.schedules import build
>>> timeline = simulate(build("1f1b", 4, 1, 9), Costs.uniform(4))
>>> timeline.seconds, timeline.bubble, timeline.peak_bytes
(36.0, 0.25, (4, 3, 2, 1))
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from autopar.schedules.costs import Costs
from autopar.schedules.dependencies import NO_SLOT, crossings, dependency_order
from autopar.schedules.messages import other_end
from autopar.schedules.rendezvous import rendezvous_order
from autopar.schedules.table import COMPUTE, SENDS, Action, B, F, I, Kind, Schedule, W


class Span(NamedTuple):
    """When one compute action ran."""

    rank: int
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A simulated step. `bubble` is the share of all ranks' time, from the first start to the last end, spent idle."""

    seconds: float
    bubble: float
    peak_bytes: tuple[float, ...]
    _schedule: Schedule = field(repr=False)
    _times: list[list[float]] = field(repr=False, compare=False)

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """The compute actions, by rank and then by time. Made on demand, since the planner reads only the totals."""
        return tuple(
            Span(rank, action, start, end)
            for rank, (row, times) in enumerate(zip(self._schedule.rows, self._times))
            for action, start, end in zip((action for action in row if action.kind in COMPUTE), times[::2], times[1::2])
        )


def simulate(schedule: Schedule, costs: Costs) -> Timeline:
    """The timeline of a table that passes `check`. Messages overlap compute, and gathers take no time.

    In a lowered table, a message starts once both ends have posted it and the earlier messages of both have ended.
    """
    costs.require(schedule.stages, schedule.ranks)
    seconds_of, delays, microbatches = durations(costs), transfer_delays(schedule, costs), schedule.microbatches
    arrivals = empty_arrivals(schedule)
    clocks, queues = [0.0] * schedule.ranks, [0.0] * schedule.ranks
    times: list[list[float]] = [[] for _ in schedule.rows]
    idle = 0.0
    for rank, action, slot in (rendezvous_order if schedule.communicates else dependency_order)(schedule):
        (stage, kind, _), clock = action, clocks[rank]
        if kind in COMPUTE:
            if slot != NO_SLOT and (arrival := arrivals[slot - microbatches]) > clock:
                idle += arrival - clock
                clock = arrival
            times[rank].append(clock)
            clock = clocks[rank] = clock + seconds_of[kind][stage]
            times[rank].append(clock)
        elif kind in SENDS:
            receiver = schedule.stage_ranks[other_end(action).stage]
            clock = max(clock, clocks[receiver], queues[rank], queues[receiver])
            queues[rank] = queues[receiver] = clock + costs.transfer
        if slot != NO_SLOT:
            arrivals[slot] = clock + delays[slot // microbatches]
    seconds = max(clocks)
    idle += sum(seconds - clock for clock in clocks)
    if schedule.trains:
        peaks = tuple(peak_bytes(row, costs) for row in schedule.rows)
    else:
        peaks = tuple(max(costs.activation_bytes[action.stage] for action in row) for row in schedule.rows)
    return Timeline(seconds, idle / (seconds * schedule.ranks) if seconds else 0.0, peaks, schedule, times)


def durations(costs: Costs) -> dict[Kind, tuple[float, ...]]:
    """The seconds of each compute action, by kind and stage."""
    backward = tuple(map(sum, zip(costs.input_gradient, costs.weight_gradient)))
    return {F: costs.forward, B: backward, I: costs.input_gradient, W: costs.weight_gradient}


def transfer_delays(schedule: Schedule, costs: Costs) -> list[float]:
    """For each step, the seconds until the next step has its result."""
    return [costs.transfer if crosses else 0.0 for crosses in crossings(schedule)]


def empty_arrivals(schedule: Schedule) -> list[float]:
    """A time for each slot, and a spare step at the end, where step 0 finds its inputs by negative index."""
    return [0.0] * ((2 * schedule.stages + 1) * schedule.microbatches)


def memory_changes(costs: Costs) -> dict[Kind, tuple[float, ...]]:
    """The bytes that each compute action adds to its rank, by kind and stage."""
    activations, deferred = costs.activation_bytes, costs.weight_gradient_bytes
    return {
        F: activations,
        B: tuple(-size for size in activations),
        I: tuple(kept - freed for kept, freed in zip(deferred, activations)),
        W: tuple(-size for size in deferred),
    }


def peak_bytes(row: Iterable[Action], costs: Costs) -> float:
    """The most that a rank holds between two actions of a training step."""
    changes = memory_changes(costs)
    held: float = 0
    peak: float = 0
    for stage, kind, _ in row:
        if kind in changes:
            held += changes[kind][stage]
            if held > peak:
                peak = held
    return peak
