"""The rules of routed experts. Their tokens and widths shard as a matmul's do, and along `ep` the experts as well."""

from typing import Any

from autopar.ir.graph import Op
from autopar.ops.experts import expert_lookup, expert_matmul, expert_outer, expert_sums, from_pairs, to_pairs
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, describe

_PAIRS = "(tokens k)"


@rule(to_pairs)
def _to_pairs(op: Op) -> Rule:
    (x,), k = op.operands, op.args[1]
    labels = f"tokens {'k ' * (x.ndim - 2)}width -> {_PAIRS} width"
    return describe(op, labels, whole="k", sizes={"k": k}, linear=[[0]])


@rule(from_pairs)
def _from_pairs(op: Op) -> Rule:
    _, k, summed = op.args
    labels = f"{_PAIRS} width -> tokens {'' if summed else 'k '}width"
    return describe(op, labels, whole="k", sizes={"k": k}, linear=[[0]])


def _routed(op: Op, labels: str, **options: Any) -> Rule:
    experts = op.arguments["experts"]
    sizes = dict(zip(("tokens", "k"), experts.shape))
    return describe(op, labels, whole="k expert", sizes=sizes, contiguous=["expert"], experts="expert", **options)


@rule(expert_matmul)
def _matmul(op: Op) -> Rule:
    weight = "expert out in" if op.args[3] else "expert in out"
    flops = 2 * op.operands[0].numel * op.results[0].shape[1]
    return _routed(op, f"{_PAIRS} in, tokens k, {weight} -> {_PAIRS} out", flops=flops)


@rule(expert_outer)
def _outer(op: Op) -> Rule:
    flops = 2 * op.operands[0].numel * op.operands[1].shape[1]
    return _routed(op, f"{_PAIRS} a, {_PAIRS} b, tokens k -> expert a b", flops=flops)


@rule(expert_lookup)
def _lookup(op: Op) -> Rule:
    return _routed(op, f"tokens k, expert width -> {_PAIRS} width")


@rule(expert_sums)
def _sums(op: Op) -> Rule:
    return _routed(op, f"{_PAIRS} width, tokens k -> expert width")
