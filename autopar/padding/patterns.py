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
        self._combinations: dict[Hashable, Pattern] = {}
        self._parts: dict[Node, list[Pattern]] = {}  # whose axes are the node's dimensions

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
        if (key := (neutral, *found)) not in self._combinations:
            self._combinations[key] = self._combination(found, _all_of if neutral else _any_of)  # type: ignore[arg-type]
        return self._combinations[key]

    def _combination(self, parts: Iterable[Pattern], function: Any) -> Pattern:
        """Without the terms that change nothing. A term over queries and keys costs a call milliseconds."""

        def absorbs(first: Pattern, second: Pattern) -> bool:
            return self.is_within(first, second) if function is _all_of else self.is_within(second, first)

        patterns: list[Pattern] = []
        for term in (term for part in parts for term in self._terms(part, function) or [part]):
            if not any(absorbs(other, term) for other in patterns):
                patterns = [*(other for other in patterns if not absorbs(term, other)), term]
        patterns.sort(key=lambda part: part.node)
        if len(patterns) == 1:
            return patterns[0]
        axes = tuple(dict.fromkeys(axis for part in patterns for axis in part.axes))
        made = self.make(function, *(self.arranged(part, axes) for part in patterns), axes=axes)
        self._parts[made.node] = [Pattern(part.node, tuple(map(axes.index, part.axes))) for part in patterns]
        return made

    def _terms(self, pattern: Pattern, *functions: Any) -> list[Pattern]:
        """What it is made of, with its names for their axes; nothing unless one of these functions makes it."""
        parts = self._parts[pattern.node] if self.formulas[pattern.node][0] in functions else []
        names = dict(enumerate(pattern.axes))
        return [Pattern(part.node, tuple(names.get(axis, object()) for axis in part.axes)) for part in parts]  # type: ignore[call-overload]

    def is_within(self, inner: Pattern, outer: Pattern) -> bool:
        """Whether the formulas show that, whatever the inputs."""
        if inner == outer or any(self.is_within(term, outer) for term in self._terms(inner, _all_of, _any_along)):
            return True
        if any(self.is_within(inner, term) for term in self._terms(outer, _any_of, _any_along)):
            return True
        return all(self.is_within(term, outer) for term in terms) if (terms := self._terms(inner, _any_of)) else False

    def negated(self, where: Where) -> Where:
        if isinstance(where, bool):
            return not where
        function, args = self.formulas[where.node]
        return where._replace(node=args[0] if function is _negate else self.node(_negate, where.node))

    def renamed(self, where: Where, names: Mapping[Any, Any]) -> Where:
        """With new names for its axes. Along an axis that gets none, one element in the set counts for all."""
        if isinstance(where, bool):
            return where
        node, kept = where.node, [axis for axis in where.axes if axis in names]
        if len(kept) < len(where.axes):
            node = self.node(_any_along, node, tuple(dim for dim, axis in enumerate(where.axes) if axis not in names))
            self._parts[node] = [Pattern(where.node, tuple(kept.index(x) if x in names else -1 for x in where.axes))]
        return Pattern(node, tuple(names[axis] for axis in kept))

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


def _all_of(call: Evaluation, *parts: Tensor) -> Tensor:
    return reduce(torch.bitwise_and, sorted(parts, key=Tensor.numel))


def _any_of(call: Evaluation, *parts: Tensor) -> Tensor:
    return reduce(torch.bitwise_or, sorted(parts, key=Tensor.numel))


def _negate(call: Evaluation, x: Tensor) -> Tensor:
    return ~x


def _any_along(call: Evaluation, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.view(torch.uint8).amax(dims).view(torch.bool)  # several times as fast as `any`


def _arrange(call: Evaluation, x: Tensor, places: tuple[int, ...], count: int) -> Tensor:
    return x[(..., *[None] * (count - x.ndim))].movedim(tuple(range(x.ndim)), places)
