"""Elementwise ops: every dimension is free. Which ops they are comes from torch's tags."""

import torch

from autopar.ir.graph import Op, Value
from autopar.ir.program import Call
from autopar.rules.operators import pin
from autopar.rules.registry import TAGGED, rule
from autopar.rules.rule import Rule, broadcast, describe

aten = torch.ops.aten

# Per op, the sets of arguments in which it is linear.
_LINEAR: dict[object, list[list[str]]] = {
    aten.add: [["self", "other"]],
    aten.sub: [["self", "other"]],
    aten.rsub: [["self", "other"]],
    aten.mul: [["self"], ["other"]],
    aten.div: [["self"]],
    aten.neg: [["self"]],
    aten.clone: [["self"]],
    aten._to_copy: [["self"]],
    aten.where: [["self", "other"]],
    aten.masked_fill: [["self", "value"]],
}


def _linear(op: Op) -> list[list[int]]:
    arguments = op.arguments
    name = op.target.overloadpacket.__name__
    sets = _LINEAR.get(op.target.overloadpacket, [[next(iter(arguments))]] if name.endswith("_backward") else [])
    if arguments.get("rounding_mode") or not op.results[0].dtype.is_floating_point:
        return []
    tensors = [name for name, argument in arguments.items() if isinstance(argument, Value)]
    return [
        [tensors.index(name) for name in names if name in tensors]
        for names in sets
        if all(name in tensors or arguments[name] == 0 for name in names) and set(names) & set(tensors)
    ]


@rule(aten._to_copy, aten.masked_fill, aten.gelu_backward, aten.native_dropout_backward)
def pointwise(op: Op) -> Rule | None:
    if torch.Tag.nondeterministic_seeded in op.target.tags:
        return None
    return describe(op, [broadcast(value) for value in (*op.operands, *op.results)], linear=_linear(op))


TAGGED[torch.Tag.pointwise] = pointwise


@rule(pin)
def _pin(op: Op) -> Rule:
    return describe(op, "... -> ...", local=lambda site: Call(aten.alias.default, (site.operands[0],)))
