"""Matmuls. Sharding the contracted label leaves a partial sum, to which a bias is added once."""

import torch

from autopar.ir.graph import Op
from autopar.ops.experts import grouped_matmul
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, calling, describe

aten = torch.ops.aten

_MATMULS = {
    aten.mm: "m k, k n -> m n",
    aten.bmm: "b m k, b k n -> b m n",
    aten.mv: "m k, k -> m",
    aten.dot: "k, k ->",
    aten.vdot: "k, k ->",
}
_WITH_BIAS = {aten.addmm: aten.mm, aten.baddbmm: aten.bmm, aten.addmv: aten.mv}


@rule(*_MATMULS)
def _matmul(op: Op) -> Rule:
    return describe(op, _MATMULS[op.target.overloadpacket], linear=[[0], [1]], contraction=True)


@rule(*_WITH_BIAS)
def _matmul_with_bias(op: Op) -> Rule:
    labels = _MATMULS[_WITH_BIAS[op.target.overloadpacket]]
    result = labels.split("->")[1].split()
    bias = " ".join(result[len(result) - op.operands[0].ndim :])
    return describe(op, f"{bias}, {labels}", addends=[0], linear=[[0, 1], [0, 2]], contraction=True)


# By the operands' numbers of dimensions. The dimension that the offsets divide into groups stays replicated.
_GROUPED = {
    (2, 3): ("m k, g k n, g -> m n", "m g"),
    (3, 2): ("g m k, k n, g -> m n", "n g"),
    (2, 2): ("m k, k n, g -> g m n", "k g"),
    (3, 3): ("g m k, g k n -> g m n", ""),
}


@rule(aten._grouped_mm)
def _grouped(op: Op) -> Rule:
    left, right = op.operands[:2]
    labels, whole = _GROUPED[left.ndim, right.ndim]
    flops = 2 * left.shape[-2] * left.shape[-1] * right.shape[-1] * (1 if whole else left.shape[0])
    return describe(op, labels, whole=whole, linear=[[0], [1]], local=calling(grouped_matmul), flops=flops)


@rule("transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")
def _grouped_in_a_loop(op: Op) -> Rule:
    """What that library runs for the types that torch's grouped matmul cannot be traced in."""
    labels, whole = _GROUPED[2, 3]
    if len(op.results) == 2:
        labels = "m k, g k n, g, m n -> m k, g k n"
    flops = 2 * len(op.results) * op.operands[0].numel * op.operands[1].shape[-1]
    return describe(op, labels, whole=whole, flops=flops)
