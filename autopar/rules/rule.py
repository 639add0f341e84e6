"""What a rule is: the labels that an op's operands and results share, as in einsum.

    describe(op, "m k, k n -> m n", linear=[[0], [1]])

Cutting a label cuts every tensor that has it. A result that lacks the label comes out partial, and a label in `whole`
is never cut. In the text, `...` stands for broadcast leading dimensions, `(a b)` for one dimension made of two labels,
and `_` for a dimension that stays whole.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autopar.errors import PlanError
from autopar.ir.graph import Op, Value
from autopar.ir.layout import PARTIAL, Size
from autopar.ir.program import Call, Local
from autopar.ir.sizes import divide

Label = Hashable
Labels = tuple[tuple[Label, ...], ...]  # per dimension of one tensor


class Site(NamedTuple):
    """An op as one rank sees it: `Local`s stand where its tensors did."""

    op: Op
    arguments: dict[str, Any]
    operands: list[Local]
    results: list[Local]

    def call(self, **changes: Any) -> Call:
        """The op itself, with some arguments changed."""
        arguments, schema = self.arguments | changes, self.op.target._schema.arguments
        count = max(
            [len(self.op.args), *(i + 1 for i, a in enumerate(schema) if a.name in changes and not a.kwarg_only)]
        )
        named = [a.name for a in schema[count:] if a.name in self.op.kwargs or a.name in changes]
        return Call(self.op.target, tuple(arguments[a.name] for a in schema[:count]), {n: arguments[n] for n in named})


class Sections(NamedTuple):
    """One label's dimension holds other labels' dimensions end to end, each from `start` to `stop`."""

    whole: Label
    pieces: tuple[tuple[Size, Size, Label], ...]


@dataclass(frozen=True, eq=False)
class Rule:
    tensors: tuple[Labels, ...]  # the operands, then the results
    sizes: Mapping[Label, Size]
    whole: frozenset[Label]
    reduction: int  # how the partial results combine
    linear: tuple[tuple[int, ...], ...]  # sets of operands in which the op is linear, so that partial sums pass through
    addends: tuple[int, ...]  # operands that are added to the first result, and so are partial where it is
    contiguous: frozenset[Label]  # labels that may be cut only so that each rank holds one range
    sections: Sections | None
    local: Callable[[Site], Call] | None  # what a rank runs, if not the op as it stands
    contraction: bool  # its work is the product of its labels' sizes


def describe(
    op: Op,
    labels: str | Sequence[Sequence[Any]],
    *,
    whole: str | Iterable[Label] = (),
    sizes: Mapping[Label, Size] | None = None,
    reduction: int = PARTIAL,
    linear: Iterable[Iterable[int]] = (),
    addends: Iterable[int] = (),
    contiguous: Iterable[Label] = (),
    sections: Sections | None = None,
    local: Callable[[Site], Call] | None = None,
    contraction: bool = False,
) -> Rule:
    """The rule of `op`. `labels` is text, or per tensor a list with a label, a list of them, or None a dimension.

    A dimension of size 1 is broadcast, whatever its label.
    """
    values = [*op.operands, *op.results]
    tensors = _parse(labels, op) if isinstance(labels, str) else labels
    if [len(dims) for dims in tensors] != [value.ndim for value in values]:
        raise PlanError(f"The rule {labels!r} does not fit {op.name}, whose tensors are {[v.shape for v in values]}.")
    known = dict(sizes or {})
    fixed = set(whole.split() if isinstance(whole, str) else whole)
    named = [
        [_dimension(label, size, (position, dim), fixed) for dim, (label, size) in enumerate(zip(dims, value.shape))]
        for position, (dims, value) in enumerate(zip(tensors, values))
    ]
    dimensions = [(dim, size) for dims, value in zip(named, values) for dim, size in zip(dims, value.shape) if dim]
    for dim, size in sorted(dimensions, key=lambda pair: len(pair[0])):
        rest, unknown = size, [label for label in dim if label not in known]
        for label in dim:
            rest = rest and divide(rest, known.get(label, 1))
        if rest is None or len(unknown) > 1 or (not unknown and rest != 1):
            raise PlanError(f"The rule {labels!r} for {op.name} gives {dim} sizes that differ or are not known.")
        known.update(dict.fromkeys(unknown, rest))
    return Rule(
        tuple(tuple(tuple(label for label in dim if known[label] != 1) for dim in dims) for dims in named),
        known,
        frozenset(fixed),
        reduction,
        tuple(map(tuple, linear)),
        tuple(addends),
        frozenset(contiguous),
        sections,
        local,
        contraction,
    )


def _dimension(label: Any, size: Size, key: tuple[int, int], whole: set[Label]) -> tuple[Label, ...]:
    if size == 1:
        return ()
    if label is None or size == 0:
        whole.update([("whole", key), *(label if isinstance(label, list) else [label])])
        return (("whole", key),)
    return tuple(label) if isinstance(label, list) else (label,)


def _parse(text: str, op: Op) -> list[list[Any]]:
    operands, _, results = text.partition("->")
    terms = [*(operands.split(",") if op.operands else []), *results.split(",")]
    values = [*op.operands, *op.results]
    if len(terms) != len(values):
        raise PlanError(f"The rule {text!r} names {len(terms)} tensors, but {op.name} has {len(values)}.")
    tensors = []
    for term, value in zip(terms, values):
        tokens = re.findall(r"\([^)]*\)|[^\s()]+", term)
        dims: list[Any] = []
        for token in tokens:
            if token == "...":
                dims += range(len(tokens) - 1 - value.ndim, 0)
            else:
                dims.append(token[1:-1].split() if token[0] == "(" else None if token == "_" else token)
        tensors.append(dims)
    return tensors


def broadcast(value: Value) -> list[Any]:
    """Labels that line a tensor's dimensions up with others' from the right."""
    return list(range(-value.ndim, 0))


def numbered(value: Value, without: Iterable[int] = ()) -> list[Any]:
    """Each dimension labelled by its index, except those in `without`, which stay whole."""
    skipped = {dim % max(value.ndim, 1) for dim in without}
    return [None if dim in skipped else dim for dim in range(value.ndim)]


def resized(argument: str) -> Callable[[Site], Call]:
    """The local form of an op that is told its result's shape."""
    return lambda site: site.call(**{argument: site.results[0].shape})
