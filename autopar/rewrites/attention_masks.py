"""A mask that is made of positions and per-token vectors. Attention gets its description, and it is never built.

attention(q, k, v, (key_at <= query_at) & valid)    ->  masked_attention(q, k, v, [valid], ["true"], highest=0)
attention(q, k, v, key_at <= query_at)              ->  attention(q, k, v, causal=True)

The mask must be a conjunction. Each term limits `key position - query position`, or is a vector, or compares a vector
of the keys with one of the queries. A float mask must be zero where such a conjunction holds, and else hide the key.
"""

import math
from typing import Any, NamedTuple

import sympy
import torch

from autopar.ir import sizes
from autopar.ir.graph import Op, Value, made_by
from autopar.ops.attention import attention, attention_backward
from autopar.ops.dropout_attention import dropout_attention, dropout_attention_backward
from autopar.ops.masked_attention import masked_attention, masked_attention_backward
from autopar.rewrites.editor import Editor, plain
from autopar.rewrites.positions import DEEPEST, ZERO, Index, Positions, broadcast, kind, unviewed

aten = torch.ops.aten
_AXES = SAMPLE, HEAD, QUERY, KEY = tuple(sympy.Dummy(name, integer=True) for name in "bhqk")
# Each op that takes a dense mask, with the op that takes a description.
MASKED_OPS = {attention: masked_attention, attention_backward: masked_attention_backward}
MASKED_OPS |= {op: op for op in (dropout_attention, dropout_attention_backward)}
_NEGATED = {"le": "gt", "lt": "ge", "ge": "lt", "gt": "le", "eq": "ne", "ne": "eq"}
_SWAPPED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt", "eq": "eq"}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
HIDING = -1e30  # a fill this low leaves a weight of exactly 0, whatever the scores of a model that has not diverged


class _Limit(NamedTuple):
    """`key position - query position` is at least or at most `distance`."""

    upper: bool
    distance: Any


class _Relation(NamedTuple):
    """A condition on one vector or two, each with the letters of its dimensions."""

    name: str
    vectors: tuple[tuple[Value, str], ...]


_Terms = list[_Limit | _Relation] | None


def attention_masks(editor: Editor, op: Op) -> None:
    """The forward and the backward op each keep their results, so neither depends on the other's being rewritten."""
    mask: Any = op.arguments["mask"]
    graph = editor.graph
    if mask is None or not plain(op) or any(map(graph.data_sized, op.operands)):
        return
    reader = _Reader(dict(zip(_AXES, mask.shape)))
    terms, fill = reader.mask(mask, broadcast(mask, _AXES))
    if terms is None:
        return
    relations = [term for term in terms if isinstance(term, _Relation)]
    vectors = [pair for term in relations for pair in term.vectors]
    lower, upper = ([t.distance for t in terms if isinstance(t, _Limit) and t.upper is end] for end in (False, True))
    if any(distance.free_symbols - graph.hints.keys() for distance in (*lower, *upper)):
        return
    band = sizes.plain(sympy.Max(*lower)) if lower else None, sizes.plain(sympy.Min(*upper)) if upper else None
    description = [x for x, _ in vectors], [axes for _, axes in vectors], [term.name for term in relations], *band, fill
    for user in mask.users:  # all layers at once, so that the mask is read once
        arguments = user.arguments if user.target in MASKED_OPS else {}
        if (
            not arguments
            or arguments["mask"] is not mask
            or not plain(user)
            or any(map(graph.data_sized, user.operands))
        ):
            continue
        query, key, scale = arguments["query"], arguments["key"], arguments["scale"]
        if mask.dtype not in (torch.bool, query.dtype):
            continue
        tensors, causal = user.args[: list(arguments).index("mask")], not relations and band == (None, 0)
        if "p" not in arguments and (not terms or (causal and query.shape[2] == key.shape[2])):
            editor.replace(user, user.target, (*tensors, None, causal, scale), user.results)
        else:
            dropout = (None, arguments["p"]) if "p" in arguments else ()
            editor.replace(user, MASKED_OPS[user.target], (*tensors, *dropout, *description, scale), user.results)


def _constant(value: Any, dtype: torch.dtype) -> Any:
    """The number that fills a tensor of this dtype, or None."""
    if not isinstance(value, Value):
        return value if isinstance(value, int | float) else None
    op = made_by(unviewed(value, (ZERO,) * value.ndim)[0], aten.full.default)
    return _constant(op.args[1], dtype) if op and plain(op) and not op.operands and value.dtype == dtype else None


def _both(first: _Terms, second: _Terms) -> _Terms:
    return None if first is None or second is None else list(dict.fromkeys(first + second))


def _vector(value: Value, index: Index, *axes: sympy.Symbol) -> tuple[Value, str] | None:
    """The tensor and its letters, if it varies along the samples and `axes` alone."""
    value, index = unviewed(value, broadcast(value, index))
    if not value.ndim or not set(index) <= {ZERO, SAMPLE, *axes}:
        return None
    return value, "".join("_" if at == 0 else at.name for at in index)


class _Reader(Positions):
    """Finds terms that all hold just where a tensor's element has the `wanted` truth value. None if there are none."""

    def __init__(self, lengths: dict[sympy.Symbol, Any]) -> None:
        super().__init__(lengths)
        self._terms: dict[tuple[Value, Index, bool], _Terms] = {}

    def mask(self, mask: Value, index: Index) -> tuple[_Terms, float]:
        """The terms of a mask of any dtype, and what it adds to a hidden score."""
        if mask.dtype == torch.bool:
            return self.terms(mask, index, True, 0), -math.inf
        mask, index = unviewed(mask, index)
        op = mask.producer
        name = kind(op) if op and plain(op) else ""
        if op is None or name not in ("where", "masked_fill", "triu", "tril"):
            return None, 0.0
        if name in ("triu", "tril"):
            chosen, other, condition = _constant(op.args[0], mask.dtype), 0, None
        else:
            condition, *branches = op.args if name == "where" else (op.args[1], op.args[2], op.args[0])
            chosen, other = (_constant(branch, mask.dtype) for branch in branches)
        fill = other if chosen == 0 else chosen if other == 0 else None
        if fill is None or not (fill == -math.inf or torch.finfo(mask.dtype).min <= fill <= HIDING):
            return None, 0.0
        terms = self.terms(condition, index, chosen == 0, 0) if condition else self._triangle(op, index, False)
        return terms, float(fill)

    def terms(self, value: Value, index: Index, wanted: bool, depth: int) -> _Terms:
        value, index = unviewed(value, broadcast(value, index))
        if (key := (value, index, wanted)) not in self._terms:
            op = value.producer
            followed = op and plain(op) and value.dtype == torch.bool and depth < DEEPEST
            found = self._of_op(op, index, wanted, depth + 1) if op and followed else None
            # With one query every mask is a vector, but its terms save building it.
            takes_vector = found is None if self.lengths[QUERY] == 1 else found != []
            if takes_vector and (vector := _vector(value, index, QUERY) or _vector(value, index, KEY)):
                found = [_Relation("true" if wanted else "false", (vector,))]
            self._terms[key] = found
        return self._terms[key]

    def _of_op(self, op: Op, index: Index, wanted: bool, depth: int) -> _Terms:
        name = kind(op).removeprefix("bitwise_").removeprefix("logical_")
        if name == "full":
            return [] if self.element(op.results[0], index) == int(wanted) else None
        if name in ("not", "clone") or (name == "_to_copy" and not op.kwargs.get("device")):
            return self.terms(op.args[0], index, wanted != (name == "not"), depth)
        if name in (("and", "mul") if wanted else ("or",)) and len(op.operands) == 2:
            return _both(*(self.terms(x, index, wanted, depth) for x in op.operands))
        if name in ("tril", "triu"):
            kept, triangle = self.terms(op.args[0], index, True, depth), self._triangle(op, index, wanted)
            return _both(kept, triangle) if wanted or kept == [] else None
        if op.target is aten.index.Tensor and self.lengths[QUERY] == 1:
            return self._looked_up_as_it_is(op, index, wanted, depth)
        if name in _NEGATED and (name := name if wanted else _NEGATED[name]) != "ne":
            limits = self._compared(name, op.args[0], op.args[1], index)
            return limits if limits is not None else _related(name, op.args[0], op.args[1], index)
        return None

    def _looked_up_as_it_is(self, op: Op, index: Index, wanted: bool, depth: int) -> _Terms:
        """The terms of `table[arange(samples)[:, None], arange(keys)]` are the table's, if those are its sizes."""
        table, indices = op.args
        if len(indices) != table.ndim or any(each is None or each.dtype != torch.int64 for each in indices):
            return None
        places = tuple(self.element(each, index, depth) for each in indices)
        lengths = [1 if at == 0 else self.lengths.get(at) for at in places]
        distinct = len({at for at in places if at != 0}) == sum(at != 0 for at in places)
        return self.terms(table, places, wanted, depth) if distinct and lengths == list(table.shape) else None

    def _triangle(self, op: Op, index: Index, inside: bool) -> _Terms:
        diagonal, name = self.element(op.arguments["diagonal"]), "le" if kind(op) == "tril" else "ge"
        if diagonal is None:
            return None
        return self._limits(name if inside else _NEGATED[name], index[-1] - index[-2] - diagonal)

    def _compared(self, name: str, left: Any, right: Any, index: Index) -> _Terms:
        """A comparison of positions, or of the distance between two."""
        source, within = unviewed(left, broadcast(left, index))
        if (bound := self.element(right, index)) is None:
            return None
        if (absolute := made_by(source, aten.abs.default)) and plain(absolute) and name in ("le", "lt"):
            signed = self.element(absolute.args[0], within)
            return None if signed is None else _both(*(self._limits(name, x - bound) for x in (signed, -signed)))
        return None if (own := self.element(left, index)) is None else self._limits(name, own - bound)

    def _limits(self, name: str, difference: sympy.Expr) -> _Terms:
        """For `difference <name> 0`."""
        if name == "eq":
            return _both(self._limits("le", difference), self._limits("ge", difference))
        slack = (difference if name in ("ge", "gt") else -difference) - int(name in ("lt", "gt"))
        if self.never_negative(slack):
            return []
        limits = _Limit(True, slack + KEY - QUERY), _Limit(False, KEY - QUERY - slack)
        return [limit for limit in limits if not limit.distance.has(*_AXES)] or None


def _related(name: str, left: Any, right: Any, index: Index) -> _Terms:
    """A comparison of the keys' vector with the queries'. Floats are left out, since NaN has no place in an order."""
    if not all(isinstance(x, Value) and x.dtype in _INTEGERS and x.ndim for x in (left, right)):
        return None
    for relation, first, second in ((name, left, right), (_SWAPPED[name], right, left)):
        if (of_keys := _vector(first, index, KEY)) and (of_queries := _vector(second, index, QUERY)):
            return [_Relation(relation, (of_keys, of_queries))]
    return None
