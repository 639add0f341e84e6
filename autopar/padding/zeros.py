"""Where each value may differ from zero: its *support*. It is followed forward, through the whole joint graph.

    where(counted, loss, 0)         has the support of `counted`
    mm(gradient, weight)            has the rows of `gradient`, since the op is linear in that
    softmax(scores + mask)          is zero where the mask hides a score, unless it hides all of a row

Zero times anything counts as zero, so a NaN that eager mode gets from a dead token is not reproduced.
"""

import math
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Op, Source, Value, made_by, name_of
from autopar.padding.attention import attention_of, keys_seen
from autopar.padding.known import Known
from autopar.padding.moves import Moves, by_factor
from autopar.padding.patterns import Evaluation, Node, Pattern, Unfit, Where
from autopar.padding.tokens import ATTENTION, TokenMap, Tokens, is_selective
from autopar.rewrites.attention_masks import HIDING
from autopar.rules.zeros import ATTENTION_BACKWARD, Sets

SOFTMAXES = ("_softmax", "_safe_softmax")
_COPIES = ("reshape", "permute", "expand", "clone", "_to_copy")
_MODERATE = 1e15  # A score below this size does not undo a mask, or act as one.


def branches(op: Op) -> tuple[int, list[tuple[int | None, Any]]] | None:
    """Of `where` and `masked_fill`: the condition's position; and each branch's, with its argument, true first."""
    order = {"where": (0, 1, 2), "masked_fill": (1, 2, 0)}.get(name_of(op))
    if order is None or len(op.args) != 3:
        return None
    tensors = [index for index, argument in enumerate(op.args) if isinstance(argument, Value)]
    return order[0], [(tensors.index(index) if index in tensors else None, op.args[index]) for index in order[1:]]


class Zeros:
    """A gradient's support is taken to be the live tokens, and `needed` gets what must then be among those."""

    def __init__(self, tokens: TokenMap, known: Known, needed: dict[tuple[int, Node], None]) -> None:
        self.tokens, self.known, self.patterns, self.needed = tokens, known, tokens.patterns, needed
        self.moves, self.context = Moves(tokens, known), tokens.context
        self.masking: set[Op] = set()  # The ops that hide a softmax's scores. They must do so on dead tokens too.
        self.gradients = set(tokens.graph.sources[Source.COTANGENT].values())  # and all that is made from them
        self._support: dict[Value, Where] = {}
        self._hidden: dict[tuple[Value, float], Where | None] = {}
        for value in tokens.graph.values:
            if value in known and self._is_mask(value) and not made_by(value, torch.ops.aten.full.default):
                self._support[value] = self._tested(value, _nonzero)
        for op in tokens.graph.ops:
            self.gradients.update(() if self.gradients.isdisjoint(op.operands) else op.results)
            for result, where in zip(op.results, self._of_op(op) if op.results[0] not in self._support else ()):
                if where is not True:
                    self._support[result] = self._simplified(op, result, where)

    def __getitem__(self, value: Value) -> Where:
        return self._support.get(value, True)

    def of_operand(self, op: Op, position: int) -> Where:
        return self.tokens.into(op, position, self[op.operands[position]])

    def need(self, where: Where, tokens: Tokens) -> None:
        if where is True or (where and not self.patterns.is_within(where, self.tokens.live(tokens))):
            self.needed[tokens.sequence, self.tokens.by_token(where, tokens)] = None

    def _simplified(self, op: Op, result: Value, where: Where) -> Where:
        """All layers then have the same formulas."""
        if isinstance(where, bool) or result not in self.gradients or result in self.context.input_only:
            return where
        if (own := self.tokens.tokens(result)) is None:
            # Scores that are zero only where a mask hides them would make every query live.
            return where if where.node in self.patterns.open or len(self.tokens.positions(result)) < 2 else True
        if not is_selective(where, own):
            return where
        self.need(where, own)
        return self.tokens.live(own)

    def _is_mask(self, value: Value) -> bool:
        """Whether it has one number for each token, or for each pair of them."""
        samples, positions = self.tokens.samples(value), self.tokens.positions(value)
        alone = len(samples) + len(positions) == len(self.tokens.factoring.factors(value))
        return alone and bool(positions) and len(samples) == bool(self.tokens.batch)

    def _tested(self, value: Value, test: Any, *args: Any) -> Pattern:
        factors = tuple(factor for _, factor in self.tokens.factoring.factors(value))
        return self.patterns.make(test, value, factors, *args, axes=range(len(factors)))

    def condition(self, op: Op, position: int, wanted: bool) -> Where:
        """Where one of the op's operands may have that truth value."""
        value = op.operands[position]
        if value not in self.known or not self.tokens.positions(value) or len(self.tokens.samples(value)) > 1:
            return self.of_operand(op, position) if wanted else True
        true = self.tokens.into(op, position, self._tested(value, _nonzero))
        return true if wanted else self.patterns.negated(true)

    def _of_op(self, op: Op) -> list[Where]:
        tokens, patterns, name, first = self.tokens, self.patterns, name_of(op), len(op.operands)
        if name == "full":
            return [bool(op.operands) or bool(op.args[1] != 0)]
        if self.context.rules[op.index] is None:
            return []
        if op.target in ATTENTION:
            return self._of_attention(op) if op.target in ATTENTION_BACKWARD else []
        if windows := self.moves.windows(op):
            found: dict[int, list[Where]] = {}
            for window in windows:
                source, target = sorted(window[:2])
                found.setdefault(target, []).append(self.moves.through(op, window, source, self[op.operands[source]]))
            return list(map(patterns.either, found.values()))
        if name in SOFTMAXES:
            return [self._of_softmax(op)]
        if name == "_softmax_backward_data" and (axis := self.softmax_axis(op)) is not None:
            gradient, weights = (self[operand] for operand in op.operands)
            return [patterns.both([weights, self.in_row(gradient, axis)])]
        if choice := branches(op):
            parts = [
                patterns.both(
                    [self.condition(op, choice[0], wanted), bool(x != 0) if at is None else self.of_operand(op, at)]
                )
                for wanted, (at, x) in zip((True, False), choice[1])
            ]
            return [tokens.out_of(op, first, patterns.either(parts))]
        if self._support.keys().isdisjoint(op.operands):
            return []
        if name in ("index_put", "scatter_add", "index_add") and (picked := self.moves.picked(op)) is not True:
            # The sequence is not tied from the operand to the result, so its own elements count only as all or none.
            same = self.context.dims(op.operands[0]) == self.context.dims(op.results[0])
            return [tokens.out_of(op, 0, picked) if same and self[op.operands[0]] is False else True]
        return [
            tokens.out_of(op, first + number, self.outside_zeros(op, sets))
            for number, sets in enumerate(tokens.vanishing(op))
        ]

    def outside_zeros(self, op: Op, sets: Sets) -> Where:
        """Where none of these sets of operands is all zero."""
        return self.patterns.both(self.patterns.either(self.of_operand(op, at) for at in each) for each in sets)

    def _of_attention(self, op: Op) -> list[Where]:
        if (attention := attention_of(self.tokens, self.known, op)) is None:
            return []
        gradient, (of_query, *of_keys) = self[op.operands[0]], op.results
        own, like = self.tokens.tokens(op.operands[0]), self.tokens.tokens(of_query)
        assert own is not None and like is not None
        queries = gradient if isinstance(gradient, bool) else self.tokens.by_token(gradient, own)
        rows = self.patterns.renamed(gradient, dict(zip(own.axes, like.axes)))
        return [rows, *(keys_seen(self.tokens, attention, queries, key) for key in of_keys)]

    def softmax_axis(self, op: Op) -> int | None:
        """The factor that a softmax or its backward runs along, if that is a sequence, and alike in all its tensors."""
        x, dims = op.operands[0], {self.context.dims(value) for value in (*op.operands, *op.results)}
        axis = self.tokens.alone(x, op.arguments["dim"] % x.ndim) if x.ndim and len(dims) == 1 else None
        return axis if any(axis in self.tokens.positions(value) for value in (x, *op.results)) else None

    def in_row(self, where: Where, axis: int) -> Where:
        """The rows along `axis` that have an element in the set."""
        names = {} if isinstance(where, bool) else {each: each for each in where.axes if each != axis}
        return self.patterns.renamed(where, names)

    def _of_softmax(self, op: Op) -> Where:
        patterns, axis = self.patterns, self.softmax_axis(op)
        hidden = None if axis is None else self.hidden(op.operands[0], HIDING)
        if axis is None or not isinstance(hidden, Pattern):
            return True
        # A row that is all hidden spreads its weight over all of it, but `_safe_softmax` gives none to -inf.
        blind = patterns.negated(self.in_row(patterns.negated(hidden), axis))
        never = name_of(op) == "_safe_softmax" and self.hidden(op.operands[0], -math.inf)
        if never == hidden:
            return patterns.negated(hidden)
        return patterns.both([patterns.either([patterns.negated(hidden), blind]), patterns.negated(never or False)])

    def hidden(self, value: Any, limit: float) -> Where | None:
        """Just the elements that a mask has brought down to `limit`, if all others are moderate. Or else None."""
        if not isinstance(value, Value):
            number = value if isinstance(value, int | float) else 0
            return number <= limit if number <= HIDING or abs(number) < _MODERATE else None
        if (value, limit) not in self._hidden:
            found = self._hidden[value, limit] = self._find_hidden(value, limit)
            if isinstance(found, Pattern) and value.producer:
                self.masking.add(value.producer)
        return self._hidden[value, limit]

    def _find_hidden(self, value: Value, limit: float) -> Where | None:
        op, patterns = value.producer, self.patterns
        name, rule = (name_of(op), self.context.rules[op.index]) if op else ("", None)
        if value.source is Source.PARAMETER or not value.dtype.is_floating_point:
            return False
        if op and name == "full":
            return None if op.operands else self.hidden(op.args[1], limit)
        choice = branches(op) if op and rule else None
        if value in self.known and not (op and choice and op.operands[choice[0]].dtype is torch.bool):
            return self._tested(value, _below, limit) if len(self.tokens.samples(value)) < 2 else None
        if op is None or rule is None:
            return None

        def of(position: int | None, argument: Any) -> Where | None:
            found = self.hidden(argument, limit)
            return found if found is None or position is None else self.tokens.into(op, position, found)

        arguments = [*enumerate(op.operands), *((None, x) for x in op.args if isinstance(x, int | float))]
        parts: list[Any]
        if choice:
            parts = [of(*branch) for branch in choice[1]]
            if None in parts or parts == [False, False]:
                return None if None in parts else False
            condition = op.operands[choice[0]]
            if condition not in self.known or len(self.tokens.samples(condition)) > 1:
                return None
            true = self.tokens.into(op, choice[0], self._tested(condition, _nonzero))
            parts = [patterns.both(pair) for pair in zip((true, patterns.negated(true)), parts)]
        elif name in _COPIES or (name == "add" and not op.kwargs and len(op.args) == 2):
            parts = [of(*pair) for pair in (arguments if name == "add" else arguments[:1])]
        else:
            return False if self._is_moderate(op, rule, arguments) else None
        if None in parts:
            return None
        where, names = patterns.either(parts), {link: i for i, link in enumerate(self.tokens.links(op)[-1])}
        return patterns.renamed(where, names) if isinstance(where, bool) or names.keys() >= set(where.axes) else None

    def _is_moderate(self, op: Op, rule: Any, arguments: list[tuple[int | None, Any]]) -> bool:
        """Whether the op makes scores, as those of a model that has not diverged, and not what could be a mask."""
        name = name_of(op)
        slopes = name in ("pow", "reciprocal") and not self.tokens.positions(op.results[0])  # as of ALiBi
        if rule.contraction or slopes or name in ("tanh", "embedding"):
            arguments = [pair for pair in arguments if pair[0] in rule.addends]
        elif name in ("mul", "div"):
            # A tensor of one number scales scores, but may turn what follows from the inputs into a mask.
            scores = op.operands[0] not in self.context.input_only
            arguments = [(at, x) for at, x in arguments if at != 1 or x.ndim or not scores]
            if name == "div" and any(at == 1 for at, _ in arguments):
                return False
        elif name not in ("neg", "sub", "abs", "slice", "select", "gather", "index", "cat", "constant_pad_nd"):
            return False
        return all(self.hidden(argument, HIDING) is False for _, argument in arguments)


def _nonzero(call: Evaluation, value: Value, factors: tuple[Any, ...]) -> Tensor:
    return by_factor(call, value, factors).bool()


def _below(call: Evaluation, value: Value, factors: tuple[Any, ...], limit: float) -> Tensor:
    x = by_factor(call, value, factors)
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # float16 cannot hold the limit
    if not x.amax() < _MODERATE:
        raise Unfit
    return x <= limit
