"""Matrix products. Cutting the contracted label leaves a partial sum, to which a bias is added once."""

import torch

from autopar.ir.graph import Op
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, describe

aten = torch.ops.aten

_PRODUCTS = {
    aten.mm: "m k, k n -> m n",
    aten.bmm: "b m k, b k n -> b m n",
    aten.mv: "m k, k -> m",
    aten.dot: "k, k ->",
}
_WITH_BIAS = {aten.addmm: aten.mm, aten.baddbmm: aten.bmm, aten.addmv: aten.mv}


@rule(*_PRODUCTS)
def _product(op: Op) -> Rule:
    return describe(op, _PRODUCTS[op.target.overloadpacket], linear=[[0], [1]], contraction=True)


@rule(*_WITH_BIAS)
def _product_with_bias(op: Op) -> Rule:
    labels = _PRODUCTS[_WITH_BIAS[op.target.overloadpacket]]
    result = labels.split("->")[1].split()
    bias = " ".join(result[len(result) - op.operands[0].ndim :])
    return describe(op, f"{bias}, {labels}", addends=[0], linear=[[0, 1], [0, 2]], contraction=True)
