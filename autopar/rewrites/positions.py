"""Integer tensors that are made from ranges alone, as formulas of the index. A formula holds for every symbolic size.

    positions = Positions({q: queries, k: keys})
    positions.element(arange(n)[:, None] - 3, (q, k))       ->      q - 3

It is linear in the index, and a truth value is a constant 0 or 1. Anything else has no formula.
"""

from collections.abc import Mapping
from typing import Any

import sympy
import torch

from autopar.ir.graph import Op, Value, made_by
from autopar.ir.layout import Size
from autopar.rewrites.editor import plain

aten = torch.ops.aten
Index = tuple[sympy.Expr, ...]
ZERO = sympy.Integer(0)
DEEPEST = 40  # ops to follow back from one value
_LARGEST = 2**40  # of a number, so that no sum within that depth comes near an overflow of 64 bits


def broadcast(value: Value, index: Index) -> Index:
    """The element of an operand that a pointwise op reads for the result's `index`."""
    return tuple(ZERO if size == 1 else at for size, at in zip(value.shape, index[len(index) - value.ndim :]))


def unviewed(value: Value, index: Index) -> tuple[Value, Index]:
    """The same element, before the views that only move, add or repeat dimensions."""
    while (op := made_by(value, aten.expand.default, aten.permute.default, aten.reshape.default)) and plain(op):
        source = op.operands[0]
        if op.target is aten.permute.default:
            index = tuple(index[op.args[1].index(dim)] for dim in range(source.ndim))
        elif op.target is aten.reshape.default:
            if [size for size in source.shape if size != 1] != [size for size in value.shape if size != 1]:
                break
            moved = (at for at, size in zip(index, value.shape) if size != 1)
            index = tuple([ZERO if size == 1 else next(moved) for size in source.shape])
        value, index = source, broadcast(source, index)
    return value, index


def kind(op: Op) -> str:
    """The name of an ATen op without its overload."""
    return op.target.overloadpacket.__name__ if getattr(op.target, "namespace", "") == "aten" else ""


class Positions:
    """`lengths` gives the symbols that an index is made of. Each runs from 0 up to its length."""

    def __init__(self, lengths: Mapping[sympy.Symbol, Size]) -> None:
        self.lengths, self._known = lengths, dict[tuple[Value, Index], sympy.Expr | None]()

    def never_negative(self, formula: sympy.Expr) -> bool:
        ends = {at: length - 1 if formula.coeff(at).is_negative else 0 for at, length in self.lengths.items()}
        return bool(sympy.sympify(formula.xreplace(ends)).is_nonnegative)

    def element(self, value: Any, index: Index = (), depth: int = 0) -> Any:
        """The formula, or None. `value` may be a number, and is broadcast to `index`."""
        if not isinstance(value, Value):
            return sympy.Integer(int(value)) if isinstance(value, int) else value if _is_size(value) else None
        key = value, index = unviewed(value, broadcast(value, index))
        if key not in self._known:
            op = value.producer
            known = op and plain(op) and value.dtype in (torch.int64, torch.bool) and depth < DEEPEST
            found = self._formula(op, index, depth + 1) if op and known else None
            small = found is not None and all(abs(number) < _LARGEST for number in found.atoms(sympy.Number))
            self._known[key] = found if small and (value.dtype == torch.int64 or found in (0, 1)) else None
        return self._known[key]

    def _formula(self, op: Op, index: Index, depth: int) -> Any:
        name = kind(op)
        if name == "full":
            return self.element(op.args[1]) if not op.operands else None
        if name == "arange" and not op.operands:
            start, step = self.element(op.arguments.get("start", 0)), op.arguments.get("step", 1)
            return start + step * index[0] if start is not None and isinstance(step, int) else None
        if name in ("add", "sub", "eq", "ne") and op.arguments.get("alpha", 1) == 1:
            first, second = (self.element(x, index, depth) for x in op.args[:2])
            if first is None or second is None or (name in ("eq", "ne") and not (first - second).is_Integer):
                return None
            compared = sympy.Integer(int((first == second) == (name == "eq")))
            return first + second if name == "add" else first - second if name == "sub" else compared
        if name == "cumsum" and index:
            anywhere = _with(index, op.args[1], sympy.Dummy(integer=True))
            return ZERO if self.element(op.args[0], anywhere, depth) == 0 else None
        if op.target is aten.slice.Tensor:
            dim, start, step = (op.arguments[each] for each in ("dim", "start", "step"))
            start = self.element(start or 0)
            usual = start is not None and start.is_nonnegative and step == 1 and len(op.operands) == 1
            return self.element(op.args[0], _with(index, dim, index[dim] + start), depth) if usual else None
        if op.target is aten.cat.default:
            return self._joined(op.args[0], op.arguments["dim"], index, depth)
        if op.target is aten.index.Tensor:
            return self._looked_up(op.args[0], op.args[1], index, depth)
        return None

    def _joined(self, pieces: list[Value], dim: int, index: Index, depth: int) -> Any:
        """The last piece's formula, if the earlier pieces follow it too."""
        at, before = sympy.Dummy(integer=True), sum(piece.shape[dim] for piece in pieces[:-1])
        formula, start = self.element(pieces[-1], _with(index, dim, at - before), depth), 0
        for piece in pieces[:-1]:
            within = ZERO if piece.shape[dim] == 1 else at
            own = self.element(piece, _with(index, dim, within), depth)
            if formula is None or own != formula.xreplace({at: within + start}):
                return None
            start += piece.shape[dim]
        return None if formula is None else formula.xreplace({at: index[dim]})

    def _looked_up(self, table: Value, indices: list[Value | None], index: Index, depth: int) -> Any:
        """Every dimension must be indexed, within its bounds: a negative index would wrap around."""
        if len(indices) != table.ndim or any(each is None or each.dtype != torch.int64 for each in indices):
            return None
        places = tuple(self.element(each, index, depth) for each in indices)
        for place, size in zip(places, table.shape):
            if place is None or not (self.never_negative(place) and self.never_negative(size - 1 - place)):
                return None
        return self.element(table, places, depth)


def _is_size(number: Any) -> bool:
    return isinstance(number, sympy.Expr) and bool(number.is_integer)


def _with(index: Index, dim: int, at: sympy.Expr) -> Index:
    return tuple(at if each == dim % len(index) else other for each, other in enumerate(index))
