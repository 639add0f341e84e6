"""Keys and values that are repeated for each query head of their group. Attention can read them as they were.

attention(q, reshape(expand(k)), reshape(expand(v)))    ->  attention(q, k, v)
sum(reshape(gradient of the repeated k))                ->  gradient of k

That saves both copies, and the backward pass keeps the small tensors.
"""

import torch

from autopar.ir.graph import Op, Value, made_by
from autopar.ops.attention import attention_backward
from autopar.rewrites.editor import Editor, like, plain

aten = torch.ops.aten


def grouped_queries(editor: Editor, op: Op) -> None:
    repeated = op.args[1:3]
    backwards = [user for user in repeated[0].users if user.target is attention_backward and user.args[2:4] == repeated]
    expands = [_expand(editor, value, [op, *backwards]) for value in repeated]
    if (
        not (expands[0] and expands[1])
        or repeated[0] is repeated[1]
        or op.args[0] in repeated
        or op.args[3] in repeated
    ):
        return
    batch, heads, _, length, width = spread = expands[0].results[0].shape
    sums = [[_sum(editor, gradient, spread) for gradient in each.results[1:]] for each in backwards]
    summed = all(
        total or not editor.users(x) for each, row in zip(backwards, sums) for x, total in zip(each.results[1:], row)
    )
    if expands[1].results[0].shape != spread or not summed or not plain(op, *backwards):
        return
    shape = (batch, heads, length, width)
    small = [like(value, value.name, shape) for value in repeated]
    for value, expand, new in zip(repeated, (expands[0], expands[1]), small):
        editor.replace(value.producer, aten.reshape.default, (expand.operands[0], list(shape)), [new])
    editor.replace(op, op.target, (op.args[0], *small, *op.args[3:]), op.results)
    for backward, row in zip(backwards, sums):
        gradients = [like(old, old.name, shape) for old in backward.results[1:]]
        arguments = (*backward.args[:2], *small, *backward.args[4:])
        editor.replace(backward, backward.target, arguments, [backward.results[0], *gradients])
        editor.graph.gradient_of.update(zip(gradients, small))
        for gradient, total in zip(gradients, row):
            gradient.contiguous = False  # its heads lie within its positions
            if total:
                editor.replace(total, aten.reshape.default, (gradient, list(total.results[0].shape)), total.results)


def _expand(editor: Editor, value: Value, readers: list[Op]) -> Op | None:
    """The op that repeats each head of a tensor several times in a row, if that is how `value` comes about."""
    reshape = made_by(value, aten.reshape.default)
    expand = reshape and made_by(reshape.operands[0], aten.expand.default)
    if not (reshape and expand and expand.results[0].ndim == 5 and plain(reshape, expand)):
        return None
    batch, heads, group, *rest = expand.results[0].shape
    shapes = expand.operands[0].shape, value.shape
    fits = shapes == ((batch, heads, 1, *rest), (batch, heads * group, *rest))
    return expand if fits and set(editor.users(value)) <= set(readers) else None


def _sum(editor: Editor, gradient: Value, spread: tuple[int, ...]) -> Op | None:
    """The op that adds up each group's gradients, if nothing else reads them."""
    for target in (aten.reshape.default, aten.sum.dim_IntList):
        users = editor.users(gradient)
        if len(users) != 1 or not (op := users[0]) or op.target is not target or not plain(op):
            return None
        before, gradient = gradient, op.results[0]
    return op if before.shape == spread and list(op.args[1]) == [2] and gradient.dtype == before.dtype else None  # type: ignore[union-attr]
