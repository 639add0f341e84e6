"""Finds the sequence, which `cp` shards: the positions of attention, and whatever else a weight is shared along.

    attention(q[batch, heads, 512, 64], k[batch, heads, 77, 64], ...)       512 and 77 are sequences
    mm(x[batch * 511, width], weight)                                       and so is 511

A model may have several, as an encoder and a decoder do. Here a sequence is a family of factors.
"""

from collections.abc import Callable
from typing import NamedTuple

from autopar.ir.graph import Graph, Op, Value
from autopar.ops.cache import POSITIONS, cache_append, cache_read
from autopar.rules.rule import Rule

Families = Callable[[Value, int], list[int]]  # of one dimension of a value, outermost first


class Sequences(NamedTuple):
    families: frozenset[int] = frozenset()
    ordered: frozenset[int] = frozenset()  # those whose positions differ in what they attend to, and so in cost


def find_sequences(
    graph: Graph, rules: list[Rule | None], families: Families, samples: set[int], merit: Callable[[int], object]
) -> Sequences:
    """`samples` are the batch's families. Of several that could be a matmul's sequence, `merit` picks one."""
    found, ordered = set[int](), set[int]()
    matmuls: list[set[int]] = []
    per_input = set(graph.inputs.values())
    for op, rule in zip(graph.ops, rules):
        if op.backward or per_input.isdisjoint(op.operands):
            continue
        per_input.update(op.results)
        if rule and rule.positions:
            queries, keys = (_leading(op, rule, label, families) - samples for label in rule.positions[:2])
            found |= queries | keys
            ordered |= queries if rule.positions.ordered else set()
        elif rule and rule.contraction and (weights := [value for value in op.operands if value not in per_input]):
            matmuls.append(_shared_along(op, rule, weights, families) - samples)
    # What stands beside a sequence in one matmul, as the choices of a question do, is no sequence in another.
    beside: set[int] = set()
    for candidates in matmuls:
        if found.isdisjoint(candidates) and candidates - beside:
            found.add(max(sorted(candidates - beside), key=merit))  # type: ignore[arg-type]
        beside |= candidates
    # Every rank holds all positions of a key-value cache, so sharding them for one token would only add collectives.
    cached = (op.results[0] for op in graph.ops if op.target in (cache_append, cache_read))
    found -= {family for value in cached for family in families(value, value.ndim + POSITIONS)}
    return Sequences(frozenset(found), frozenset(ordered))


def _leading(op: Op, rule: Rule, label: object, families: Families) -> set[int]:
    """The outermost family of the dimension with that label."""
    dims = ((x, dim) for x, labels in zip(op.operands, rule.tensors) for dim, own in enumerate(labels) if label in own)
    return next((set(families(*pair)[:1]) for pair in dims), set())


def _shared_along(op: Op, rule: Rule, weights: list[Value], families: Families) -> set[int]:
    """The families of the op's result that may be sharded, and that its weights lack."""
    labels = enumerate(rule.tensors[len(op.operands)])
    kept = {family for dim, own in labels if rule.whole.isdisjoint(own) for family in families(op.results[0], dim)}
    return kept - {family for weight in weights for dim in range(weight.ndim) for family in families(weight, dim)}
