"""What the forward pass can know of a loss's tokens: which of them count, and how much each weighs in the gradient.

loss     = where(counted, -log_prob, 0).sum() / count
gradient = -where(counted, expand(cotangent / count), 0)        a scalar, times weights known from the inputs alone
"""

from typing import Any

import torch

from autopar.ir.graph import Op, Source, Value, ancestors, made_by, substitute
from autopar.rewrites.editor import Editor, like, plain
from autopar.rules.registry import is_opaque

aten = torch.ops.aten
_WHERE, _MUL = aten.where.self, aten.mul.Tensor
# These keep each element in its place, and are linear in their first operand.
_ELEMENTWISE = (aten.reshape.default, aten.neg.default, aten._to_copy.default, _MUL, aten.mul.Scalar)
_LINEAR = (*_ELEMENTWISE, aten.div.Tensor, aten.div.Scalar, aten.expand.default, aten.permute.default)
_PADDING = (aten.slice_backward.default, aten.select_backward.default)


class TokenWeights:
    """For one `class_log_prob`, whose result has the gradient `upstream`, if any."""

    def __init__(self, editor: Editor, pick: Op, upstream: Value | None) -> None:
        self.editor, self.pick, self.upstream = editor, pick, upstream
        self._copies: dict[Value, Value] = {}
        self._path: list[Op] = []  # from `scalar` to `upstream`
        self.scalar = self._scalar(upstream) if upstream else None

    def counted(self) -> Value | None:
        """A mask, outside which neither the log-probabilities nor their gradients matter."""
        value = self.pick.results[0]
        while len(users := self.editor.users(value)) == 1 and (op := users[0]) and plain(op):
            if op.target is _WHERE and op.args[1] is value and op.operands.count(value) == 1:
                mask = op.args[0]
                fits = mask.shape == value.shape == op.results[0].shape and self._is_known(mask)
                return self._early(mask) if fits and (not self.upstream or _masked(self.upstream, mask)) else None
            if op.target not in _ELEMENTWISE or op.results[0].numel != value.numel:
                break
            value = op.results[0]
        return None

    def weights(self) -> Value:
        """`upstream` over `scalar`, computed before the op."""
        return self._with_scalar(1.0)

    def reached(self) -> Value | None:
        """The tokens whose gradient is not 0 whatever the scalar is; None for all. With no label, a mean's is 1 / 0."""
        if not any(op.target is _WHERE for op in self._path):
            return None
        probe = self._with_scalar(float("nan"))
        return self.editor.call(self.pick, aten.isnan.default, (probe,), Value("reached", probe.shape, torch.bool))

    def _with_scalar(self, number: float) -> Value:
        assert self.scalar is not None
        last, options = self.scalar, {"dtype": self.scalar.dtype, "device": self.editor.graph.device}
        value = self.editor.call(self.pick, aten.full.default, ([], number), like(last, "unit"), options)
        for op in self._path:
            value, last = self._copy(op, {last: value}), op.results[0]
        return value

    def _scalar(self, value: Value) -> Value | None:
        """The single number of which `value` is a multiple, if the other factor is known."""
        while value.ndim:
            op = value.producer
            if not (op and plain(op) and op.target in (*_LINEAR, *_PADDING, _WHERE) and value.dtype.is_floating_point):
                return None
            unknown = [operand for operand in op.operands if not self._is_known(operand)]
            places = op.args[:2] if op.target is _MUL else op.args[1:2] if op.target is _WHERE else op.args[:1]
            if len(unknown) != 1 or unknown[0] not in places or (op.target is _WHERE and not _is_zero(op.args[2])):
                return None
            self._path.insert(0, op)
            value = unknown[0]
        return value if value.dtype and value.dtype.is_floating_point else None

    def _is_known(self, value: Value) -> bool:
        """Whether the value depends on no parameter and no gradient, and may be computed a second time."""
        ops = ancestors([value])
        values = [value, *(operand for op in ops for operand in op.operands)]
        if any(each.source in (Source.PARAMETER, Source.COTANGENT) for each in values) or self.pick in ops:
            return False
        late = [op for op in ops if not self._precedes(op)]
        repeatable = all(len(op.results) == 1 and op.slots is None and not is_opaque(op.target) for op in late)
        return repeatable and plain(*ops) and not any(map(self.editor.graph.data_sized, values))

    def _precedes(self, op: Op) -> bool:
        return not op.backward and op.index < self.pick.index

    def _early(self, value: Value) -> Value:
        """A known value, or a copy of it that is ready before the op."""
        if value.producer is None or self._precedes(value.producer):
            return value
        if value not in self._copies:
            self._copies[value] = self._copy(value.producer, {})
        return self._copies[value]

    def _copy(self, op: Op, given: dict[Value, Value]) -> Value:
        args, kwargs = substitute((op.args, op.kwargs), Value, lambda value: given.get(value) or self._early(value))
        return self.editor.call(self.pick, op.target, args, like(op.results[0], op.results[0].name), kwargs)


def _masked(gradient: Value, mask: Value) -> bool:
    """Whether the gradient is a multiple of 0 outside the mask."""
    op = gradient.producer
    if op and op.target is _WHERE and op.args[0] is mask:
        return mask.shape == gradient.shape and _is_zero(op.args[2])
    sources = op.operands if op and op.target in _ELEMENTWISE else []
    return any(each.numel == gradient.numel and each.producer and _masked(each, mask) for each in sources)


def _is_zero(value: Any) -> bool:
    return bool((op := made_by(value, aten.full.default)) and op.args[1] == 0)
