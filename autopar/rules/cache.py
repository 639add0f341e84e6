"""The key-value cache. It is sharded as the keys are, by samples and heads, but never by position."""

from autopar.ir.graph import Op
from autopar.ops.cache import POSITIONS, cache_append, cache_read
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, along, describe, numbered


@rule(cache_append)
def _append(op: Op) -> Rule:
    return along(op, POSITIONS)


@rule(cache_read)
def _read(op: Op) -> Rule:
    samples = [0, *[None] * (op.operands[0].ndim - 1)]
    return describe(op, [samples, numbered(op.results[0], without=[POSITIONS])])
