"""Makes a second completed graph, in which the packed ops run on shorter rows. Its plan is that of the first.

    h = norm(embedding(w, ids))                 h = norm(embedding(w, pack(ids)))
    y = convolution(h * mask)           ->      y = convolution(unpack(h * pack(mask)))

A packed tensor has the factors of the dense one, but a symbol for its sequence's length. So each op keeps its rule, its
layouts and its stage, and the passes treat the new graph as they do any other.

A filler is either a copy of a live token or *cleared*, which is zero. A sum over the tokens needs an operand cleared.
An op that is linear in cleared operands gives cleared results, so a gradient is cleared once, where it begins.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch

from autopar.capture.builder import linked
from autopar.ir.context import FLOATING, DistributedContext, Reason
from autopar.ir.factoring import Choice
from autopar.ir.geometry import Grid
from autopar.ir.graph import Op, Source, Value, substitute
from autopar.ir.layout import REPLICATED, Dims, Factor, Layout, shape_of
from autopar.ir.program import Query
from autopar.ir.sizes import plain
from autopar.ops import token_attention as kernels
from autopar.ops.tokens import clear_fillers, dealt, pack, token_slots, unpack
from autopar.padding.attention import OF_KEYS, OF_QUERIES, Attention
from autopar.padding.liveness import DRAWS, Liveness, Packed
from autopar.padding.tokens import Tokens
from autopar.rules.rule import Rule, unshardable
from autopar.rules.zeros import ATTENTION_BACKWARD

ORDER = ".order"  # The names of the new inputs begin with a dot, as no argument's can.
_SAMPLES = -1  # the family of the new inputs' samples


def length_symbol(sequence: int) -> sympy.Symbol:
    return sympy.Symbol(f"packed{sequence}", integer=True, positive=True)


def slots_name(sequence: int) -> str:
    return f".slots{sequence}"


class MaskKey(NamedTuple):
    """What the layers with one mask share: three inputs, and a symbol for its `Form`."""

    sight: Any
    queries: int
    keys: int

    @classmethod
    def of(cls, attention: Attention) -> "MaskKey":
        return cls(attention.sight, attention.queries.sequence, attention.keys.sequence)

    @property
    def names(self) -> list[str]:
        return [f".{part}{'_'.join(map(str, self))}" for part in ("start", "stop", "shown")]

    @property
    def form(self) -> sympy.Symbol:
        return sympy.Symbol(f"form{'_'.join(map(str, self))}", integer=True, positive=True)


class _Tensor(NamedTuple):
    dims: Dims
    families: tuple[int, ...]
    layout: Layout

    def in_full(self, own: Tokens) -> "_Tensor":
        """With its positions replicated: a token may move to any slot of its rank's samples."""
        return self._replace(layout=tuple(REPLICATED if each == own.position else each for each in self.layout))


class _Move(NamedTuple):
    """A call of one of the kernels of `autopar.ops.tokens`."""

    kernel: Callable[..., Any]
    tokens: Tokens
    given: _Tensor  # as the kernel sees its operand
    made: _Tensor
    options: tuple[Any, ...] = ()
    need: Layout | None = None  # of the operand, if that lacks one of the factors of `given`


class _Step(NamedTuple):
    rule: Rule | None
    choices: Sequence[Choice]  # by axis
    options: tuple[Choice, ...]
    stage: int


class Packer:
    """`reordered` are the values in which the samples are put in the order of dealing; see `sample_sources`."""

    def __init__(self, liveness: Liveness, reordered: set[Value]) -> None:
        self.liveness, self.tokens, self.old, self.reordered = liveness, liveness.tokens, liveness.context, reordered
        self.replicated = (REPLICATED,) * len(self.old.axes)
        self.tensors: dict[Value, _Tensor] = {}
        self.steps: dict[Op, _Step] = {}
        self.sources = {source: dict[str, Value]() for source in self.old.graph.sources}
        self.symbols: dict[Any, int] = {}
        self.copies: dict[Op, Op] = {}  # of the dense ops
        # By the old values:
        self.dense: dict[Value, Value] = {}
        self.packed: dict[Value, Value] = {}
        self.cleared: set[Value] = set()  # of the new ones
        self._made: dict[Any, Value] = {}

    def run(self) -> DistributedContext:
        graph = self.old.graph
        for source, values in graph.sources.items():
            for name, value in values.items():
                self.sources[source][name] = self.dense[value] = self._like(value)
        for value in list(self.dense):
            self._reorder(value)
        for op in graph.ops:
            packed = self.liveness.packed.get(op)
            if packed is None or op.results[0] in self.old.input_only:
                self._copy(op)
            if packed:
                (self._attend if packed.attention else self._pack)(op, packed)
        outputs = {key: self._dense(value, None) for key, value in graph.outputs.items()}
        gradients = {name: [self._dense(term, None) for term in terms] for name, terms in graph.gradients.items()}
        return self._context(outputs, gradients)

    def _context(self, outputs: dict[Any, Value], gradients: dict[str, list[Value]]) -> DistributedContext:
        old, ops, steps = self.old, list(self.steps), self.steps.values()
        values = linked([value for each in self.sources.values() for value in each.values()], ops)
        parts = {"sources": self.sources, "outputs": outputs, "gradients": gradients, "gradient_of": {}}
        graph = replace(old.graph, ops=ops, values=values, hints=old.graph.hints | self.symbols, **parts)  # type: ignore[arg-type]
        dims, families, layouts = map(list, zip(*(self.tensors[value] for value in values)))
        factoring = replace(old.factoring, dims=dims, families=families, choices=[step.options for step in steps])
        context = DistributedContext(graph, old.mesh, [step.rule for step in steps], factoring, old.local_inputs)
        early, late = (
            frozenset(self.copies[op] for op in each if op in self.copies) for each in (old.state.early, old.state.late)
        )
        context.per_rank = old.per_rank
        context.state = replace(
            old.state,
            choices=list(map(list, zip(*(step.choices for step in steps)))),
            placements=list(map(list, zip(*layouts))),
            reasons=[[Reason("default")] * len(values) for _ in old.axes],
            early=early,
            late=late,
            stages=[step.stage for step in steps],
        )
        return context

    # New values and ops.

    def _value(self, name: str, dtype: Any, tensor: _Tensor) -> Value:
        self.tensors[value := Value(name, tuple(map(plain, shape_of(tensor.dims))), dtype)] = tensor
        return value

    def _tensor(self, value: Value) -> _Tensor:
        return _Tensor(self.old.dims(value), self.old.factoring.families[value.index], self.old.layout(value))

    def _like(self, value: Value) -> Value:
        self.tensors[new := copy(value)] = self._tensor(value)
        return new

    def _shortened(self, tensor: _Tensor, own: Tokens) -> _Tensor:
        """With the packed length in place of the sequence's."""
        symbol, index = length_symbol(own.sequence), iter(range(len(tensor.families)))
        self.symbols[symbol] = self.old.graph.hint(self.tokens.sequences[own.sequence])
        dims = tuple(tuple(Factor(symbol) if next(index) == own.position else f for f in each) for each in tensor.dims)
        return tensor._replace(dims=dims)

    def _results(self, op: Op) -> list[Value]:
        """Those of a packed op. One that has no tokens is a sum over them, and stands for the old one."""
        results = []
        for result in op.results:
            if own := self.tokens.tokens(result):
                new = self.packed[result] = self._value(
                    result.name, result.dtype, self._shortened(self._tensor(result), own)
                )
                new.contiguous = result.contiguous
            else:
                new = self.dense[result] = self._like(result)
            results.append(new)
        return results

    def _add(self, like: Op, operands: list[Value], results: list[Value]) -> Op:
        """An old op on new values."""
        op, given, old = copy(like), iter(operands), self.old
        op.args, op.kwargs = substitute((like.args, like.kwargs), Value, lambda _: next(given))
        op.operands, op.results, op.origins = operands, results, ()
        choices = [column[like.index] for column in old.state.choices]
        self.steps[op] = _Step(
            old.rules[like.index], choices, old.factoring.choices[like.index], old.state.stages[like.index]
        )
        for result in results:
            result.producer = op
        return op

    def _call(
        self,
        function: Callable[..., Any],
        args: Any,
        needs: dict[int, Layout],
        results: list[Value],
        like: Op | None,
        stage: int,
    ) -> Value:
        """A new op, in the module and the pass of `like`. It takes its operands as they lie, but for `needs`."""
        operands: list[Value] = []
        substitute(args, Value, operands.append)
        op = Op(
            function, args, {}, operands, results, tuple(range(len(results))) if len(results) > 1 else None, function
        )
        if like:
            op.module, op.line, op.backward, op.checkpoint = like.module, like.line, like.backward, like.checkpoint
        layouts = [needs.get(position, self.tensors[x].layout) for position, x in enumerate(operands)]
        columns = zip(zip(*layouts), zip(*(self.tensors[x].layout for x in results)))
        choices = [Choice(*pair, batch=axis in self.liveness.batch_axes) for axis, pair in enumerate(columns)]
        self.steps[op] = _Step(unshardable(op), choices, tuple(choices), stage)
        for result in results:
            result.producer = op
        return results[0]

    def _copy(self, op: Op) -> None:
        operands, results = [self._dense(value, op) for value in op.operands], list(map(self._like, op.results))
        self.copies[op] = self._add(op, operands, results)
        self.dense.update(zip(op.results, results))
        for result in op.results:
            self._reorder(result)

    def _reorder(self, value: Value) -> None:
        if value in self.reordered:
            tensor, count = self._tensor(value)._replace(layout=self.replicated), Factor(self.tokens.batch.units)  # type: ignore[union-attr]
            order = self._input(ORDER, torch.int64, _Tensor(((count,),), (_SAMPLES,), self.replicated))
            args = self.dense[value], order, _extents(tensor), self.tokens.samples(value)[0]
            result = self._value(value.name, value.dtype, tensor)
            self.dense[value] = self._call(dealt, args, {0: self.replicated}, [result], value.producer, FLOATING)

    # The tables that the host makes for each call.

    def _input(self, name: str, dtype: torch.dtype, tensor: _Tensor) -> Value:
        if name not in (inputs := self.sources[Source.INPUT]):
            inputs[name] = self._value(name, dtype, tensor)
            inputs[name].source = Source.INPUT
        return inputs[name]

    def _table(self, name: str, dtype: torch.dtype, sequence: int) -> Value:
        """An input with an entry for each token. Its ops take the samples of their micro-batch."""
        batch = (self.tokens.batch,) if self.tokens.batch else ()
        layout = tuple(
            0 if batch and axis in self.liveness.batch_axes else REPLICATED for axis in range(len(self.replicated))
        )
        dims = batch, (Factor(self.tokens.sequences[sequence]),)
        return self._input(name, dtype, _Tensor(dims, (_SAMPLES,) * len(batch) + (sequence,), layout))

    def _slots(self, sequence: int) -> Value:
        if (name := slots_name(sequence)) not in self._made:
            table = self._table(name, torch.int64, sequence)
            result = self._value("slots", torch.int64, self.tensors[table])
            self._made[name] = self._call(token_slots, (table, length_symbol(sequence)), {}, [result], None, FLOATING)
        return self._made[name]

    # From one form of a value to another.

    def _moved(self, value: Value, x: Value, user: Op | None, move: _Move) -> Value:
        """`x` is a form of `value`. Each move is made once a stage, and the forward pass's serves the backward too."""
        stage = self.old.state.stages[user.index] if user and user not in self.old.state.late else FLOATING
        if value in self.old.input_only:
            stage = FLOATING
        elif stage == FLOATING and value.producer:
            user, stage = value.producer, self.old.state.stages[value.producer.index]
        assert user is not None
        forward, own = ((value, move, stage, backward) for backward in (False, user.backward))
        if forward not in self._made and own not in self._made:
            shape = Query(Grid.local_shape, (move.made.dims, move.made.layout))
            args = x, self._slots(move.tokens.sequence), _extents(move.given), move.tokens.axes, shape, *move.options
            result = self._value(x.name, x.dtype, move.made)
            self._made[own] = self._call(move.kernel, args, {0: move.need or move.given.layout}, [result], user, stage)
        return self._made.get(forward) or self._made[own]

    def _dense(self, value: Value, user: Op | None) -> Value:
        if value in self.dense:
            return self.dense[value]
        x, own = self.packed[value], self._own(value)
        given = self.tensors[x].in_full(own)
        return self._moved(value, x, user, _Move(unpack, own, given, self._tensor(value).in_full(own)))

    def _own(self, value: Value) -> Tokens:
        own = self.tokens.tokens(value)
        assert own is not None
        return own

    def _packed(self, value: Value, user: Op, position: int, cleared: bool | None) -> Value:
        """With its fillers cleared, or copies; or with None, as they are."""
        own, x = self._own(value), self.packed.get(value)
        if x is not None and cleared in (None, x in self.cleared):
            return x
        if x is not None and cleared:
            given = self.tensors[x].in_full(own)
            found = self._moved(value, x, user, _Move(clear_fillers, own, given, given))
        else:
            given = self._tensor(value)._replace(layout=self.old.needs(user)[position]).in_full(own)
            move = _Move(pack, own, given, self._shortened(given, own), (bool(cleared),))
            found = self._moved(value, self._dense(value, user), user, move)
        if cleared:
            self.cleared.add(found)
        return found

    def _broadcast(self, op: Op, position: int) -> tuple[Value, Layout]:
        """An operand that is by position or by sample alone, for each token; and how the op needs that."""
        value, result, old = op.operands[position], op.results[0], self.old
        own, factors = self._own(result), old.factoring.factors(result)
        before = position - 1 if op.target in DRAWS else result.ndim - value.ndim
        dims = [*[()] * before, *old.dims(value), *[()] * (result.ndim - value.ndim - before)]
        # It lacks one of the two factors, which is alone in its dimension. The kernel sees an extent of 1 there.
        lacking = own.position if self.tokens.samples(value) else own.sample or 0
        dim, factor = factors[lacking]
        place = sum(map(len, dims[:dim]))
        seen, full = ((*dims[:dim], (each,), *dims[dim + 1 :]) for each in (Factor(1), factor))
        (other,) = (i + (i >= place) for i in (*self.tokens.samples(value), *self.tokens.positions(value)))
        inner = Tokens(own.sequence, *((other, place) if lacking == own.position else (place, other)))
        shifted = tuple(p + (p >= place) for p in old.needs(op)[position])
        need = tuple(place if gives == lacking else p for gives, p in zip(old.layout(result), shifted))
        families = list(old.factoring.families[value.index])
        families.insert(place, old.factoring.families[result.index][lacking])
        made = self._shortened(_Tensor(full, tuple(families), need).in_full(inner), inner)
        given = _Tensor(seen, made.families, shifted).in_full(inner)
        move = _Move(pack, inner, given, made, (False,), tuple(p - (p > place) for p in given.layout))
        return self._moved(value, self._dense(value, op), op, move), need

    # The packed ops.

    def _linear_in(self, op: Op, packed: Packed) -> tuple[int, ...]:
        """The operands to take cleared: those that must be, that are already, or that are gradients."""
        if packed.summed:
            return packed.summed
        zeros, best = self.liveness.zeros, ((), 0)
        for positions in self.tokens.vanishing(op)[-1]:
            members = [x for x in map(op.operands.__getitem__, positions) if zeros[x] is not False]
            if members and all(map(self.tokens.tokens, members)):
                score = 2 * any(self.packed.get(x) in self.cleared for x in members)
                score += all(map(self.liveness.is_gradient, members))
                best = (positions, score) if score > best[1] else best  # type: ignore[assignment]
        return best[0]

    def _pack(self, op: Op, packed: Packed) -> None:
        linear, sets = self._linear_in(op, packed), self.tokens.vanishing(op)
        operands, needs = [], dict[int, Layout]()
        for position, value in enumerate(op.operands):
            if self.tokens.tokens(value):
                # Beside a cleared operand, another that the op is linear in may be either.
                either = linear and all(any(position in each for each in own) for own in sets)
                operands.append(self._packed(value, op, position, position in linear or (None if either else False)))
            elif self.tokens.samples(value) or self.tokens.positions(value):
                x, needs[position] = self._broadcast(op, position)
                operands.append(x)
            else:
                operands.append(self._dense(value, op))
        new = self._add(op, operands, self._results(op))
        step = self.steps[new]
        if needs:
            choices = [
                choice._replace(needs=tuple(needs[at][axis] if at in needs else p for at, p in enumerate(choice.needs)))
                for axis, choice in enumerate(step.choices)
            ]
            self.steps[new] = step._replace(choices=choices, options=tuple(choices))
        self.cleared.update(result for result, own in zip(new.results, sets) if linear in own)

    def _attend(self, op: Op, packed: Packed) -> None:
        assert packed.attention is not None
        arguments, backward, needs = op.arguments, op.target in ATTENTION_BACKWARD, self.old.needs(op)
        names = [name for name in arguments if name in (*OF_QUERIES, *OF_KEYS)]
        tensors = [self._packed(arguments[name], op, at, name == "gradient") for at, name in enumerate(names)]
        query, dropout = names.index("query"), "p" in arguments
        mask = self._mask(MaskKey.of(packed.attention), tensors[query], needs[query], dropout)
        if dropout:
            tensors.append(self._dense(arguments["columns"], op))
            kernel: Any = (
                kernels.attend_tokens_with_dropout_backward if backward else kernels.attend_tokens_with_dropout
            )
            options = [arguments["p"], arguments["scale"]]
        else:
            kernel = kernels.attend_tokens_backward if backward else kernels.attend_tokens
            options = [arguments["scale"], *[REPLICATED in needs[0][:-1]] * backward]
        results, stage = self._results(op), self.old.state.stages[op.index]
        self._call(kernel, (tensors, mask, *options), dict(enumerate(needs[: len(tensors)])), results, op, stage)
        self.cleared.update(results * backward)

    def _mask(self, key: MaskKey, query: Value, layout: Layout, dropout: bool) -> Value:
        options = key.form, query.dtype, Query(Grid.local_shape, (self.tensors[query].dims, layout)), dropout
        if (key, options) not in self._made:
            kinds = zip(key.names, (torch.int64, torch.int64, torch.bool), (key.queries, key.queries, key.keys))
            args = [self._table(*each) for each in kinds], self._slots(key.queries), self._slots(key.keys), *options
            result, self.symbols[key.form] = self._value("mask", torch.int64, self.tensors[args[1]]), 1
            self._made[key, options] = self._call(kernels.token_mask, args, {}, [result], None, FLOATING)
        return self._made[key, options]


def _extents(tensor: _Tensor) -> Query:
    """The shape that has a dimension for each factor."""
    return Query(Grid.local_shape, (tuple((factor,) for each in tensor.dims for factor in each), tensor.layout))
