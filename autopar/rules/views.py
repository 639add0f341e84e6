"""Reshapes, permutations and broadcasts. A reshape only regroups factors:

[batch * sequence, heads * width] -> [batch, sequence, heads, width]      is      (a b) (c d) -> a b c d
"""

from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ir.layout import Size
from autopar.ir.program import Call
from autopar.ir.sizes import common, divide, plain
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, along, batched, broadcast, describe, dropping, numbered, resized, unshardable

aten = torch.ops.aten


def regroup(before: tuple[Size, ...], after: tuple[Size, ...]) -> tuple[list[Any], dict[Any, Size], list[int]]:
    """Labels for two shapes of equal size, their sizes, and those that only one shape has."""
    labels: list[Any] = [[[] for _ in before], [[] for _ in after]]
    rest = [[[dim, size] for dim, size in enumerate(shape) if size != 1] for shape in (before, after)]
    sizes: dict[Any, Size] = {}
    unshared: list[int] = []

    def consume(sides: tuple[int, ...], size: Size) -> None:
        for side in sides:
            head = rest[side][0]
            labels[side][head[0]].append(len(sizes))
            head[1] = divide(head[1], size)
            if head[1] == 1:
                rest[side].pop(0)
        if len(sides) == 1:
            unshared.append(len(sizes))
        sizes[len(sizes)] = size

    while rest[0] or rest[1]:
        if rest[0] and rest[1] and (shared := common(rest[0][0][1], rest[1][0][1])) != 1:
            consume((0, 1), shared)
            continue
        # The two disagree here, as 2 x 3 and 3 x 2 do. Pass over both until they have covered the same elements.
        covered: list[Size] = [1, 1]
        while covered[0] == 1 or covered[0] != covered[1]:
            side = 0 if divide(covered[0], covered[1]) is None or covered[0] == 1 else 1
            side = side if rest[side] else 1 - side
            if not rest[side]:
                break
            covered[side] = plain(covered[side] * rest[side][0][1])
            consume((side,), rest[side][0][1])
    return labels, sizes, unshared


@rule(aten.reshape)
def _reshape(op: Op) -> Rule:
    before, after = op.operands[0], op.results[0]
    if before.numel == 0:
        return describe(op, [[None] * before.ndim, [None] * after.ndim])
    labels, sizes, unshared = regroup(before.shape, after.shape)
    return describe(op, labels, sizes=sizes, whole=unshared, linear=[[0]], local=resized("shape"))


@rule(aten.permute)
def _permute(op: Op) -> Rule:
    x = op.operands[0]
    return describe(op, [numbered(x), [dim % x.ndim for dim in op.args[1]]], linear=[[0]])


@rule(aten.expand)
def _expand(op: Op) -> Rule:
    return describe(op, [broadcast(op.operands[0]), broadcast(op.results[0])], linear=[[0]], local=resized("size"))


@rule(aten.select.int)
def _select(op: Op) -> Rule:
    return describe(op, dropping(op, op.args[1]), linear=[[0]])


@rule(aten.select_backward)
def _select_backward(op: Op) -> Rule:
    return describe(op, dropping(op, op.args[2]), linear=[[0]], local=resized("input_sizes"))


@rule(aten.flip, aten.rot90)
def _flip(op: Op) -> Rule:
    return along(op, op.arguments["dims"], linear=[[0]])


@rule(aten.roll)
def _roll(op: Op) -> Rule:
    return along(op, op.arguments["dims"] or range(op.operands[0].ndim), linear=[[0]])


@rule(aten.tril, aten.triu)
def _triangle(op: Op) -> Rule:
    return batched(op, 2, linear=[[0]])


@rule(aten.diagonal.default, aten.diagonal_backward, aten.diagonal_scatter, aten.diag_embed)
def _diagonal(op: Op) -> Rule:
    values, arguments = (*op.operands, *op.results), op.arguments
    square = numbered(max(values, key=lambda value: value.ndim), without=[arguments["dim1"], arguments["dim2"]])
    diagonal = [*(label for label in square if label is not None), None]
    labels = [square if value.ndim == len(square) else diagonal for value in values]
    local = resized("input_sizes") if "input_sizes" in arguments else Site.packed if op.operands[1:] else None
    return describe(op, labels, linear=[range(len(op.operands))], local=local)


@rule(aten.unfold)
def _unfold(op: Op) -> Rule:
    labels = numbered(op.operands[0], without=[op.args[1]])
    return describe(op, [labels, [*labels, None]], linear=[[0]])


@rule(aten.unfold_backward)
def _unfold_backward(op: Op) -> Rule:
    labels = numbered(op.results[0], without=[op.args[2]])
    windows = [*labels, None][: op.operands[0].ndim]
    return describe(op, [windows, labels], linear=[[0]], local=resized("input_sizes"))


def reinterpret(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """The same bytes as another type, or as complex numbers. A copy has the alignment that a local tensor may lack."""
    x = x.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(x) if dtype is None else x.view(dtype)


@rule(aten.view.dtype, aten.view_as_complex)
def _reinterpret(op: Op) -> Rule:
    (x,), (result,), dtype = op.operands, op.results, op.arguments.get("dtype")
    if x.dtype.itemsize == result.dtype.itemsize:
        return batched(op, 0)
    return batched(op, [1, 1 if dtype else 0], local=lambda site: Call(reinterpret, (site.operands[0], dtype)))


@rule(aten.view_as_real)
def _view_as_real(op: Op) -> Rule:
    return batched(op, [0, 1])


@rule(aten._conj, aten._neg_view)
def _lazy_sign(op: Op) -> Rule:
    """These set a flag on a view, which the copy that would have resolved it no longer does."""
    if not op.operands:  # a Python number
        return unshardable(op)
    eager = aten.conj_physical.default if op.target is aten._conj.default else aten.neg.default
    return batched(op, 0, local=lambda site: Call(eager, (site.operands[0],)))
