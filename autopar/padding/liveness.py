"""Which ops may run on the live tokens alone, and what makes a token live. It is followed backward from the results.

A value is *needed* at some of its elements. A token-wise op is *packed* if its results are needed at only some tokens,
and those then count as live. Any other op stays *dense*: it gets zeros in place of dead tokens, and passes on what it
needs of its operands. So that zeros cannot turn into NaN, that is all of an operand unless the op keeps it finite.

    loss = where(counted, -log_prob, 0).sum()       the counted tokens are live
    attention(query, key, value, mask)              so is each key that a live query sees
    mm(gradient.T, x)                               a sum over the live tokens, since the gradient is zero elsewhere
    convolution(x)                                  needs all of `x`, so whatever makes that stays dense
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from autopar.ir.factoring import Choice
from autopar.ir.graph import DENSE_VIEWS, Op, Value, name_of
from autopar.ir.layout import PARTIAL, Size
from autopar.padding.attention import OF_KEYS, OF_QUERIES, Attention, attention_of, keys_seen
from autopar.padding.known import Known
from autopar.padding.patterns import Node, Where
from autopar.padding.tokens import ATTENTION, Link, TokenMap, Tokens, is_selective
from autopar.padding.zeros import SOFTMAXES, Zeros, branches
from autopar.rules.pointwise import checked, pointwise
from autopar.rules.random import random_bits, random_keys
from autopar.rules.registry import rule_function
from autopar.rules.zeros import ATTENTION_BACKWARD

DRAWS = (random_bits, random_keys)
# Beside the ops that are linear in an operand, these give finite results for any finite one.
_FINITE = {"add", "sub", "rsub", "where", "masked_fill", "tanh", "tanh_backward", "sigmoid", "relu", "clamp"}
_FINITE |= {"maximum", "minimum", "_softmax_backward_data", *SOFTMAXES}


class Packed(NamedTuple):
    """How an op runs on packed tokens."""

    like: Value  # one of its tensors that has them
    summed: tuple[int, ...] = ()  # if it sums over them, the operands that are zero at all other tokens
    attention: Attention | None = None


class Liveness:
    def __init__(self, tokens: TokenMap, dense: Iterable[Op] = ()) -> None:
        self.tokens, self.context, self.graph, self.patterns = tokens, tokens.context, tokens.graph, tokens.patterns
        self.known = Known(tokens)
        self.needed: dict[tuple[int, Node], None] = {}  # sets of a sequence's tokens that must be live
        self.zeros = Zeros(tokens, self.known, self.needed)
        self.packed: dict[Op, Packed] = {}
        self.causes: dict[Value, Op | str] = {}  # of being needed at all tokens: an op, or a result of the call
        self.batch_axes = [axis for axis in self.context.grid.batch_axes if self.context.axes[axis].size > 1]
        self._wanted: dict[Value, dict[Where, None]] = defaultdict(dict)
        self._dense = {*self.zeros.masking, *dense}
        for (kind, name), value in self.graph.outputs.items():
            self._want(value, True, f"the {kind.replace('_', ' ')} {name!r}" if name else f"the {kind}")
        for term in self.graph.gradient_terms:
            self._want(term, True, "a gradient")
        for op in reversed(self.graph.ops):
            self._visit(op)
        self._leave_views_dense()

    def _leave_views_dense(self) -> None:
        """Those next to a dense op. Tokens then move where they are whole rows, and no reshape copies them twice."""
        views = [op for op in self.graph.ops if op.target in DENSE_VIEWS and op in self.packed]
        for op in views:
            if op.operands[0].producer not in self.packed and op.operands[0] not in self.context.input_only:
                del self.packed[op]
        for op in reversed(views):
            if self.packed.keys().isdisjoint(op.results[0].users):
                self.packed.pop(op, None)

    def flops(self) -> dict[int, Size]:
        """Of the packed ops, by sequence."""
        counts = Counter((self.sequence(op), self.context.rules[op.index].flops) for op in self.packed)
        found: dict[int, Size] = defaultdict(int)
        for (sequence, flops), count in counts.items():
            found[sequence] += count * flops
        for attention in (each.attention for each in self.packed.values() if each.attention):
            found[attention.keys.sequence] += 0
        return dict(found)

    def sequence(self, op: Op) -> int:
        return self.tokens.tokens(self.packed[op].like).sequence  # type: ignore[union-attr]

    def _want(self, value: Value, where: Where, cause: Op | str) -> None:
        if value not in self.context.input_only and where is not False:
            self._wanted[value][where] = None
            positions = self.tokens.positions(value)
            in_full = positions and (where is True or set(positions).isdisjoint(where.axes))
            # The forward pass comes later here, and its op is the one that the user wrote.
            if in_full and not isinstance(self.causes.get(value), str):
                self.causes[value] = cause

    def _visit(self, op: Op) -> None:
        if op.results[0] in self.context.input_only:
            # Its dense form stays at hand. A packed one pays where a token has many elements, as in a dropout mask.
            found = self._tokenwise(op) if len(self.tokens.factoring.factors(op.results[0])) > 2 else None
            # Ranks with lengths of their own draw apart by a flat index, which `VariableLength` finds by its size.
            flat = op.target in DRAWS and self.context.local_inputs and any(map(self.tokens.tokens, op.operands))
            if found and not flat and all(map(self.tokens.tokens, op.results)):
                self.packed[op] = found
            return
        attention = attention_of(self.tokens, self.known, op)
        found = self._attending(op, attention) if attention else self._tokenwise(op)
        if found and all(map(self._is_partly_needed, op.results)):
            return self._pack(op, found)
        wanted = self._of_attention(op, attention) if attention else self._of_dense(op)
        for operand, where in zip(op.operands, wanted):
            self._want(operand, where, op if op.backward else self._cause(op, found is not None))

    def _cause(self, op: Op, tokenwise: bool) -> Op | str:
        """An op whose results are needed in full passes on why. If it mixes tokens, its own backward is no reason."""
        first, *others = (self.causes.get(result) for result in op.results)
        return first or next((x for x in others if x and (tokenwise or isinstance(x, str) or not x.backward)), op)

    def _needed(self, value: Value) -> list[Where]:
        """The elements that are needed and may not be zero."""
        support, own = self.zeros[value], self.tokens.tokens(value)
        if own and (live := self.tokens.live(own)) == support:
            return [live]
        return [w if own and w == live else self.patterns.both([w, support]) for w in self._wanted[value]]

    def _is_partly_needed(self, value: Value) -> bool:
        own = self.tokens.tokens(value)
        return own is None or all(is_selective(where, own) for where in self._needed(value))

    def _pack(self, op: Op, packed: Packed) -> None:
        self.packed[op] = packed
        for value in (*op.results, *(op.operands[position] for position in packed.summed)):
            if own := self.tokens.tokens(value):
                for where in self._needed(value) if value in op.results else [self.zeros[value]]:
                    self.zeros.need(where, own)
        for operand in op.operands:
            own = self.tokens.tokens(operand)
            self._want(operand, self.tokens.live(own) if own else True, op)
        if attention := packed.attention:
            queries = self.tokens.live(attention.queries).node
            self.zeros.need(keys_seen(self.tokens, attention, queries, op.arguments["key"]), attention.keys)

    def _holds_own_samples(self, op: Op, position: int, own: Tokens) -> bool:
        """Whether a rank runs the op on the samples of one micro-batch, and no others."""
        choices = [column[op.index] for column in self.context.state.choices]
        placements = [(choices[axis].needs + choices[axis].gives)[position] for axis in self.batch_axes]
        return op not in self.context.state.late and all(each == own.sample for each in placements if self.tokens.batch)

    def _tokenwise(self, op: Op) -> Packed | None:
        tokens, values, count = self.tokens, (*op.operands, *op.results), len(op.operands)
        at = next((at for at in reversed(range(len(values))) if tokens.tokens(values[at])), None)
        if at is None or op in self._dense or op.target is checked or op.results[0] in self.context.weights:
            return None
        own: Any = tokens.tokens(values[at])
        ties = [self._tie(op, at, index) for index in own.axes if index is not None]
        if None in ties or not self._holds_own_samples(op, at, own):
            return None
        summed = []
        for position, value in enumerate(values):
            placements = [(tie.needs + tie.gives)[position] for tie in ties]  # type: ignore[union-attr]
            tied, other = {index for index in placements if index >= 0}, tokens.tokens(value)
            if tied != {*tokens.samples(value), *tokens.positions(value)}:
                return None
            if len(tied) == len(ties):
                if other is None or other.sequence != own.sequence:
                    return None
            elif position >= count:
                if set(placements) != {PARTIAL}:
                    return None
                summed.append(position - count)
            elif tied and not self._broadcasts(op, own):
                return None
        return self._summing(op, values[at], summed) if summed else Packed(values[at])

    def _tie(self, op: Op, position: int, index: int) -> Choice | None:
        link: Link = self.tokens.links(op)[position][index]
        return self.tokens.ties(op)[link.number] if isinstance(link.number, int) else None

    def _broadcasts(self, op: Op, own: Tokens) -> bool:
        """Whether an operand that is by position alone, or by sample alone, may be given for each token instead."""
        result = op.results[0]
        alone = {self.tokens.alone(result, dim) for dim in range(result.ndim)}
        elementwise = op.target in (torch.ops.aten.expand.default, *DRAWS) or rule_function(op) is pointwise
        return elementwise and alone >= {*own.axes} - {None}

    def _summing(self, op: Op, like: Value, summed: list[int]) -> Packed | None:
        """A mean would count the tokens that it is given."""

        def is_sparse(value: Value) -> bool:
            return (own := self.tokens.tokens(value)) is not None and is_selective(self.zeros[value], own)

        sets = [] if name_of(op) == "mean" else [self.tokens.vanishing(op)[number] for number in summed]
        common = [each for each in next(iter(sets), ()) if all(each in others for others in sets)]
        suited = [each for each in common if all(is_sparse(op.operands[position]) for position in each)]
        # A gradient's support is live already, where that of another operand could be wider.
        suited.sort(key=lambda each: not all(self.is_gradient(op.operands[position]) for position in each))
        return Packed(like, suited[0]) if suited else None

    def is_gradient(self, value: Value) -> bool:
        return value in self.zeros.gradients and self.zeros[value] is not True

    def _attending(self, op: Op, attention: Attention) -> Packed | None:
        arguments, backward = op.arguments, op.target in ATTENTION_BACKWARD
        query = arguments["query"]
        at, first = op.operands.index(query), self.tokens.tokens(op.operands[0])
        in_full = all(need != attention.queries.position for need in self.context.needs(op)[at])
        if (
            not (attention.masked and in_full and self._holds_own_samples(op, at, attention.queries))
            or op in self._dense
        ):
            return None
        sides = [[x for name, x in arguments.items() if name in names] for names in (OF_QUERIES, OF_KEYS)]
        sides[0] += op.results[: 1 if backward else 2]
        sides[1] += op.results[1:] * backward
        if any(len({self.tokens.tokens(x).sequence for x in side}) > 1 for side in sides):  # type: ignore[union-attr]
            return None
        if backward and not (first and is_selective(self.zeros[op.operands[0]], first)):
            return None
        return Packed(query, (0,) * backward, attention)

    def _of_attention(self, op: Op, attention: Attention) -> list[Where]:
        tokens, arguments, wanted = self.tokens, op.arguments, list[Where]()
        if op.target in ATTENTION_BACKWARD:
            deciding = [(op.operands[0], self.zeros[op.operands[0]])]
            # The kernel makes the weights again from the log-sum-exp, which must be that of the same dead tokens.
            self._dense.update(x.producer for x in [arguments.get("logsumexp")] if x and x.producer)
        else:
            deciding = [(result, where) for result in op.results for where in self._wanted[result]]
        by_token = [dict(zip(tokens.tokens(x).axes, attention.queries.axes)) for x, _ in deciding]  # type: ignore[union-attr]
        rows = self.patterns.either(
            self.patterns.renamed(where, names) for (_, where), names in zip(deciding, by_token)
        )
        queries = rows if isinstance(rows, bool) else tokens.by_token(rows, attention.queries)
        for name, x in arguments.items():
            if name in OF_KEYS:
                wanted.append(keys_seen(tokens, attention, queries, x))
            elif name in OF_QUERIES:
                wanted.append(self.patterns.renamed(rows, dict(zip(attention.queries.axes, tokens.tokens(x).axes))))  # type: ignore[union-attr]
        return wanted

    def _may_be_zeros(self, index: Value) -> bool:
        """Whether an index is 0 where it is not needed. A dense op could make one from zeros that is out of range."""
        return index.producer is not None and self._tokenwise(index.producer) is not None

    def _of_dense(self, op: Op) -> list[Where]:
        """What it needs of each operand."""
        tokens, zeros, patterns, name, count = self.tokens, self.zeros, self.patterns, name_of(op), len(op.operands)
        if (
            self.context.rules[op.index] is None
            or op.target in ATTENTION
            or not any(map(tokens.positions, (*op.operands, *op.results)))
        ):
            return [True] * count
        needed = [patterns.either(self._wanted[result]) for result in op.results]
        if windows := zeros.moves.windows(op):
            found: dict[int, list[Where]] = defaultdict(list)
            for window in windows:
                target, source = sorted(window[:2])
                found[target].append(zeros.moves.through(op, window, source, needed[source - count]))
            return [patterns.either(found[position]) for position in range(count)]
        if name in (*SOFTMAXES, "_softmax_backward_data") and (axis := zeros.softmax_axis(op)) is not None:
            rows = zeros.in_row(needed[0], axis)
            if name in SOFTMAXES:
                return [patterns.both([rows, zeros[op.results[0]]])]
            gradient, weights = (zeros[operand] for operand in op.operands)
            return [patterns.both([rows, weights]), patterns.both([rows, zeros.in_row(gradient, axis)])]
        anywhere = patterns.either(tokens.into(op, count + number, where) for number, where in enumerate(needed))
        sets, choice, wanted = tokens.vanishing(op), branches(op), list[Where]()
        for position in range(count):
            parts = [anywhere, zeros.outside_zeros(op, tuple(x for x in sets[0] if position not in x))]
            if name == "scatter_add" and position == 1 and self._may_be_zeros(op.operands[1]):
                parts = [zeros.of_operand(op, 2)]  # A zero may be added anywhere.
            elif len(set(sets)) > 1 or not (name in _FINITE or any(position in each for each in sets[0])):
                parts = []
            elif choice:
                parts[1:] = [
                    zeros.condition(op, choice[0], on)
                    for on, (at, _) in zip((True, False), choice[1])
                    if at == position
                ]
            elif position == 0 and name in ("index", "gather", "index_select"):
                parts.append(zeros.moves.picked(op))
            wanted.append(tokens.out_of(op, position, patterns.both(parts)))
        return wanted
