"""Deals a global batch's samples to the data ranks and micro-batches, so that they get about as many live tokens each.

>>> deal([9, 8, 2, 1], [[2], [2]])          # two ranks, each with one micro-batch of two samples
[0, 3, 1, 2]

The programs then hold every tensor's samples in that order. That changes no result if all ops treat the samples alike.
Whatever tells them apart is reordered with them: the inputs, and the `arange` from which a dropout mask is drawn.
"""

import heapq
from collections.abc import Sequence

from autopar.ir.graph import Op, Source, Value
from autopar.padding.tokens import ATTENTION, TokenMap


def sample_sources(tokens: TokenMap) -> set[Value]:
    """The values to reorder. None if the samples must stay as they are, since an op or the caller sees their order."""
    context, graph = tokens.context, tokens.graph
    handed = (*graph.outputs.values(), *graph.sources[Source.COTANGENT].values())
    if context.local_inputs or tokens.batch is None or any(map(tokens.samples, handed)):
        return set()
    found = {value for value in graph.values if value.source and tokens.samples(value)}
    for op in graph.ops:
        if not _treats_alike(tokens, op):
            if any(map(tokens.samples, op.operands)) or op.results[0] not in context.input_only:
                return set()
            found.update(filter(tokens.samples, op.results))
    batches = ([factor for _, factor in tokens.factoring.factors(value) if factor.batch] for value in found)
    return found if all(each == [tokens.batch] for each in batches) else set()


def _treats_alike(tokens: TokenMap, op: Op) -> bool:
    samples = [tokens.samples(value) for value in (*op.operands, *op.results)]
    choices = tokens.factoring.choices[op.index] if op.target in ATTENTION else tokens.ties(op)
    return not any(samples) or any(
        choice.batch and [[p] * (p >= 0) for p in choice.needs + choice.gives] == samples for choice in choices
    )


def deal(costs: Sequence[float], counts: Sequence[Sequence[int]]) -> list[int]:
    """The samples' new order. `counts` has the number of samples in each micro-batch of each rank."""
    by_rank = _parts(range(len(costs)), costs, list(map(sum, counts)))
    return [sample for own, sizes in zip(by_rank, counts) for part in _parts(own, costs, sizes) for sample in part]


def _parts(samples: Sequence[int], costs: Sequence[float], sizes: Sequence[int]) -> list[list[int]]:
    """The dearest sample first, each to the lightest part that has room."""
    parts: list[list[int]] = [[] for _ in sizes]
    loads = [(0.0, index) for index, size in enumerate(sizes) if size]
    for sample in sorted(samples, key=lambda sample: -costs[sample]):
        load, index = heapq.heappop(loads)
        parts[index].append(sample)
        if len(parts[index]) < sizes[index]:
            heapq.heappush(loads, (load + costs[sample], index))
    return parts
