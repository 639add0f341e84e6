"""Sets of a tensor's elements, as formulas that a call's inputs decide.

    counted = patterns.make(differs_from_zero, labelled, axes=(0, 1))       # over the tensor's factors 0 and 1
    patterns.both([counted, True])      ->      counted

`True` is all elements and `False` none. A pattern does not vary along an axis that it does not name. Equal formulas are
one node, so that a model's layers share theirs and a call evaluates each once.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Node(int):
    """A formula's number."""


class Pattern(NamedTuple):
    node: Node
    axes: tuple[Hashable, ...]  # a name for each dimension of the node's tensor


Where = Pattern | bool


class Patterns:
    """A formula is a function and its arguments. It is called with an `Evaluation` first, and with nodes evaluated."""

    def __init__(self) -> None:
        self.formulas: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self.open: set[Node] = set()  # those that depend on which tokens are live
        self._nodes: dict[Hashable, Node] = {}

    def node(self, function: Callable[..., Any], *args: Hashable) -> Node:
        if (key := (function, args)) not in self._nodes:
            self._nodes[key] = node = Node(len(self.formulas))
            self.formulas.append(key)
            if function is live or any(type(arg) is Node and arg in self.open for arg in args):
                self.open.add(node)
        return self._nodes[key]

    def make(self, function: Callable[..., Any], *args: Hashable, axes: Iterable[Hashable]) -> Pattern:
        return Pattern(self.node(function, *args), tuple(axes))

    def both(self, parts: Iterable[Where]) -> Where:
        return self._combined(parts, True)

    def either(self, parts: Iterable[Where]) -> Where:
        return self._combined(parts, False)

    def _combined(self, parts: Iterable[Where], neutral: bool) -> Where:
        found = dict.fromkeys(part for part in parts if part is not neutral)
        if (not neutral) in found or not found:
            return neutral if not found else not neutral
        patterns = sorted((part for part in found if isinstance(part, Pattern)), key=lambda part: part.node)
        if len(patterns) == 1:
            return patterns[0]
        axes = tuple(dict.fromkeys(axis for part in patterns for axis in part.axes))
        return self.make(_combine, neutral, *(self.arranged(part, axes) for part in patterns), axes=axes)

    def negated(self, where: Where) -> Where:
        return not where if isinstance(where, bool) else self.make(_negate, where.node, axes=where.axes)

    def renamed(self, where: Where, names: Mapping[Hashable, Hashable]) -> Where:
        """With new names for its axes. Along an axis that gets none, one element in the set counts for all."""
        if isinstance(where, bool):
            return where
        dropped = tuple(dim for dim, axis in enumerate(where.axes) if axis not in names)
        node = self.node(_any, where.node, dropped) if dropped else where.node
        return Pattern(node, tuple(names[axis] for axis in where.axes if axis in names))

    def arranged(self, pattern: Pattern, axes: tuple[Hashable, ...]) -> Node:
        """Its tensor with just these axes, in this order. Those that it lacks have a size of 1."""
        kept: Any = self.renamed(pattern, {axis: axis for axis in axes})
        places = tuple(map(axes.index, kept.axes))
        return kept.node if kept.axes == axes else self.node(_arrange, kept.node, places, len(axes))


class Unfit(Exception):
    """This call's inputs are not what the proof assumes, so it runs on all tokens."""


class Evaluation:
    """The patterns' tensors for one call. `read` gives a known value, and `size` evaluates a size."""

    def __init__(self, patterns: Patterns, read: Callable[[Any], Tensor], size: Callable[[Any], int]) -> None:
        self.patterns, self.read, self.size = patterns, read, size
        self.live: dict[int, Tensor] = {}  # by sequence, for each sample and position
        self._found: dict[Node, Any] = {}

    def __getitem__(self, node: Node) -> Any:
        if node not in self._found:
            function, args = self.patterns.formulas[node]
            self._found[node] = function(self, *(self[arg] if type(arg) is Node else arg for arg in args))
        return self._found[node]

    def forget_live(self) -> None:
        """After `live` has changed."""
        self._found = {node: x for node, x in self._found.items() if node not in self.patterns.open}


def live(call: Evaluation, sequence: int) -> Tensor:
    return call.live[sequence]


def everything(call: Evaluation) -> Tensor:
    return torch.ones((), dtype=torch.bool, device="cpu")


def _combine(call: Evaluation, conjunction: bool, *parts: Tensor) -> Tensor:
    return reduce(torch.bitwise_and if conjunction else torch.bitwise_or, parts)


def _negate(call: Evaluation, x: Tensor) -> Tensor:
    return ~x


def _any(call: Evaluation, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.view(torch.uint8).amax(dims).view(torch.bool)  # several times as fast as `any`


def _arrange(call: Evaluation, x: Tensor, places: tuple[int, ...], count: int) -> Tensor:
    return x[(..., *[None] * (count - x.ndim))].movedim(tuple(range(x.ndim)), places)
