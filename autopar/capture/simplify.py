"""Simplifications applied as each op is added: one op for each kind of view, and no op that does nothing.

Each gets the builder, the op's result, and its arguments. It returns the value to use, or None to keep the op.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from autopar.capture.builder import Builder
from autopar.ir.graph import Value, made_by
from autopar.rules.registry import overloads

aten = torch.ops.aten
Simplifier = Callable[..., Value | None]
R = TypeVar("R", bound=Simplifier)
SIMPLIFIERS: dict[Any, Simplifier] = {}


def simplifies(*targets: Any) -> Callable[[R], R]:
    def register(function: R) -> R:
        SIMPLIFIERS.update({overload: function for target in targets for overload in overloads(target)})
        return function

    return register


def _same(x: Value, result: Value) -> bool:
    return x.shape == result.shape and x.dtype == result.dtype


@simplifies(aten.alias, aten.detach, aten.lift_fresh_copy, aten.lift_fresh)
def _identity(builder: Builder, result: Value, x: Value) -> Value:
    return x


@simplifies(aten.clone)
def _clone(builder: Builder, result: Value, x: Value, memory_format: Any = None) -> Value | None:
    return x if memory_format in (None, torch.preserve_format) else None


@simplifies(aten._to_copy)
def _convert(builder: Builder, result: Value, x: Value, **options: Any) -> Value | None:
    return None if x.dtype != result.dtype or options.get("device") or options.get("memory_format") else x


@simplifies(aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten._reshape_alias)
def reshape(builder: Builder, result: Value, x: Value, *_: Any) -> Value:
    """Local tensors need not have the traced strides, so every view becomes a reshape, which copies if it must."""
    while op := made_by(x, aten.reshape.default, aten.clone.default):
        x = op.operands[0]
    return x if _same(x, result) else builder.call(aten.reshape.default, result, x, list(result.shape))


@simplifies(aten.permute)
def permute(builder: Builder, result: Value, x: Value, order: list[int]) -> Value:
    order = [dim % x.ndim for dim in order]
    if op := made_by(x, aten.permute.default):
        x, order = op.operands[0], [op.args[1][dim] for dim in order]
    return x if order == sorted(order) else builder.call(aten.permute.default, result, x, order)


@simplifies(aten.transpose.int, aten.t)
def _transpose(builder: Builder, result: Value, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(builder, result, x, order)


@simplifies(aten.expand)
def _expand(builder: Builder, result: Value, x: Value, *_: Any, **__: Any) -> Value:
    return x if _same(x, result) else builder.call(aten.expand.default, result, x, list(result.shape))


@simplifies(aten.slice.Tensor, aten.slice_backward)
def _slice(builder: Builder, result: Value, x: Value, *_: Any) -> Value | None:
    return x if _same(x, result) else None


@simplifies(aten.slice_scatter)
def _slice_scatter(builder: Builder, result: Value, x: Value, source: Value, *_: Any) -> Value | None:
    return source if _same(source, result) else None


@simplifies(aten.cat.default)
def _cat(builder: Builder, result: Value, pieces: list[Value], dim: int = 0) -> Value | None:
    kept = [piece for piece in pieces if piece.ndim == result.ndim and piece.shape[dim] != 0]
    if not kept:
        return _full(builder, result, 0)
    if len(kept) == len(pieces) > 1:
        return None
    joined = Value(result.name, result.shape, result.dtype)
    kept = [_cast(builder, piece, result.dtype) for piece in kept]
    return kept[0] if len(kept) == 1 else builder.call(aten.cat.default, joined, kept, dim)


def _cast(builder: Builder, x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else builder.call(aten._to_copy.default, Value(x.name, x.shape, dtype), x, dtype=dtype)


@simplifies(aten.copy.default)
def _copy(builder: Builder, result: Value, destination: Value, source: Value, *_: Any) -> Value:
    source = _cast(builder, source, result.dtype)
    if source.ndim > result.ndim:
        source = reshape(builder, Value(source.name, source.shape[source.ndim - result.ndim :], source.dtype), source)
    return _expand(builder, result, source)


def _scaling(target: Any) -> Simplifier:
    """A multiplication, division or power is taken before its operands are broadcast, as in the gradient of a mean."""

    def scale(builder: Builder, result: Value, x: Any, other: Any) -> Value | None:
        neutral = isinstance(other, (int, float)) and other == 1 and not result.dtype.is_complex  # inf * 0j is NaN
        if neutral and isinstance(x, Value) and _same(x, result):
            return x
        tensors = [each for each in (x, other) if isinstance(each, Value)]
        expanded = any(made_by(each, aten.expand.default) for each in tensors)
        if not expanded or any(each.dtype != result.dtype for each in tensors):
            return None
        x, other = (op.operands[0] if (op := made_by(each, aten.expand.default)) else each for each in (x, other))
        if target is aten.mul.Tensor:
            x, other = _constant_on_smaller(builder, x, other)
        shapes = [each.shape[::-1] for each in (x, other) if isinstance(each, Value)]
        shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in itertools.zip_longest(*shapes, fillvalue=1))
        return _expand(builder, result, builder.call(target, Value(result.name, shape[::-1], result.dtype), x, other))

    return scale


def _constant_on_smaller(builder: Builder, small: Any, large: Any) -> tuple[Any, Any]:
    op = made_by(large, aten.mul.Scalar)
    doubling = op is not None and op.args[1] == 2 and op.operands[0].dtype == large.dtype  # which rounds nothing
    # In float16, twice a scaled gradient may well overflow.
    doubling = doubling and builder.context["backward"] and large.dtype != torch.float16
    if op and doubling and isinstance(small, Value) and small.shape.count(1) > large.shape.count(1):
        return builder.call(aten.mul.Scalar, small, small, 2), op.operands[0]
    return small, large


for _target in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.pow.Tensor_Scalar):
    simplifies(_target)(_scaling(_target))


def _halves(builder: Builder, result: Value, first: Any, second: Any) -> Value | None:
    """The gradients of two slices that make up a tensor are joined, not padded and added."""
    ops = [op for each in (first, second) if (op := made_by(each, aten.slice_backward.default)) and _same(each, result)]
    if len(ops) < 2 or ops[0].args[2] != ops[1].args[2] or any(op.args[5] != 1 for op in ops):
        return None
    dim, (head, tail) = ops[0].args[2], ops if ops[0].args[3] == 0 else ops[::-1]
    lengths = [op.operands[0].shape[dim] for op in (head, tail)]
    if head.args[3] != 0 or tail.args[3] != lengths[0] or sum(lengths) != result.shape[dim]:
        return None
    return builder.call(aten.cat.default, result, [head.operands[0], tail.operands[0]], dim)


@simplifies(aten.add.Tensor)
def _add(builder: Builder, result: Value, x: Any, other: Any, alpha: Any = 1) -> Value | None:
    if alpha != 1 or not isinstance(x, Value):
        return None
    for dense, sparse in ((x, other), (other, x)):
        # The gradient of a gather is scattered straight into the rest, not into zeros first. That takes one
        # term an element: several small ones would each be lost in rounding.
        op = made_by(sparse, aten.scatter_add.default)
        zeros = op and made_by(op.operands[0], aten.full.default)
        if not (op and zeros and zeros.args[1] == 0 and isinstance(dense, Value)):
            continue
        index = op.operands[1]
        if index.ndim and index.shape[op.args[1]] == 1 and _same(dense, result) and _same(sparse, result):
            return builder.call(aten.scatter_add.default, result, dense, *op.args[1:])
    return _halves(builder, result, x, other)


def _full(builder: Builder, result: Value, fill: Any, **options: Any) -> Value | None:
    """Without the tensor whose shape it copied, a constant does not wait for that tensor, or keep it alive."""
    if isinstance(fill, Value):
        return None
    device = options.get("device") or builder.device
    return builder.call(aten.full.default, result, list(result.shape), fill, dtype=result.dtype, device=device)


def _filled(fill: Any) -> Simplifier:
    return lambda builder, result, *args, **kwargs: _full(builder, result, args[-1] if fill is None else fill, **kwargs)


simplifies(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)(_filled(0))
simplifies(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)(_filled(0))
simplifies(aten.ones, aten.ones_like, aten.new_ones)(_filled(1))
simplifies(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor)(_filled(None))
