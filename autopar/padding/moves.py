"""Ops that move elements along a sequence, and the patterns that go with them.

    logits[:, :-1]              a window: the piece's element i is element i + start of the full tensor
    hidden[arange(n), last]     a pick: only the elements that a known index names are read, or written

Their rules say no more than that the dimension cannot be sharded, by which every token would be live.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import Op, Value, name_of
from autopar.ir.layout import Size
from autopar.padding.known import Known
from autopar.padding.patterns import Evaluation, Pattern, Where
from autopar.padding.tokens import Link, TokenMap


class Window(NamedTuple):
    """`full` and `piece` are positions among the op's tensors, operands first."""

    full: int
    piece: int
    dim: int  # of the full tensor
    start: Size


class Moves:
    def __init__(self, tokens: TokenMap, known: Known) -> None:
        self.tokens, self.known, self.patterns = tokens, known, tokens.patterns

    def windows(self, op: Op) -> list[Window]:
        """Empty unless the op only copies between windows of a sequence, and leaves zeros in the rest."""
        found, values = _windows(op), (*op.operands, *op.results)
        if not found or self.tokens.context.rules[op.index] is None:
            return []
        sides = [(value, self._axis(op, each, at)) for each in found for at in each[:2] for value in [values[at]]]
        if any(axis is None for _, axis in sides):
            return []
        return found if any(axis in self.tokens.positions(value) for value, axis in sides) else []

    def _axis(self, op: Op, window: Window, position: int) -> int | None:
        """The factor that the window runs along; -1 where it is one element long, and None if it cannot be followed."""
        values = (*op.operands, *op.results)
        value = values[position]
        if value.ndim < values[window.full].ndim or value.shape[window.dim] == 1:
            return -1 if position == window.piece else None
        index = self.tokens.alone(value, window.dim)
        return None if index is None or index in self.tokens.samples(value) else index

    def through(self, op: Op, window: Window, source: int, where: Where) -> Where:
        """A pattern of one side of a window, as one of the other side."""
        tokens, patterns, values = self.tokens, self.patterns, (*op.operands, *op.results)
        links, length = tokens.links(op), values[window.full].shape[window.dim]
        axis, within = (self._axis(op, window, position) for position in window[:2])
        assert axis is not None and within is not None
        outer, inner = links[window.full][axis], links[window.piece][within] if within >= 0 else Link("one", False)
        span = window.start, values[window.piece].shape[window.dim] if within >= 0 else 1, length
        (old, new), function = ((outer, inner), _crop) if source == window.full else ((inner, outer), _embed)
        where = tokens.into(op, source, where)
        if isinstance(where, Pattern) and old in where.axes:
            axes = (new if each == old else each for each in where.axes)
            where = patterns.make(function, where.node, where.axes.index(old), *span, axes=axes)
        elif source == window.piece:
            where = patterns.both([where, patterns.make(_span, *span, axes=[outer])])
        return tokens.out_of(op, window.full + window.piece - source, where)

    def picked(self, op: Op) -> Where:
        """The elements of the op's first operand that it reads or writes by index, with the op's names for the axes."""
        name, tokens = name_of(op), self.tokens
        if name in ("index", "index_put"):
            indices = dict(enumerate(op.args[1]))
        elif name in ("gather", "scatter_add", "index_select", "index_add") and op.operands[0].ndim:
            indices = {op.args[1] % op.operands[0].ndim: op.args[2]}
        else:
            return True
        x, links, found = op.operands[0], tokens.links(op), list[Where]()
        for dim, index in indices.items() if tokens.context.rules[op.index] else ():
            if index is None or index not in self.known or (axis := tokens.alone(x, dim)) not in tokens.positions(x):
                continue
            own, samples = links[op.operands.index(index, 1)], tokens.samples(index)
            if len(samples) < 2 and all(own[each] in links[0] for each in samples):
                axes = [own[samples[0]] if samples else Link("all samples", False), links[0][axis]]
                factors = tuple(factor for _, factor in tokens.factoring.factors(index))
                found.append(self.patterns.make(_hits, index, factors, tuple(samples), x.shape[dim], axes=axes))
        return self.patterns.both(found)


def _windows(op: Op) -> list[Window]:
    name, last = name_of(op), len(op.operands)
    if name in ("slice", "select", "slice_backward", "select_backward"):
        arguments, (full, piece) = op.arguments, (1, 0) if name.endswith("backward") else (0, 1)
        start = arguments.get("start", arguments.get("index")) or 0
        dim = arguments["dim"] % (*op.operands, *op.results)[full].ndim
        return [Window(full, piece, dim, start)] if arguments.get("step", 1) == 1 and last == 1 else []
    if name == "constant_pad_nd":
        pad = op.args[1]
        dims = {index // 2 for index, width in enumerate(pad) if width != 0}
        plain = len(dims) == 1 and op.arguments["value"] == 0 and all(type(n) is int and n >= 0 for n in pad)
        return [Window(1, 0, op.results[0].ndim - 1 - dim, pad[2 * dim]) for dim in dims] if plain else []
    if name in ("cat", "split", "split_with_sizes"):
        full, pieces, first = (last, op.operands, 0) if name == "cat" else (0, op.results, 1)
        if any(piece.ndim != op.results[0].ndim for piece in pieces):
            return []
        dim = op.arguments["dim"] % op.results[0].ndim
        starts = itertools.accumulate((piece.shape[dim] for piece in pieces[:-1]), initial=0)
        return [Window(full, first + number, dim, start) for number, start in enumerate(starts)]
    return []


def by_factor(call: Evaluation, value: Value, factors: tuple[Any, ...]) -> Tensor:
    """A known value with a dimension for each factor. A data rank may hold any number of the samples."""
    samples = [index for index, factor in enumerate(factors) if factor.batch][:1]
    return call.read(value).reshape([-1 if i in samples else call.size(f.size) for i, f in enumerate(factors)])


def _bounds(call: Evaluation, start: Size, size: Size, length: Size) -> tuple[int, int]:
    return slice(call.size(start), None).indices(call.size(length))[0], call.size(size)


def _crop(call: Evaluation, x: Tensor, dim: int, *span: Size) -> Tensor:
    return x.narrow(dim, *_bounds(call, *span))


def _embed(call: Evaluation, x: Tensor, dim: int, *span: Size) -> Tensor:
    full = x.new_zeros(*x.shape[:dim], call.size(span[-1]), *x.shape[dim + 1 :])
    full.narrow(dim, *_bounds(call, *span)).copy_(x)
    return full


def _span(call: Evaluation, *span: Size) -> Tensor:
    return _embed(call, torch.ones(1, dtype=torch.bool, device="cpu"), 0, *span)


def _hits(call: Evaluation, index: Value, factors: tuple[Any, ...], samples: tuple[int, ...], length: Size) -> Tensor:
    x, length = by_factor(call, index, factors), call.size(length)
    x = (x.movedim(samples[0], 0) if samples else x[None])[..., None].flatten(1)
    return x.new_zeros(len(x), length, dtype=torch.bool).scatter_(1, x.long() % length, True)
