"""Reshapes, permutations and broadcasts. A reshape only regroups factors:

[batch * sequence, heads * width] -> [batch, sequence, heads, width]      is      (a b) (c d) -> a b c d
"""

from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ir.layout import Size
from autopar.ir.sizes import common, divide, plain
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, broadcast, describe, numbered, resized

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
    labels = numbered(op.operands[0], without=[op.args[1]])
    return describe(op, [labels, [label for label in labels if label is not None]], linear=[[0]])


@rule(aten.select_backward)
def _select_backward(op: Op) -> Rule:
    labels = numbered(op.results[0], without=[op.args[2]])
    kept = [label for label in labels if label is not None]
    return describe(op, [kept, labels], linear=[[0]], local=resized("input_sizes"))
