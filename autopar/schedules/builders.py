"""The named schedules. Each is a function that returns a compute-only table, and a line in `_SCHEDULES`.

>>> print(build("1f1b", ranks=2, chunks=1, microbatches=3))
0F0 0F1 0B0 0F2 0B1 0B2
1F0 1B0 1F1 1B1 1F2 1B2
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from autopar.errors import ScheduleError, nearest
from autopar.schedules.costs import Costs
from autopar.schedules.simulator import peak_bytes
from autopar.schedules.table import Action, B, F, Schedule
from autopar.schedules.zero_bubble import memory_limits, split_backward


def _round_robin(ranks: int, chunks: int) -> tuple[int, ...]:
    return tuple(range(ranks)) * chunks


def _v_shape(ranks: int, chunks: int) -> tuple[int, ...]:
    return (*range(ranks), *reversed(range(ranks)))


def _even_rounds(ranks: int, microbatches: int) -> list[range]:
    """Rounds of at least `ranks` micro-batches, so that the first is back at rank 0 by the time the last has left."""
    count = max(1, microbatches // ranks)
    bounds = [-(-microbatches * index // count) for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _interleave(ranks: int, chunks: int, rounds: Sequence[range], lead: Callable[[int], int]) -> Schedule:
    """Each round visits a rank's chunks in turn. After a warm-up, forwards and backwards alternate.

    The warm-up brings the largest round to the last chunk, and then runs `lead(rank)` forwards more.
    """
    rows = []
    for rank in range(ranks):
        stages = range(rank, ranks * chunks, ranks)
        forwards = [Action(stage, F, index) for batch in rounds for stage in stages for index in batch]
        backwards = [Action(stage, B, index) for batch in rounds for stage in reversed(stages) for index in batch]
        warmup = min(len(forwards), (chunks - 1) * max(map(len, rounds)) + lead(rank))
        steady = chain.from_iterable(zip(forwards[warmup:], backwards))
        rows.append([*forwards[:warmup], *steady, *backwards[len(forwards) - warmup :]])
    return Schedule._generated(rows)


def _forward_then_backward(ranks: int, chunks: int, microbatches: int, costs: Costs) -> Schedule:
    return _interleave(ranks, chunks, _even_rounds(ranks, microbatches), lambda rank: chunks * microbatches)


def _one_forward_one_backward(ranks: int, chunks: int, microbatches: int, costs: Costs) -> Schedule:
    # With several chunks a doubled lead lets transfers overlap compute (arXiv 2104.04473).
    slack = 1 if chunks == 1 else 2
    return _interleave(ranks, chunks, _even_rounds(ranks, microbatches), lambda rank: slack * (ranks - 1 - rank))


def _zero_bubble(ranks: int, chunks: int, microbatches: int, costs: Costs) -> Schedule:
    """Even rounds where memory allows. Otherwise rounds of `ranks` and a short last one, which hold 1F1B's peak."""
    limits = memory_limits(_round_robin(ranks, chunks), microbatches, costs)
    schedule = _interleave(ranks, chunks, _even_rounds(ranks, microbatches), lambda rank: ranks - 1 - rank)
    uneven = chunks > 1 and microbatches % ranks
    if uneven and any(peak_bytes(row, costs) > limit for row, limit in zip(schedule.rows, limits)):
        rounds = [range(microbatches)[start : start + ranks] for start in range(0, microbatches, ranks)]
        schedule = _interleave(ranks, chunks, rounds, lambda rank: ranks - 1 - rank)
    return split_backward(schedule, costs)


def _zero_bubble_v(ranks: int, chunks: int, microbatches: int, costs: Costs) -> Schedule:
    """Each rank has one stage on the way down the V and one on the way up.

    It runs forwards down until the first micro-batch is on its way up, fills its memory, and then cycles through
    both stages' forwards and backwards. No rank ever holds more than `2 * ranks` activations.
    """
    rows = []
    for rank in range(ranks):
        down, up = rank, 2 * ranks - 1 - rank
        # One entry a turn of the stream (stage, kind); the n-th turn of a stream takes micro-batch n.
        turns = [(down, F)] * (up - down) + [(up, F), (down, F)] * rank + [(up, F), (up, B)] * (ranks - rank)
        turns += [(down, F), (down, B), (up, F), (up, B)] * microbatches
        taken = dict.fromkeys(turns, 0)
        row = []
        for turn in turns:
            if taken[turn] < microbatches:
                row.append(Action(*turn, taken[turn]))
                taken[turn] += 1
        rows.append(row)
    return split_backward(Schedule._generated(rows), costs)


@dataclass(frozen=True)
class _NamedSchedule:
    table: Callable[[int, int, int, Costs], Schedule]
    chunk_counts: range
    default_chunks: int
    placement: Callable[[int, int], tuple[int, ...]] = _round_robin


_ANY = range(1, sys.maxsize)
_SCHEDULES = {
    "fthenb": _NamedSchedule(_forward_then_backward, _ANY, 1),
    "1f1b": _NamedSchedule(_one_forward_one_backward, range(1, 2), 1),
    "vpp": _NamedSchedule(_one_forward_one_backward, _ANY, 2),
    "zb-h1": _NamedSchedule(_zero_bubble, range(1, 2), 1),
    "zb-vpp": _NamedSchedule(_zero_bubble, _ANY, 2),
    "zb-v": _NamedSchedule(_zero_bubble_v, range(2, 3), 2, _v_shape),
}
NAMES = tuple(_SCHEDULES)


def _named(name: str) -> _NamedSchedule:
    if name not in NAMES:
        raise ScheduleError(
            f"There is no schedule {name!r}. The nearest names are {nearest(str(name).lower(), NAMES)}; "
            "for a table of your own, pass a Schedule."
        )
    return _SCHEDULES[name]


def _require_count(what: str, count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise ScheduleError(f"{what}={count!r} cannot make a pipeline. Give a whole number of at least 1.")


def chunk_counts(name: str) -> range:
    """The numbers of stages a rank that the schedule takes. It may be endless: test with `in`, do not iterate."""
    return _named(name).chunk_counts


def default_chunks(name: str) -> int:
    """The number of stages a rank when nobody chooses one."""
    return _named(name).default_chunks


def stage_ranks(name: str, ranks: int, chunks: int) -> tuple[int, ...]:
    """The rank of each stage: round-robin, or a V for "zb-v"."""
    named = _named(name)
    _require_count("ranks", ranks)
    _require_count("chunks", chunks)
    if chunks not in named.chunk_counts:
        others = ", ".join(repr(other) for other in NAMES if chunks in chunk_counts(other))
        raise ScheduleError(
            f"The schedule {name!r} cannot run with chunks={chunks}. "
            f"Write chunks={named.default_chunks}, or choose one of {others}."
        )
    return named.placement(ranks, chunks)


def build(name: str, ranks: int, chunks: int, microbatches: int, costs: Costs | None = None) -> Schedule:
    """The compute-only table of a named schedule. `costs`, equal stages by default, decide where W actions go."""
    stages = len(stage_ranks(name, ranks, chunks))
    _require_count("microbatches", microbatches)
    costs = costs or Costs.uniform(stages)
    costs.require(stages, ranks)
    return _named(name).table(ranks, chunks, microbatches, costs)
