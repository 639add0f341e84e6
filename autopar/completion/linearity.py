"""Where a partial sum may pass an op that is linear on paper, but not in floating point.

    parts 1001 and -1000, cast to bfloat16        1000 - 1000 = 0, and not 1
    parts 3 and -1, divided by 0                  inf - inf = NaN, and not inf

Such an op needs the sum first. Only a parameter's gradient passes regardless, so that it is reduced once a step. As in
any gradient accumulation, its parts are then rounded apart, and one that is infinite may come out as NaN.
"""

from collections.abc import Iterable
from typing import Any

import sympy
import torch

from autopar.ir.graph import Op, Value, made_by
from autopar.rules.rule import Rule

aten = torch.ops.aten
Sets = tuple[tuple[int, ...], ...]

_PRODUCTS = (aten.mul, aten.linalg_cross, aten.logit_backward)
_WITHIN_ONE = (aten._softmax, aten._safe_softmax, aten.sigmoid, aten.tanh, aten.sin, aten.cos, aten.sign)
_VIEWS = (aten.reshape, aten.permute, aten.expand, aten.select, aten.slice, aten.unbind, aten.clone)
_SELECTIONS = (*_VIEWS, aten._to_copy, aten.gather, aten.index, aten.index_select)


def passing(op: Op, rule: Rule, weight_gradient: bool) -> Sets:
    """Those of the rule's linear sets of operands that may be partial sums."""
    if getattr(op.target, "namespace", None) != "aten":
        return rule.linear
    return tuple(
        positions
        for positions in rule.linear
        if (weight_gradient and any(_is_gradient(op.operands[position]) for position in positions))
        or (not _narrows(op, positions) and _stays_finite(op, rule, positions))
    )


def _narrows(op: Op, positions: Iterable[int]) -> bool:
    """Whether the result's type cannot hold every value of these operands."""
    new = op.results[0].dtype
    return any(not _holds(new, op.operands[position].dtype) for position in positions)


def _holds(new: torch.dtype, old: torch.dtype) -> bool:
    if new == old or not (new.is_floating_point and old.is_floating_point):
        return new == old
    return torch.finfo(new).eps <= torch.finfo(old).eps and torch.finfo(new).max >= torch.finfo(old).max


def _is_gradient(value: Value) -> bool:
    return value.producer is not None and value.producer.backward


def _packet(op: Op | None) -> Any:
    return getattr(op.target, "overloadpacket", None) if op else None


def _stays_finite(op: Op, rule: Rule, positions: tuple[int, ...]) -> bool:
    """Whether what the op multiplies or divides by is known to leave finite parts finite."""
    packet, dtype = _packet(op), op.results[0].dtype
    limit = 1 if dtype == torch.float16 else 2**32
    if not all(_within(op.kwargs.get(name, 1), limit) for name in ("alpha", "beta")):
        return False
    if packet is aten.div:
        return _at_least(op.args[1], 1 / limit) or _is_masked_mean(*op.args[:2])
    if packet not in _PRODUCTS and not rule.contraction:
        return True
    factors = [value for position, value in enumerate(op.operands) if position not in (*positions, *rule.addends)]
    return all(_within(factor, limit) for factor in factors or op.args[1:2])


def _source(value: Value, through: tuple[Any, ...]) -> Value:
    while (op := value.producer) and _packet(op) in through and op.operands and value.dtype != torch.bool:
        value = op.operands[0]
    return value


def _within(factor: Any, limit: float) -> bool:
    """Whether the factor is at most `limit` in size. NaN counts as such where it is a tensor's: it spoils any sum."""
    if isinstance(factor, sympy.Basic):
        return bool(factor.is_integer) and limit > 1
    if not isinstance(factor, Value):
        return abs(factor) <= limit
    value = _source(factor, _SELECTIONS)
    op = value.producer
    if op and op.target is aten.full.default:
        return _within(op.args[1], limit)
    if value.dtype.is_floating_point or value.dtype.is_complex:
        return _packet(op) in _WITHIN_ONE
    return value.dtype == torch.bool or (limit > 1 and factor.dtype != torch.float16)


def _at_least(divisor: Any, least: float) -> bool:
    """Whether the divisor is at least `least` in size."""
    if isinstance(divisor, sympy.Basic):
        return bool(divisor.is_integer and divisor.is_positive)
    if not isinstance(divisor, Value):
        return abs(divisor) >= least
    op = _source(divisor, _VIEWS).producer
    if op is None or not (op.target is aten.full.default or _packet(op) in (aten.clamp, aten.clamp_min)):
        return False
    bounds = [bound for bound in op.args[1:3] if bound is not None]
    return op.args[1] is not None and all(isinstance(bound, int | float) and bound >= 1 for bound in bounds)


def _uncast(value: Any) -> Any:
    cast = made_by(value, aten._to_copy.default)
    return cast.operands[0] if cast and value.dtype.is_floating_point else value


def _is_masked_mean(total: Any, count: Any) -> bool:
    """Whether these are `where(mask, x, 0).sum()` and `mask.sum()`. If the count is 0, every part is 0 / 0 too."""
    above, below = made_by(total, aten.sum.default), made_by(_uncast(count), aten.sum.default)
    if not (above and below and (masking := made_by(above.operands[0], aten.where.self))):
        return False
    return masking.args[0] is _uncast(below.operands[0]) and is_zero(masking.args[2])


def is_zero(value: Any) -> bool:
    return (op := made_by(value, aten.full.default)) is not None and op.args[1] == 0
