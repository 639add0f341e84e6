"""Follows a head's logits from their matmul to `class_log_prob`, and their gradient all the way back.

    mm(x, w.T) -> reshape -> slice -> float() -> class_log_prob
    class_log_prob_backward -> bfloat16() -> slice_backward -> reshape -> mm(., w), mm(.T, x) and sum(.)

Both are read from the loss towards the matmul, into a `Route`. The two routes must be equal, since a hook or a custom
autograd function may have made the backward pass something else.
"""

import math
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autopar.ir.graph import Op, Value, made_by
from autopar.ir.layout import Size
from autopar.ir.sizes import plain as canonical
from autopar.ops.cross_entropy import class_log_prob_backward
from autopar.rewrites.editor import Editor, plain

aten = torch.ops.aten
X, WEIGHT, BIAS = range(3)
PERMUTE, SLICE, SELECT = aten.permute.default, aten.slice.Tensor, aten.select.int
BACKWARD_OF = {SLICE: aten.slice_backward.default, SELECT: aten.select_backward.default}
_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}


class View(NamedTuple):
    """A forward op that picks or reorders tokens. Its shapes and arguments leave out the dimension of the classes."""

    target: Any
    before: tuple[Size, ...]
    after: tuple[Size, ...]
    args: tuple[Any, ...]


class Route(NamedTuple):
    """From the loss towards the matmul. Reshapes are left out: they keep the tokens' order."""

    dim: int  # of the classes, at the far end
    views: tuple[View, ...] = ()
    arithmetic: tuple[float | torch.dtype | Value, ...] = ()  # a factor, the type before a cast, or a tanh's result


class Gradient(NamedTuple):
    """An op that reads the logits' gradient, and gives that of X, WEIGHT or BIAS."""

    op: Op
    of: int
    transposed: bool = False


@dataclass
class Logits:
    matmul: Op
    bias: Value | None
    route: Route
    upstream: Value | None = None  # the gradient of the log-probabilities
    gradients: list[Gradient] = field(default_factory=list)


def find_logits(editor: Editor, pick: Op) -> Logits | None:
    """What `pick`, a `class_log_prob`, is computed from, if that is a matmul whose result nothing else reads."""
    value, route, bias, ops = pick.operands[0], Route(pick.args[1]), None, [pick]
    while (op := value.producer) and op.target not in (aten.mm.default, aten.addmm.default):
        if _adds_bias(op, route.dim) and bias is None:
            bias, after_bias = op.args[1], route.arithmetic
        elif op.operands and (further := _extended(route, op, value, op.operands[0], backward=False)):
            route = further
        else:
            return None
        value = op.operands[0]
        ops.append(op)
    if op is None or op.kwargs or route.dim != 1 or (bias and (after_bias != route.arithmetic or len(op.args) > 2)):
        return None
    found = Logits(op, op.args[0] if len(op.args) > 2 else bias, route)
    readers, saved = {*ops}, [user for value in pick.results[1:] for user in editor.users(value)]
    if saved:
        backward = saved[0]
        if not (backward and backward.target is class_log_prob_backward and set(saved) == {backward}):
            return None
        found.upstream = backward.args[0]
        readers.add(backward)
        if not (backward.backward and _follow(editor, found, backward.results[0], Route(pick.args[1]), readers)):
            return None
    alone = all(readers.issuperset(editor.users(each.operands[0])) for each in ops)
    fits = found.bias is None or _is_row(found.bias, op.results[0])
    return found if alone and fits and plain(op, *readers) and not any(each.backward for each in ops) else None


def _adds_bias(op: Op, dim: int) -> bool:
    if op.target is not aten.add.Tensor or len(op.operands) != 2 or len(op.args) != 2 or op.kwargs:
        return False
    (logits, bias), (result,) = op.operands, op.results
    alike = logits.shape == result.shape and logits.dtype == bias.dtype
    return alike and dim == result.ndim - 1 and _is_row(bias, result)


def _is_row(bias: Value, logits: Value) -> bool:
    return bias.shape[-1:] == logits.shape[-1:] == (bias.numel,)


def _follow(editor: Editor, found: Logits, value: Value, route: Route, visited: set[Op]) -> bool:
    """Whether all that comes of a gradient of the logits are gradients of the matmul's operands."""
    for op in editor.users(value):
        if op is None or op.operands.count(value) != 1 or len(op.results) != 1:
            return False
        visited.add(op)
        if gradient := _gradient(found, op, value, route):
            found.gradients.append(gradient)
            continue
        further = op.operands[0] is value and _extended(route, op, value, op.results[0], backward=True)
        if not (further and _follow(editor, found, op.results[0], further, visited)):
            return False
    return True


def _gradient(found: Logits, op: Op, value: Value, route: Route) -> Gradient | None:
    if route.arithmetic != found.route.arithmetic or op.results[0].dtype != value.dtype:
        return None
    if op.target is aten.sum.dim_IntList:
        kept = set(range(value.ndim)) - {dim % value.ndim for dim in op.args[1] or range(value.ndim)}
        fits = {dim for dim in kept if value.shape[dim] != 1} == {route.dim}
        return Gradient(op, BIAS) if fits else None
    if op.target is not aten.mm.default or route.views != found.route.views:
        return None
    side, (x, transposed_weight) = op.operands.index(value), found.matmul.args[-2:]
    other, over_classes = oriented(op.operands[1 - side], side), route.dim == 1 - side
    if other != (oriented(transposed_weight, 1) if over_classes else oriented(x, 0)):
        return None
    return Gradient(op, X if over_classes else WEIGHT, transposed=side == 1)


def oriented(matrix: Value, dim: int) -> tuple[Value, int]:
    """A matrix before its transposes, and where its dimension `dim` lies there."""
    while (op := made_by(matrix, PERMUTE)) and plain(op):
        matrix, dim = op.operands[0], op.args[1][dim] % 2
    return matrix, dim


def _extended(route: Route, op: Op, near: Value, far: Value, backward: bool) -> Route | None:
    """The route past one more op, which stands between `near`, on the loss's side, and `far`."""
    target, dim = op.target, route.dim
    if target is aten.clone.default:
        return route
    if target is aten.reshape.default:
        outer = canonical(math.prod(near.shape[:dim]))
        dims = (at for at, size in enumerate(far.shape) if size == near.shape[dim])
        return next((route._replace(dim=at) for at in dims if canonical(math.prod(far.shape[:at])) == outer), None)
    if (step := _arithmetic(op, near, far, backward)) is not None:
        return route._replace(arithmetic=(*route.arithmetic, step))
    if target is PERMUTE:
        order = [each % near.ndim for each in op.args[1]]
        order = inverse(order) if backward else order
        at = order.pop(dim)
        args: tuple[Any, ...] = ([each - (each > at) for each in order],)
        if order == sorted(order):
            return route._replace(dim=at)
    elif target := next((key for key, other in BACKWARD_OF.items() if target is (other if backward else key)), None):
        named = op.arguments
        along = named["dim"] % far.ndim
        at = dim + (target is SELECT and along <= dim)
        if along == at:
            return None
        args = (along - (along > at), named["index"]) if target is SELECT else (along - (along > at), *_range(named))
    else:
        return None
    view = View(target, without(far.shape, at), without(near.shape, dim), args)
    return Route(at, (*route.views, view), route.arithmetic)


def _arithmetic(op: Op, near: Value, far: Value, backward: bool) -> float | torch.dtype | Value | None:
    if op.target is aten._to_copy.default:
        return far.dtype if far.dtype != near.dtype else 1.0
    if op.target is (aten.tanh_backward.default if backward else aten.tanh.default):
        return op.args[1] if backward else near
    number = op.args[1] if op.target in _SCALINGS and near.dtype == far.dtype else None
    # Far from 1, a factor could overflow on its own where the product of several does not.
    usual = isinstance(number, int | float) and 1e-6 < abs(number) < 1e6
    return float(number) ** _SCALINGS[op.target] if usual else None  # type: ignore[arg-type]


def _range(named: dict[str, Any]) -> tuple[Any, ...]:
    return named["start"] or 0, sys.maxsize if named["end"] is None else named["end"], named["step"]


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def without(shape: tuple[Size, ...], dim: int) -> tuple[Size, ...]:
    return (*shape[:dim], *shape[dim + 1 :])
