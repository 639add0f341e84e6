"""Softmax and layer normalisation: the normalised dimensions stay whole."""

import torch

from autopar.ir.graph import Op
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, broadcast, describe, numbered

aten = torch.ops.aten


@rule(
    aten._softmax, aten._safe_softmax, aten._log_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data
)
def _softmax(op: Op) -> Rule:
    labels = [numbered(value, without=[op.arguments["dim"]]) for value in (*op.operands, *op.results)]
    return describe(op, labels, linear=[[0]] if len(op.operands) == 2 else [])


@rule(aten.native_layer_norm, aten.native_layer_norm_backward)
def _layer_norm(op: Op) -> Rule:
    normalised = range(-len(op.arguments["normalized_shape"]), 0)
    linear = [[0]] if op.target is aten.native_layer_norm_backward.default else []
    return describe(op, [broadcast(value) for value in (*op.operands, *op.results)], whole=normalised, linear=linear)
