"""Ops that make a tensor from nothing. A rank fills just its own shard, but slices a range from the full one."""

import torch

from autopar.ir.graph import Op
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, describe, numbered, resized, unshardable

aten = torch.ops.aten


@rule(aten.full.default)
def _full(op: Op) -> Rule:
    return describe(op, [numbered(op.results[0])], local=resized("size"))


rule(aten.linspace, aten.logspace)(unshardable)
