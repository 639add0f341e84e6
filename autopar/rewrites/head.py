"""Rewrites a head's matmul and the log-probability of one class as one op, which never holds all the logits.

    class_log_prob(views(mm(x, w.T)), index)    ->  log_prob, x_slope, w_slope = linear_log_prob(views(x), w, index)
    the gradients of x and w                    ->  x_slope * scalar, w_slope * scalar

A token's row of `x_slope` can be scaled afterwards, but `w_slope` is a sum over the tokens. It can be made in the
forward pass only if their weights are known there (see `TokenWeights`). If they are not, as in DPO, the backward pass
makes very large logits again, and smaller ones are left as they are.
"""

import math
from typing import Any

import torch

from autopar.ir.graph import Op, Source, Value, ancestors
from autopar.ir.layout import Size
from autopar.ir.sizes import plain as canonical
from autopar.ops.head import TOTALS, chunk_length, linear_log_prob, linear_log_prob_backward, scaled_slope, sum_dtype
from autopar.rewrites.editor import Editor, like
from autopar.rewrites.logits import (
    BACKWARD_OF,
    BIAS,
    PERMUTE,
    WEIGHT,
    Gradient,
    Logits,
    X,
    find_logits,
    inverse,
    oriented,
)
from autopar.rewrites.token_weights import TokenWeights

aten = torch.ops.aten
FEWEST_LOGITS = 1 << 22  # on a rank; fewer are quicker in one piece
FEWEST_RECOMPUTED = 1 << 28  # logits on a rank whose memory, 1 GiB a copy, is worth a fourth matmul
_ROUNDS = 3  # on sharded classes each takes one all-reduce, and `class_log_prob` takes three
_GROWTH = 4  # a program with symbolic sizes also serves longer inputs than it was traced with


def fuse_head(editor: Editor, pick: Op) -> None:
    found = find_logits(editor, pick)
    options = found and _options(found, pick)
    if not (found and options):
        return
    graph, (width, classes), count = editor.graph, found.matmul.args[-1].shape, pick.results[0].numel
    if classes < 2 * width:
        return
    tokens = -(-graph.hint(count) // editor.batch_parts)
    if tokens * classes < FEWEST_LOGITS:
        return _leave(editor, count, width, classes)
    tokens *= 1 if isinstance(count, int) else _GROWTH
    known, wanted = TokenWeights(editor, pick, found.upstream), {each.of for each in found.gradients}
    recomputes = bool(wanted - {X}) and known.scalar is None
    # With fewer tokens than the width, the logits are smaller than the weight's slope that would be held instead.
    if (WEIGHT in wanted and tokens < width) or (recomputes and tokens * classes < FEWEST_RECOMPUTED):
        return _leave(editor, count, width, classes)
    rounds = min(-(-tokens // chunk_length(classes, width)), _ROUNDS)
    _Fusion(editor, pick, found, known, options).run(recomputes, rounds)


def _leave(editor: Editor, count: Size, width: int, classes: int) -> None:
    """A head that is too small now. Longer inputs get a program of their own before their logits take much memory."""
    tokens = max(-(-max(FEWEST_LOGITS, FEWEST_RECOMPUTED) // classes), width)
    editor.graph.limit(count, tokens * editor.batch_parts)


def _options(found: Logits, pick: Op) -> tuple[float, float, torch.dtype] | None:
    """The op's `scale`, `cap` and `dtype`, or None for a head that it cannot stand for."""
    x, weight = found.matmul.args[-2:]
    steps = found.route.arithmetic
    caps = [at for at, step in enumerate(steps) if isinstance(step, Value)]
    # float16 could overflow or underflow, as the slopes are made without the loss's scale.
    if x.dtype not in (torch.bfloat16, torch.float32, torch.float64) or len(caps) > 1:
        return None
    if sum(isinstance(step, torch.dtype) for step in steps) > 1 or not all(type(n) is int and n for n in weight.shape):
        return None
    # Classes that come from the inputs are samples, as in a contrastive loss.
    if any(each.source is Source.INPUT for each in [weight, *(v for op in ancestors([weight]) for v in op.operands)]):
        return None

    def factor(part: tuple[Any, ...]) -> float:
        return math.prod([step for step in part if isinstance(step, float)], start=1.0)

    scale, cap = (factor(steps[caps[0] :]), factor(steps[: caps[0]])) if caps else (factor(steps), 0.0)
    return scale, cap, pick.results[0].dtype


class _Fusion:
    """Adds the new ops. `self.at` is the op before which the next one goes."""

    def __init__(self, editor: Editor, pick: Op, found: Logits, known: TokenWeights, options: tuple[Any, ...]) -> None:
        self.editor, self.pick, self.found, self.known, self.options = editor, pick, found, known, options
        self.at, self.count, self.width = pick, canonical(pick.results[0].numel), found.matmul.args[-1].shape[0]
        self.wanted = [any(each.of == kind for each in found.gradients) for kind in (X, WEIGHT, BIAS)]

    def run(self, recomputes: bool, rounds: int) -> None:
        editor, pick, found, known = self.editor, self.pick, self.found, self.known
        # The op belongs to the head's module, so that the module's stage pins and its place in a plan hold.
        pick.module, pick.line, pick.checkpoint = found.matmul.module, found.matmul.line, found.matmul.checkpoint
        pick.ranges = found.matmul.ranges
        operands = self._operands()
        slopes, weighted = self._slopes(*operands[:2]), any(self.wanted[WEIGHT:]) and not recomputes
        result = pick.results[0]
        log_prob, totals = like(result, "log_prob", (self.count,)), like(result, "totals", (self.count, TOTALS))
        wanted = [on and not recomputes for on in self.wanted]
        args = (*operands, self._flat(known.weights()) if weighted else None, wanted, *self.options, rounds)
        forward = editor.add(pick, linear_log_prob, args, [log_prob, totals, *([] if recomputes else slopes.values())])
        reached = known.reached() if weighted else None
        anywhere = reached and self._call(aten.any.default, reached, shape=())
        editor.replace(pick, aten.reshape.default, (log_prob, list(result.shape)), [result])
        for number, gradient in enumerate(sorted(found.gradients, key=lambda each: each.op.index)):
            assert found.upstream is not None
            self.at, gradient.op.origins = gradient.op, (forward,)
            if recomputes and not number:
                args = (*operands, self._flat(found.upstream), self.wanted, *self.options, totals)
                editor.add(self.at, linear_log_prob_backward, args, list(slopes.values()))
            factor = self._scalar(reached if gradient.of == X else anywhere) if weighted else found.upstream
            self._give(gradient, slopes[gradient.of], None if recomputes else factor)

    def _operands(self) -> tuple[Any, ...]:
        """The op's `x`, `weight`, `bias`, `index` and `counted`."""
        (weight, dim), bias, counted = oriented(self.found.matmul.args[-1], 1), self.found.bias, self.known.counted()
        weight = self._call(PERMUTE, weight, [1, 0], shape=weight.shape[::-1]) if dim else weight
        bias, index = bias and self._reshaped(bias, weight.shape[:1]), self._flat(self.pick.operands[1])
        return self._tokens(), weight, bias, index, counted and self._flat(counted)

    def _slopes(self, x: Value, weight: Value) -> dict[int, Value]:
        dtype = sum_dtype(x.dtype)
        summed = Value("weight_slope", weight.shape, dtype), Value("bias_slope", weight.shape[:1], dtype)
        return {kind: slope for kind, slope in enumerate([like(x, "x_slope"), *summed]) if self.wanted[kind]}

    def _give(self, gradient: Gradient, value: Value, factor: Value | None) -> None:
        """Makes a gradient's op a view of its slope, times a scalar or a factor for each token."""
        editor, (result,) = self.editor, gradient.op.results
        if factor:
            factor = self._reshaped(factor, (self.count, 1)) if factor.ndim else factor
            value = self._call(scaled_slope, value, factor, result.dtype, dtype=result.dtype)
        elif value.dtype != result.dtype:
            cast = like(result, value.name, value.shape)
            value = editor.call(self.at, aten._to_copy.default, (value,), cast, {"dtype": result.dtype})
        value = self._all_tokens(value) if gradient.of == X else value
        target, how = (PERMUTE, [1, 0]) if gradient.transposed else (aten.reshape.default, list(result.shape))
        editor.replace(gradient.op, target, (value, how), [result])

    def _scalar(self, reached: Value | None) -> Value:
        """The scalar of the tokens' weights; 0 where it reaches no token, even if it is infinite."""
        scalar = self.known.scalar
        assert scalar is not None
        if reached is None:
            return scalar
        options = {"dtype": scalar.dtype, "device": self.editor.graph.device}
        zero = self.editor.call(self.at, aten.full.default, ([], 0), like(scalar, "zero"), options)
        return self._call(aten.where.self, reached, scalar, zero, dtype=scalar.dtype)

    def _tokens(self) -> Value:
        """The matmul's input, viewed as its result was."""
        x = self.found.matmul.args[-2]
        for target, before, after, args in reversed(self.found.route.views):
            args = ([*args[0], len(before)],) if target is PERMUTE else args
            x = self._call(target, self._reshaped(x, (*before, self.width)), *args, shape=(*after, self.width))
            x.contiguous = False
        return self._reshaped(x, (self.count, self.width))

    def _all_tokens(self, gradient: Value) -> Value:
        """From the gradient of `_tokens` to that of the matmul's input."""
        for target, before, after, args in self.found.route.views:
            gradient, shape = self._reshaped(gradient, (*after, self.width)), (*before, self.width)
            if target is PERMUTE:
                gradient = self._call(PERMUTE, gradient, [*inverse(args[0]), len(before)], shape=shape)
                gradient.contiguous = False
            else:
                gradient = self._call(BACKWARD_OF[target], gradient, list(shape), *args, shape=shape)
        return self._reshaped(gradient, self.found.matmul.args[-2].shape)

    def _flat(self, value: Value) -> Value:
        return self._reshaped(value, (self.count,))

    def _reshaped(self, value: Value, shape: tuple[Size, ...]) -> Value:
        return value if value.shape == shape else self._call(aten.reshape.default, value, list(shape), shape=shape)

    def _call(self, target: Any, first: Value, *args: Any, shape: Any = None, dtype: Any = None) -> Value:
        result = Value(first.name, first.shape if shape is None else shape, dtype or first.dtype)
        return self.editor.call(self.at, target, (first, *args), result)
