"""Elementwise ops: every dimension is free. Which ops they are comes from torch's tags, and a list of the untagged."""

import torch

from autopar.ir.graph import Op, Value
from autopar.ir.program import Call
from autopar.ops.library import define, pin
from autopar.rules.registry import TAGGED, rule
from autopar.rules.rule import Rule, along, batched, broadcast, describe

aten = torch.ops.aten

_ACTIVATIONS = "elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logit mish native_dropout sigmoid silu"
_GRADIENTS = [
    getattr(aten, f"{name}_backward")
    for name in f"{_ACTIVATIONS} rrelu_with_noise softplus softshrink tanh threshold".split()
]
_UNTAGGED = [aten._to_copy, aten.masked_fill, aten.fill.Tensor, aten.floor_divide, aten.hardswish, aten.rsub]
_UNTAGGED += [aten.complex, aten.polar, aten._prelu_kernel, aten._prelu_kernel_backward, aten.isin.Tensor_Scalar]
_UNTAGGED += [aten._standard_gamma_grad, aten._dirichlet_grad]

# Per op, the sets of arguments in which it is linear. A gradient op is so in its first, the gradient that it is given.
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


def _summable(value: Value) -> bool:
    """Rounding the parts of a sum to integers or to eight bits is not rounding the sum."""
    return value.dtype.is_floating_point and value.dtype.itemsize > 1


def _linear(op: Op) -> list[list[int]]:
    arguments, packet = op.arguments, op.target.overloadpacket
    sets = _LINEAR.get(packet, [[next(iter(arguments))]] if packet in _GRADIENTS else [])
    if arguments.get("rounding_mode") or not _summable(op.results[0]):
        return []
    tensors = [name for name, argument in arguments.items() if isinstance(argument, Value)]
    return [
        [tensors.index(name) for name in names if name in tensors]
        for names in sets
        if all(_summable(arguments[name]) if name in tensors else arguments[name] == 0 for name in names)
        and set(names) & set(tensors)
    ]


@rule(*_UNTAGGED, *_GRADIENTS)
def pointwise(op: Op) -> Rule:
    return describe(op, [broadcast(value) for value in (*op.operands, *op.results)], linear=_linear(op))


TAGGED[torch.Tag.pointwise] = pointwise


@rule(aten.log_sigmoid_forward, aten.log_sigmoid_backward)
def _log_sigmoid(op: Op) -> Rule:
    # On CUDA its buffer is empty.
    return describe(op, [broadcast(v) if v.numel else [None] * v.ndim for v in (*op.operands, *op.results)])


@rule(aten.linalg_cross)
def _cross(op: Op) -> Rule:
    return along(op, op.arguments["dim"], linear=[[0], [1]])


def _checked(x: torch.Tensor, valid: torch.Tensor, message: str) -> torch.Tensor:
    aten._assert_async.msg(valid.all(), message)
    return x.clone()


# An assertion that has a result, and so stays in the graph, and is sharded with it.
checked = define("checked(Tensor x, Tensor valid, str message) -> Tensor", _checked, lambda x, *_: torch.empty_like(x))
rule(checked)(pointwise)


@rule(pin)
def _pin(op: Op) -> Rule:
    return batched(op, 0, local=lambda site: Call(aten.alias.default, (site.operands[0],)))
