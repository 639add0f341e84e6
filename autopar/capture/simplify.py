"""Rewrites applied as each op is added: one op for each kind of view, and no op that does nothing.

A rewrite gets the builder, the op's result, and its arguments. It returns the value to use, or None to keep the op.
"""

from collections.abc import Callable
from typing import Any

import torch

from autopar.capture.builder import Builder
from autopar.ir.graph import Op, Value
from autopar.rules.registry import overloads

aten = torch.ops.aten
Rewrite = Callable[..., Value | None]
REWRITES: dict[Any, Rewrite] = {}


def rewrite(*targets: Any) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update({overload: function for target in targets for overload in overloads(target)})
        return function

    return register


def made_by(value: Any, *targets: Any) -> Op | None:
    op = value.producer if isinstance(value, Value) else None
    return op if op is not None and op.target in targets else None


def _same(x: Value, result: Value) -> bool:
    return x.shape == result.shape and x.dtype == result.dtype


@rewrite(aten.alias, aten.detach, aten.lift_fresh_copy, aten.lift_fresh)
def _identity(builder: Builder, result: Value, x: Value) -> Value:
    return x


@rewrite(aten.clone)
def _clone(builder: Builder, result: Value, x: Value, memory_format: Any = None) -> Value | None:
    return x if memory_format in (None, torch.preserve_format) else None


@rewrite(aten._to_copy)
def _convert(builder: Builder, result: Value, x: Value, **options: Any) -> Value | None:
    if x.dtype == result.dtype and not options.get("device") and not options.get("memory_format"):
        return x
    return None


@rewrite(aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten._reshape_alias)
def reshape(builder: Builder, result: Value, x: Value, *_: Any) -> Value:
    """Local tensors need not have the traced strides, so every view becomes a reshape, which copies if it must."""
    while op := made_by(x, aten.reshape.default, aten.clone.default):
        x = op.operands[0]
    return x if _same(x, result) else builder.call(aten.reshape.default, result, x, list(result.shape))


@rewrite(aten.permute)
def permute(builder: Builder, result: Value, x: Value, order: list[int]) -> Value:
    order = [dim % x.ndim for dim in order]
    if op := made_by(x, aten.permute.default):
        x, order = op.operands[0], [op.args[1][dim] for dim in order]
    return x if order == sorted(order) else builder.call(aten.permute.default, result, x, order)


@rewrite(aten.transpose.int, aten.t)
def _transpose(builder: Builder, result: Value, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(builder, result, x, order)


@rewrite(aten.expand)
def _expand(builder: Builder, result: Value, x: Value, *_: Any, **__: Any) -> Value:
    return x if _same(x, result) else builder.call(aten.expand.default, result, x, list(result.shape))


@rewrite(aten.slice.Tensor, aten.slice_backward)
def _slice(builder: Builder, result: Value, x: Value, *_: Any) -> Value | None:
    return x if _same(x, result) else None


@rewrite(aten.slice_scatter)
def _slice_scatter(builder: Builder, result: Value, x: Value, source: Value, *_: Any) -> Value | None:
    return source if _same(source, result) else None


@rewrite(aten.cat.default)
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


@rewrite(aten.copy.default)
def _copy(builder: Builder, result: Value, destination: Value, source: Value, *_: Any) -> Value:
    source = _cast(builder, source, result.dtype)
    if source.ndim > result.ndim:
        source = reshape(builder, Value(source.name, source.shape[source.ndim - result.ndim :], source.dtype), source)
    return _expand(builder, result, source)


@rewrite(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.pow.Tensor_Scalar)
def _times_one(builder: Builder, result: Value, x: Any, other: Any) -> Value | None:
    return x if isinstance(other, (int, float)) and other == 1 and isinstance(x, Value) and _same(x, result) else None


@rewrite(aten.add.Tensor)
def _add(builder: Builder, result: Value, x: Any, other: Any, alpha: Any = 1) -> Value | None:
    if alpha != 1 or not isinstance(x, Value):
        return None
    if isinstance(other, int) and other == 0 and _same(x, result):
        return x
    for dense, sparse in ((x, other), (other, x)):
        # The gradient of a gather is scattered straight into the rest, not into zeros first.
        op = made_by(sparse, aten.scatter_add.default)
        zeros = op and made_by(op.operands[0], aten.full.default)
        if (
            op
            and zeros
            and zeros.args[1] == 0
            and isinstance(dense, Value)
            and _same(dense, result)
            and _same(sparse, result)
        ):
            return builder.call(aten.scatter_add.default, result, dense, *op.args[1:])
    return None


def _full(builder: Builder, result: Value, fill: Any, **options: Any) -> Value | None:
    """Without the tensor whose shape it copied, a constant does not wait for that tensor, or keep it alive."""
    if isinstance(fill, Value):
        return None
    device = options.get("device") or builder.device
    return builder.call(aten.full.default, result, list(result.shape), fill, dtype=result.dtype, device=device)


def _filled(fill: Any) -> Rewrite:
    return lambda builder, result, *args, **options: _full(
        builder, result, args[-1] if fill is None else fill, **options
    )


rewrite(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)(_filled(0))
rewrite(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)(_filled(0))
rewrite(aten.ones, aten.ones_like, aten.new_ones)(_filled(1))
rewrite(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor)(_filled(None))
