"""Attention under a described mask: which keys a set of queries sees."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import Op, Value
from autopar.ops.masks import untiled_mask
from autopar.padding.known import Known
from autopar.padding.patterns import Evaluation, Node, Where
from autopar.padding.tokens import ATTENTION, TokenMap, Tokens

OF_QUERIES, OF_KEYS = ("gradient", "query", "output", "logsumexp", "rows"), ("key", "value")
_POSITIONS = 2  # the dimension


class Sight(NamedTuple):
    """For each sample, or for all. A query sees no key outside its range, and none that is not `shown`."""

    start: Tensor
    stop: Tensor
    exact: Tensor  # whether it sees all the others
    shown: Tensor


class Attention(NamedTuple):
    """One attention op, forward or backward."""

    sight: Node
    queries: Tokens
    keys: Tokens
    hides_keys: bool  # whether some key may be seen by no query
    masked: bool


def attention_of(tokens: TokenMap, known: Known, op: Op) -> Attention | None:
    """None for any other op, and for a mask that is dense or depends on what the host cannot know."""
    if op.target not in ATTENTION or tokens.context.rules[op.index] is None:
        return None
    arguments = op.arguments
    vectors, sides = tuple(arguments.get("vectors", ())), [arguments["query"], arguments["key"]]
    tensors = [x for name, x in arguments.items() if name in OF_QUERIES + OF_KEYS] + op.results
    if arguments.get("mask") or not all(x in known for x in vectors) or not all(_is_plain(tokens, x) for x in tensors):
        return None
    band = arguments.get("lowest"), 0 if arguments.get("causal") else arguments.get("highest")
    description = tuple(arguments.get("axes", ())), tuple(arguments.get("relations", ())), band
    lengths = (x.shape[_POSITIONS] for x in sides)
    sight = tokens.patterns.node(_sight, vectors, *description, arguments.get("fill", -math.inf), *lengths)
    queries, keys = map(tokens.tokens, sides)
    assert queries is not None and keys is not None
    return Attention(sight, queries, keys, bool(vectors), bool(vectors) or band != (None, None))


def _is_plain(tokens: TokenMap, x: Value) -> bool:
    found = tokens.tokens(x)
    first = tokens.alone(x, 0) if x.shape[0] != 1 else None
    return found is not None and found.axes == (first, tokens.alone(x, _POSITIONS)) and (first == 0 or x.shape[0] == 1)


def keys_seen(tokens: TokenMap, attention: Attention, queries: Node | bool, key: Value) -> Where:
    """The elements of `key` that these queries see."""
    if queries is False or not attention.masked or (queries is True and not attention.hides_keys):
        return queries is not False
    queries = tokens.by_token(True, attention.queries) if queries is True else queries
    own: Any = tokens.tokens(key)
    return tokens.patterns.make(_seen, attention.sight, queries, axes=own.axes)


def _sight(call: Evaluation, values: tuple[Value, ...], axes: Any, relations: Any, band: Any, *rest: Any) -> Sight:
    fill, queries, keys = rest[0], call.size(rest[1]), call.size(rest[2])
    vectors, band = list(map(call.read, values)), tuple(None if n is None else call.size(n) for n in band)
    shown = torch.ones(1, keys, dtype=torch.bool, device="cpu")
    mask = untiled_mask(shown, vectors, axes, relations, band, fill, torch.float32, (1, 1, queries), keys, vectors)
    start, stop, exact = mask.ranges()
    by_key = [each for each in mask.conditions if each.relation == "eq" and each.query.shape[1] == 1]
    if by_key and fill == -math.inf and not exact.all():  # padding with holes
        others = replace(
            mask, conditions=[x for x in mask.conditions if not any(x is each for each in by_key)]
        ).ranges()
        start, stop, exact = start.maximum(others.start), stop.minimum(others.stop), exact | others.exact
        shown = reduce(torch.bitwise_and, (each.key == each.query for each in by_key), shown)
    return Sight(start, stop.maximum(start), exact, shown)


def _seen(call: Evaluation, sight: Sight, queries: Tensor) -> Tensor:
    start, stop, counts = torch.broadcast_tensors(sight.start, sight.stop, queries.int())
    edges = counts.new_zeros(len(counts), sight.shown.shape[1] + 1)
    return (edges.scatter_add_(1, start, counts).scatter_add_(1, stop, -counts).cumsum(1)[:, :-1] > 0) & sight.shown
