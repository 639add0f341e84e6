"""The pipeline cuts that the search tries: the Completer's cheapest one, and those next to it."""

from collections.abc import Iterator

from autopar.completion.stages import Cut, Limits, cheapest_cut, longest_stage, spans

__all__ = ["Cut", "cheapest_cut", "longest_stage", "neighbours", "spans"]


def neighbours(cut: Cut, limits: Limits) -> Iterator[Cut]:
    """The cuts in which one segment has crossed one boundary, leaving no stage empty."""
    for stage in range(1, len(cut) - 1):
        start = cut[stage]
        if start - cut[stage - 1] > 1 and limits[start - 1][1] >= stage:
            yield (*cut[:stage], start - 1, *cut[stage + 1 :])
        if cut[stage + 1] - start > 1 and limits[start][0] < stage:
            yield (*cut[:stage], start + 1, *cut[stage + 1 :])
