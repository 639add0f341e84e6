"""Where the stages begin, by dynamic programming over the segments."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

Limits = Sequence[tuple[int, int]]  # each segment's earliest and latest stage
Cut = tuple[int, ...]  # each stage's first segment, and then the number of segments

_EMPTY = 1e30  # an empty stage costs more than any imbalance


def spans(values: np.ndarray) -> np.ndarray:
    """At [i, j], the sum of the values from i up to j."""
    totals = np.concatenate([[0.0], np.cumsum(values)])
    return totals[None, :] - totals[:, None]


def cheapest_cut(loads: Callable[[int], np.ndarray], limits: Limits, stages: int) -> Cut | None:
    """The cut with the least sum of fourth powers, given each stage's load for every span. None if the limits clash.

    The slowest stage sets the pace, but the others count too: they fill and drain the pipeline, and share its ranks.
    """
    count, (earliest, latest) = len(limits) + 1, np.array(limits).T
    barrier = np.tril(np.full((count, count), np.inf), -1) + np.diag(np.full(count, _EMPTY))
    best, starts = np.where(np.arange(count) == 0, 0.0, np.inf), []
    for stage in range(stages):
        options = best[:, None] + np.square(np.square(loads(stage))) + barrier
        if (barred := (stage < earliest) | (stage > latest)).any():
            options[spans(barred) > 0] = np.inf
        starts.append(options.argmin(0))
        best = options.min(0)
    if not np.isfinite(best[-1]):
        return None
    cut = [count - 1]
    for start in reversed(starts):
        cut.append(int(start[cut[-1]]))
    return tuple(cut[::-1])


def neighbours(cut: Cut, limits: Limits) -> Iterator[Cut]:
    """The cuts in which one segment has crossed one boundary, leaving no stage empty."""
    for stage in range(1, len(cut) - 1):
        start = cut[stage]
        if start - cut[stage - 1] > 1 and limits[start - 1][1] >= stage:
            yield (*cut[:stage], start - 1, *cut[stage + 1 :])
        if cut[stage + 1] - start > 1 and limits[start][0] < stage:
            yield (*cut[:stage], start + 1, *cut[stage + 1 :])
