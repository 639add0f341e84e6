"""Which factors of a graph's tensors count tokens, and which of an op's factors its rule ties together.

A *sequence* is a family of factors that shares a matmul's rows with the samples, as `length` does in
`mm([batch * length, width], weight)`. An encoder and a decoder have one each. An op is *token-wise* if its rule can
shard both the samples and the sequence with no regard for where a shard lies, for then it treats all tokens alike.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import Factor, Size
from autopar.ops.attention import attention
from autopar.ops.cross_entropy import class_log_prob, class_log_prob_backward
from autopar.ops.dropout_attention import dropout_attention
from autopar.ops.head import linear_log_prob
from autopar.ops.masked_attention import masked_attention
from autopar.padding.patterns import Node, Pattern, Patterns, Where, everything, live
from autopar.rules.zeros import ATTENTION_BACKWARD, HEADS, Sets, vanishing

aten = torch.ops.aten
ATTENTION = (attention, masked_attention, dropout_attention, *ATTENTION_BACKWARD)
# An algorithm may communicate to shard what is not independent. These do so for no token's sake.
_INDEPENDENT = (*HEADS, class_log_prob, class_log_prob_backward)
_MATMULS = (aten.mm.default, aten.addmm.default, linear_log_prob)


class Tokens(NamedTuple):
    """Where a tensor has its tokens: the indices of two factors. A batch of one sample has no factor."""

    sequence: int
    sample: int | None
    position: int

    @property
    def axes(self) -> tuple[int | None, int]:
        return self.sample, self.position


class Link(NamedTuple):
    """The name of an axis within one op. Factors that the rule ties together get the same."""

    number: Hashable
    batch: bool


class TokenMap:
    """A value's patterns name its factors by their indices. None is the samples, in a batch of one."""

    def __init__(self, context: DistributedContext) -> None:
        self.context, self.graph, self.factoring, self.patterns = context, context.graph, context.factoring, Patterns()
        inputs = (factor for value in self.graph.inputs.values() for _, factor in self.factoring.factors(value))
        self.batch: Factor | None = next((factor for factor in inputs if factor.batch), None)
        self.sequences: dict[int, Size] = {}  # by family, the length
        self._blocks: set[int] = set()  # the families of positions that are several factors, and so no sequence
        for op in self.graph.ops:
            if op.target in _MATMULS and not op.backward:
                self._find_sequence(op.results[0])
        self._ties: dict[int, list[Choice]] = {}
        self._live: dict[Tokens, Pattern] = {}
        self._links: dict[int, list[list[Link]]] = {}
        self._tokens: dict[Any, Tokens | None] = {}

    def _find_sequence(self, rows: Value) -> None:
        factors = self.context.dims(rows)[0]
        others = {family: x for family, x in zip(self.factoring.families[rows.index], factors) if x != self.batch}
        if len(others) == len(factors) - bool(self.batch):
            plain = len(others) == 1 and all(factor == Factor(factor.units) for factor in others.values())
            self.sequences.update({family: factor.units for family, factor in others.items() if plain})
            self._blocks = self._blocks or (set(others) if len(others) > 1 else set())

    def splitter(self) -> Op | None:
        """The first op that has a matmul's positions in several dimensions, as blocks or windows."""
        for op in self.graph.ops if self._blocks else ():
            factors = zip(self.factoring.factors(op.results[0]), self.factoring.families[op.results[0].index])
            if len({dim for (dim, _), family in factors if family in self._blocks}) > 1:
                return op
        return None

    def positions(self, value: Value) -> list[int]:
        return [index for index, family in enumerate(self.factoring.families[value.index]) if family in self.sequences]

    def samples(self, value: Value) -> list[int]:
        return [index for index, (_, factor) in enumerate(self.factoring.factors(value)) if factor.batch]

    def tokens(self, value: Value) -> Tokens | None:
        """None unless the value has the samples once, and one sequence once."""
        families = self.factoring.families[value.index]
        if families not in self._tokens:
            samples, positions, factors = self.samples(value), self.positions(value), self.factoring.factors(value)
            fits = len(positions) == 1 and [factors[index][1] for index in samples] == [self.batch] * bool(self.batch)
            found = Tokens(families[positions[0]], next(iter(samples), None), positions[0]) if fits else None
            self._tokens[families] = found
        return self._tokens[families]

    def alone(self, value: Value, dim: int) -> int | None:
        """The index of the factor that is all of a dimension, if one is."""
        dims = self.context.dims(value)
        return sum(map(len, dims[:dim])) if len(dims[dim]) == 1 else None

    def vanishing(self, op: Op) -> list[Sets]:
        return vanishing(op, self.context.rules[op.index])

    def ties(self, op: Op) -> list[Choice]:
        """The choices along whose factor each element of a result depends on the same element of the operands alone."""
        key = id(self.factoring.choices[op.index])  # Ops with one rule and equal factors share these.
        if key not in self._ties:
            self._ties[key] = self._find_ties(op)
        return self._ties[key]

    def _find_ties(self, op: Op) -> list[Choice]:
        rule, values = self.context.rules[op.index], (*op.operands, *op.results)
        if rule is None or (rule.algorithms and op.target not in _INDEPENDENT):
            return []

        def is_free(position: int, index: int) -> bool:
            dim, factor = self.factoring.factors(values[position])[index]
            return factor.widths == (1,) and rule.contiguous.isdisjoint(rule.tensors[position][dim])

        sharded = (choice for choice in self.factoring.choices[op.index] if choice.slot)
        return [c for c in sharded if all(is_free(*pair) for pair in enumerate(c.needs + c.gives) if pair[1] >= 0)]

    def links(self, op: Op) -> list[list[Link]]:
        """By tensor, operands first, and by factor."""
        if (key := id(self.factoring.choices[op.index])) not in self._links:
            factors = [self.factoring.factors(value) for value in (*op.operands, *op.results)]
            links = [[Link((at, i), f.batch) for i, (_, f) in enumerate(each)] for at, each in enumerate(factors)]
            for number, choice in enumerate(self.ties(op)):
                for position, index in enumerate(choice.needs + choice.gives):
                    if index >= 0:
                        links[position][index] = Link(number, choice.batch)
            self._links[key] = links
        return self._links[key]

    def into(self, op: Op, position: int, where: Where) -> Where:
        """A pattern of one of the op's tensors, with the op's names for its axes."""
        if isinstance(where, bool):
            return where
        return self.patterns.renamed(where, dict([(None, None), *enumerate(self.links(op)[position])]))

    def out_of(self, op: Op, position: int, where: Where) -> Where:
        """The reverse. It is widened to all where it would depend on other ranks' samples, or on no position."""
        if isinstance(where, bool):
            return where
        names: dict[Any, Any] = {None: None, **{link: index for index, link in enumerate(self.links(op)[position])}}
        links = [axis for axis in where.axes if isinstance(axis, Link)]
        if any(link.batch and link not in names for link in links) or all(x.batch or x not in names for x in links):
            return True
        return self.patterns.renamed(where, names)

    def live(self, tokens: Tokens) -> Pattern:
        if tokens not in self._live:
            self._live[tokens] = self.patterns.make(live, tokens.sequence, axes=tokens.axes)
        return self._live[tokens]

    def by_token(self, where: Pattern | bool, tokens: Tokens) -> Node:
        """The tokens that have an element in a set that is not empty, as a matrix that may need to be broadcast."""
        pattern = self.patterns.make(everything, axes=()) if isinstance(where, bool) else where
        return self.patterns.arranged(pattern, tokens.axes)


def is_selective(where: Where, tokens: Tokens) -> bool:
    """Whether a set may leave out some of a sample's tokens."""
    return not where if isinstance(where, bool) else tokens.position in where.axes
