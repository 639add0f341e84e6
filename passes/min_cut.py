"""Chooses which tensors to recompute, by a minimum cut between the forward and the backward pass.

A tensor has two nodes, "made" and "at hand". Cutting the edge between them saves it, at the price of its bytes.
Cutting the edge from the source to "made" recomputes it, at a small price, and then its operands must be at hand.

    source -> gate made -> gate at hand -> silu made -> silu at hand -> sink (the backward pass reads it)
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import networkx as nx

T = TypeVar("T")

_WRITTEN_PER_SAVED = 16  # the most bytes that are worth writing again to save one
_SOURCE, _SINK = -1, -2


class _Tensor(NamedTuple):
    nbytes: int
    needed: bool
    operands: tuple[int, ...] | None  # None if it cannot be recomputed


def to_recompute(needed: Collection[T], recipes: Mapping[T, Sequence[T]], nbytes: Callable[[T], int]) -> set[T]:
    """The backward pass reads `needed`. `recipes` has the operands of each tensor that may be recomputed."""
    # What is needed and has no recipe is saved in any case, so it joins no two parts of the problem.
    links: dict[T, list[T]] = defaultdict(list)
    operands: dict[T, list[T]] = {}
    pending = [tensor for tensor in needed if tensor in recipes]
    while pending:
        if (tensor := pending.pop()) in recipes and tensor not in operands:
            operands[tensor] = [each for each in recipes[tensor] if each in recipes or each not in needed]
            pending += operands[tensor]
            for each in operands[tensor]:
                links[tensor].append(each)
                links[each].append(tensor)
    chosen, seen = set[T](), set[T]()
    for first in (tensor for tensor in operands if tensor not in seen):
        part, numbers = [first], {first: 0}
        for tensor in part:
            for each in links[tensor]:
                if each not in numbers:
                    numbers[each] = len(part)
                    part.append(each)
        seen.update(part)
        problem = tuple(
            _Tensor(nbytes(x), x in needed, tuple([numbers[each] for each in operands[x]]) if x in operands else None)
            for x in part
        )
        chosen.update(part[number] for number in _solve(problem))
    return chosen


@lru_cache(maxsize=4096)  # layers repeat, and so do their parts
def _solve(tensors: tuple[_Tensor, ...]) -> tuple[int, ...]:
    """An edge without a capacity cannot be cut. Capacities are integers, so every rank finds the same cut."""
    network = nx.DiGraph()
    for number, (nbytes, needed, operands) in enumerate(tensors):
        made, at_hand = 2 * number, 2 * number + 1
        network.add_edge(made, at_hand, capacity=nbytes * _WRITTEN_PER_SAVED)
        network.add_edge(_SOURCE, made, **({} if operands is None else {"capacity": nbytes + 1}))
        network.add_edges_from((2 * operand + 1, made) for operand in operands or ())
        if needed:
            network.add_edge(at_hand, _SINK)
    _, (_, backward) = nx.minimum_cut(network, _SOURCE, _SINK, flow_func=nx.flow.edmonds_karp)
    return tuple(number for number in range(len(tensors)) if 2 * number in backward)
