"""A `Window` is a few positions of a sequence, in a tensor that may have merged that with its other dimensions.

    hidden[:, 0] of [batch, length, width]      is      Window(dim=1, inner=1, length, start=0, size=1)
    the same tokens of [batch * length, width]  is      Window(dim=0, inner=1, length, start=0, size=1)

An op's rule carries a window from one of its tensors to the others, as it would a shard.
"""

import math
from typing import NamedTuple

import torch

from autopar.ir.graph import Op, Value
from autopar.ir.layout import Size
from autopar.ir.sizes import divide, plain
from autopar.rewrites.editor import Editor, like
from autopar.rules.rule import Label, Rule

aten = torch.ops.aten
Shape = tuple[Size, ...]


class Window(NamedTuple):
    """The indices `i` of a dimension for which `i // inner % length` is among the `size` from `start` on."""

    dim: int
    inner: Size
    length: Size
    start: int  # from the end if it is negative, which it is only where `length` is symbolic
    size: int

    def shape(self, full: Shape) -> Shape:
        """What is left of a tensor."""
        return (*full[: self.dim], plain(self._rest(full) * self.size), *full[self.dim + 1 :])

    def take(self, editor: Editor, before: Op, value: Value, line: str) -> Value:
        """Adds the ops that take the window out of a tensor. Messages about the slice name the user's `line`."""
        full, small, dim = self._unmerged(value.shape)
        arguments = _reshaped(editor, before, value, full), dim, *self._bounds()
        part = Value(value.name, small, value.dtype, contiguous=False)
        editor.add(before, aten.slice.Tensor, arguments, [part]).line = line
        return _reshaped(editor, before, part, self.shape(value.shape))

    def spread(self, editor: Editor, before: Op, part: Value, value: Value) -> None:
        """Adds the ops that make `value` from its window, with zeros elsewhere."""
        full, small, dim = self._unmerged(value.shape)
        arguments = _reshaped(editor, before, part, small), list(full), dim, *self._bounds(), 1
        merges = full != value.shape
        spread = editor.call(
            before, aten.slice_backward.default, arguments, like(value, value.name, full) if merges else value
        )
        if merges:
            editor.add(before, aten.reshape.default, (spread, list(value.shape)), [value])

    def _rest(self, full: Shape) -> Size:
        rest = divide(full[self.dim], self.length)
        assert rest is not None
        return rest

    def _unmerged(self, shape: Shape) -> tuple[Shape, Shape, int]:
        """A tensor's shape and its window's, with the sequence in a dimension of its own; and which that is."""
        outer, inner = ([size] * (size != 1) for size in (divide(self._rest(shape), self.inner), self.inner))
        before, after = (*shape[: self.dim], *outer), (*inner, *shape[self.dim + 1 :])
        return (*before, self.length, *after), (*before, self.size, *after), len(before)

    def _bounds(self) -> tuple[int, int]:
        return self.start, self.start + self.size or torch.iinfo(torch.int64).max


def _reshaped(editor: Editor, before: Op, value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    return editor.call(before, aten.reshape.default, (value, list(shape)), like(value, value.name, shape))


def window_of(op: Op) -> Window | None:
    """What a `select` or a `slice` reads, or what their backward ops fill. None unless it is a fixed, small part."""
    arguments, sides = op.arguments, (op.operands[0], op.results[0])
    full, piece = sides[::-1] if "grad_output" in arguments else sides
    dim, start = arguments["dim"] % full.ndim, arguments.get("index", arguments.get("start")) or 0
    length, size = full.shape[dim], piece.shape[dim] if piece.ndim == full.ndim else 1
    if len(op.operands) > 1 or arguments.get("step", 1) != 1 or type(start) is not int or type(size) is not int:
        return None
    if type(length) is int:
        start = slice(start, None).indices(length)[0]
    return Window(dim, 1, length, start, size) if size and (type(length) is not int or 2 * size <= length) else None


def carried(rule: Rule, position: int, window: Window) -> list[Window | None] | None:
    """A window of one of an op's tensors as one of each, operands first. None where a tensor lacks that sequence.

    There is no such list unless the op treats all of those positions alike, and each apart from the others.
    """
    labels = rule.tensors[position][window.dim]
    for label in labels:
        inner = divide(window.inner, _inner(rule, labels, label))
        if inner is None or divide(rule.sizes[label], plain(inner * window.length)) is None:
            continue
        places = [[dim for dim, each in enumerate(dims) if label in each] for dims in rule.tensors]
        if label in rule.whole or label in rule.contiguous or any(len(dims) > 1 for dims in places):
            return None
        return [
            window._replace(dim=at[0], inner=plain(inner * _inner(rule, dims[at[0]], label))) if at else None
            for dims, at in zip(rule.tensors, places)
        ]
    return None


def _inner(rule: Rule, labels: tuple[Label, ...], label: Label) -> Size:
    """How many indices of a dimension share one value of a label in a row."""
    return plain(math.prod(rule.sizes[each] for each in labels[labels.index(label) + 1 :]))
