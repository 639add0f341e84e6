"""A model that reads one token of its last layer, as a classifier does, need not compute the others there.

    mlp(h)[:, 0]        ->      mlp(h[:, :1])

The gradient of a slice is zero outside it. From there on, each backward op that keeps it zero runs on the window alone.
Then so does each op whose results are read only in the window. That ends where positions mix, at attention's keys.
"""

import heapq
from collections.abc import Callable, Iterable
from typing import Any

import torch

from autopar.ir.graph import Op, Source, Value, name_of, substitute
from autopar.ir.layout import PARTIAL
from autopar.ops.attention import attention, attention_backward
from autopar.rewrites.editor import Editor, plain
from autopar.rewrites.windows import Window, carried, window_of
from autopar.rules.random import random_bits
from autopar.rules.registry import rule_of
from autopar.rules.rule import Rule
from autopar.rules.zeros import vanishing

aten = torch.ops.aten
WINDOWS = (aten.select.int, aten.slice.Tensor)
_SPREADS = (aten.select_backward.default, aten.slice_backward.default)
# Where these ops are told their result's shape.
_SHAPE_AT = {aten.reshape.default: 1, aten.expand.default: 1, aten.full.default: 0}
# These rules have a form of their own for shards, though the op takes smaller tensors as it stands.
_ANY_SIZE = (aten.mean.dim, aten.native_layer_norm_backward.default, aten._fused_rms_norm_backward.default, random_bits)

Windows = list[Window | None]  # of an op's tensors, operands first


def unread_positions(editor: Editor, op: Op) -> None:
    graph = editor.graph
    if op.backward or not op.operands or graph.ops[op.index : op.index + 1] != [op] or not plain(op):
        return
    x = op.operands[0]
    alone = x.producer and all(user and (user is op or user.backward) for user in editor.users(x))
    if not (alone and (window := window_of(op)) and window.dim < x.ndim - 1):
        return
    region = _Region(editor, op, window)
    if any(region.rules[each].contraction for each in region.windows if not each.backward):
        region.narrow()
        editor.finish()  # since the next such region may overlap this one


class _Region:
    """The ops that can run on a window alone, given the op that reads it."""

    def __init__(self, editor: Editor, reader: Op, window: Window) -> None:
        self.editor, self.reader, self.window = editor, reader, window
        self.rules: dict[Op, Rule] = {}
        self.windows: dict[Op, Windows] = {}
        self.parts: dict[tuple[Any, Window], Value] = {}  # the new values, by the old ones
        self.spreads = [op for op in editor.graph.ops if op.target in _SPREADS and reader in op.origins]
        self.spreads = [op for op in self.spreads if op.operands and plain(op) and window_of(op) == window]
        self.zero_outside = {op.results[0]: window for op in self.spreads}
        _walk((user for value in self.zero_outside for user in value.users), self._keeps_zeros, 1)
        read = [reader.operands[0], *(x for op, each in self.windows.items() for x, w in zip(op.operands, each) if w)]
        _walk((value.producer for value in read), self._is_read_in_part, -1)

    def _rule(self, op: Op) -> Rule | None:
        """None unless the op can be given smaller tensors."""
        values, graph = (*op.operands, *op.results), self.editor.graph
        if op is self.reader or op in self.windows or not plain(op) or any(map(graph.data_sized, values)):
            return None
        # Under a mask, the search for dead tokens follows attention only if it has all its queries.
        attends = op.target in (attention, attention_backward) and op.arguments["mask"] is None
        known = attends or op.target in _SHAPE_AT or op.target in _ANY_SIZE
        rule = rule_of(op) if known or name_of(op) else None
        if rule is None or (not known and (rule.local or rule.algorithms or rule.sections)):
            return None
        self.rules[op] = rule
        return rule

    def _take(self, op: Op, windows: Windows) -> bool:
        """A window of a weight would be one of features, and would cost the weight its sharding."""
        if self.rules[op].contraction and any(w and _is_weight(x) for x, w in zip(op.operands, windows)):
            return False
        self.windows[op] = windows
        return True

    def _keeps_zeros(self, op: Op) -> list[Op]:
        """Takes an op whose results are zero outside a window, or sums over it. Returns the ops to try next."""
        if (rule := self._rule(op)) is None:
            return []
        count = len(op.operands)
        for positions in vanishing(op, rule)[0]:
            given = [self.zero_outside.get(op.operands[position]) for position in positions]
            windows = given[0] and carried(rule, positions[0], given[0])
            if not windows or None in given or given != [windows[position] for position in positions]:
                continue
            sums = rule.reduction == PARTIAL and name_of(op) != "mean"  # A mean would count what it is given.
            if (sums or all(windows[count:])) and self._take(op, windows):
                found = {value: window for value, window in zip(op.results, windows[count:]) if window}
                self.zero_outside |= found
                return [user for value in found for user in value.users]
        return []

    def _is_read_in_part(self, op: Op) -> list[Op | None]:
        """Takes an op whose results are read only in one window. Returns the ops to try next."""
        count = len(op.operands)
        wanted = [
            (position, window)
            for position, value in enumerate(op.results, count)
            for user in self.editor.users(value)
            for window in self._read_by(user, value)
        ]
        if not wanted or not wanted[0][1] or op in self.spreads or (rule := self._rule(op)) is None:
            return []
        windows = carried(rule, wanted[0][0], wanted[0][1])
        if windows and all(windows[count:]) and all(windows[at] == w for at, w in wanted) and self._take(op, windows):
            return [value.producer for value, window in zip(op.operands, windows) if window]
        return []

    def _read_by(self, user: Op | None, value: Value) -> Windows:
        """None stands for all of the value."""
        if user is None or user not in self.windows:
            return [self.window if user is self.reader else None]
        return [window for operand, window in zip(user.operands, self.windows[user]) if operand is value]

    def narrow(self) -> None:
        editor, parts, gradient_of = self.editor, self.parts, self.editor.graph.gradient_of
        for op in sorted([*self.windows, *self.spreads, self.reader], key=lambda op: op.index):
            if op is self.reader:
                x = self._part(op, op.operands[0], self.window)
                editor.replace(op, aten.reshape.default, (x, list(op.results[0].shape)), op.results)
            elif op in self.spreads:
                small = _small(op.results[0], self.window)
                editor.add(op, aten.reshape.default, (op.operands[0], list(small.shape)), [small])
                parts[op.results[0], self.window] = small
            else:
                self._narrow(op)
        for (gradient, window), small in parts.items():
            if (key := (gradient_of.get(gradient), window)) in parts:
                gradient_of[small] = parts[key]

    def _part(self, user: Op, value: Value, window: Window | None) -> Value:
        if window and (value, window) not in self.parts:
            self.parts[value, window] = window.take(self.editor, user, value, self.reader.line)
        return self.parts[value, window] if window else value

    def _narrow(self, op: Op) -> None:
        editor, windows, slots = self.editor, self.windows[op], op.slots
        made = list(zip(op.results, windows[len(op.operands) :]))
        operands = iter([self._part(op, value, window) for value, window in zip(op.operands, windows)])
        results = [_small(value, window) if window else value for value, window in made]
        args, kwargs = substitute((op.args, op.kwargs), Value, lambda _: next(operands))
        if (at := _SHAPE_AT.get(op.target)) is not None:
            args = (*args[:at], list(results[0].shape), *args[at + 1 :])
        self.parts.update({(value, window): small for (value, window), small in zip(made, results) if window})
        if self.zero_outside.keys().isdisjoint(op.results):
            editor.replace(op, op.target, args, results, kwargs)
            op.slots = slots
            return
        editor.add(op, op.target, args, results, kwargs).slots = slots
        op.results = []
        for (value, window), small in zip(made, results):
            if window:  # Unless something reads all of the value, these ops are dropped.
                window.spread(editor, op, small, value)


def _small(value: Value, window: Window) -> Value:
    return Value(value.name, window.shape(value.shape), value.dtype, contiguous=value.contiguous)


def _is_weight(value: Value) -> bool:
    while value.producer and len(value.producer.operands) == 1:
        value = value.producer.operands[0]
    return value.source is Source.PARAMETER


def _walk(ops: Iterable[Op | None], visit: Callable[[Op], Iterable[Op | None]], direction: int) -> None:
    """Visits some ops and those that each visit returns, once each, in the graph's order or against it."""
    pending, seen = list[tuple[int, Any]](), set[Op]()
    while True:
        for op in ops:
            if op and op not in seen:
                seen.add(op)
                heapq.heappush(pending, (direction * op.index, op))
        if not pending:
            return
        ops = visit(heapq.heappop(pending)[1])
