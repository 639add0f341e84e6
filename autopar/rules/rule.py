"""What a rule is: the labels that an op's operands and results share, as in einsum.

    describe(op, "m k, k n -> m n", linear=[[0], [1]])

Sharding a label shards every tensor that has it. A result that lacks the label comes out partial, and a label in
`whole` is never sharded. In the text, `...` stands for broadcast leading dimensions, `(a b)` for one dimension made of
two labels, and `_` for a dimension that stays replicated.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from autopar.errors import PlanError
from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.graph import Op, Value, substitute
from autopar.ir.layout import PARTIAL, Axis, Layout, Size
from autopar.ir.program import Call, Local, Query
from autopar.ir.sizes import divide, plain

Label = Hashable
Labels = tuple[tuple[Label, ...], ...]  # per dimension of one tensor


class Misfit(PlanError):
    """A rule's labels do not match the shapes of an op's tensors."""


class Emitter(Protocol):
    """How an algorithm adds its instructions."""

    axes: tuple[Axis, ...]

    def compute(
        self, call: Call, *like: Local, kernel: Any = None, arithmetic: float = 0.0, inner: Any = None
    ) -> list[Local]:
        """New tensors, shaped and laid out as `like`. The other arguments say what it costs, as in `Compute`."""

    def reshard(self, local: Local, layout: Layout) -> Local: ...

    def once(self, key: Hashable, make: Callable[[], Local]) -> Local:
        """What `make` emits, unless an earlier op of this program, or of its forward pass, has made it under `key`."""


class Site(NamedTuple):
    """An op as one rank sees it: `Local`s stand where its tensors did."""

    op: Op
    arguments: dict[str, Any]
    operands: list[Local]
    results: list[Local]
    emit: "Emitter"

    def call(self, **changes: Any) -> Call:
        """The op itself, with some arguments changed."""
        arguments = self.arguments | changes
        names, count = list(arguments), len(self.op.args)
        named = {name: arguments[name] for name in names[count:] if name in self.op.kwargs or name in changes}
        return Call(self.op.target, tuple(arguments[name] for name in names[:count]), named)

    def packed(self, **changes: Any) -> Call:
        """As `call`, for a kernel that takes only contiguous tensors: local ones need not have the traced strides.

        `slice_scatter` and its kin need it too. They keep their operand's strides, even if its elements overlap.
        """
        call = self.call(**changes)
        args, kwargs = substitute((call.args, call.kwargs), Local, lambda x: Call(torch.Tensor.contiguous, (x,)))
        return Call(call.target, args, kwargs)


# Emits an op's instructions, collectives included, and returns its results; or None if it does not suit the layouts.
Algorithm = Callable[[Site], Sequence[Local] | None]


class Sections(NamedTuple):
    """One label's dimension holds other labels' dimensions end to end, each from `start` to `stop`."""

    whole: Label
    pieces: tuple[tuple[Size, Size, Label], ...]


class Positions(NamedTuple):
    """The labels of an attention's two sequences. Where they differ, its algorithms can take both sharded at once."""

    queries: Label
    keys: Label
    ordered: bool  # whether what a query sees depends on its position, as under a causal mask


@dataclass(frozen=True, eq=False)
class Rule:
    tensors: tuple[Labels, ...]  # the operands, then the results
    sizes: Mapping[Label, Size]
    whole: frozenset[Label]
    reduction: int  # how the partial results combine
    reduced: tuple[int, ...]  # results that the algorithms reduce themselves, and so are never partial
    linear: tuple[tuple[int, ...], ...]  # sets of operands in which the op is linear, so that partial sums pass through
    addends: tuple[int, ...]  # operands that are added to the first result, and so are partial where it is
    contiguous: frozenset[Label]  # labels that may be sharded only so that each rank holds one range
    sections: Sections | None
    positions: Positions | None
    experts: Label | None  # the label that `ep` alone may shard
    local: Callable[[Site], Call] | None  # what a rank runs, if not the op as it stands
    algorithms: tuple[Algorithm, ...]  # if any suits the layouts, the cheapest of those runs instead
    flops: Size  # of the unsharded op; 0 where moving its tensors takes longer than its arithmetic

    @property
    def contraction(self) -> bool:
        return self.flops != 0


def describe(
    op: Op,
    labels: str | Sequence[Sequence[Any]],
    *,
    whole: str | Iterable[Label] = (),
    sizes: Mapping[Any, Size] | None = None,
    reduction: int | None = PARTIAL,
    reduced: Iterable[int] = (),
    linear: Iterable[Iterable[int]] = (),
    addends: Iterable[int] = (),
    contiguous: Iterable[Label] = (),
    sections: Sections | None = None,
    positions: Positions | None = None,
    experts: Label | None = None,
    local: Callable[[Site], Call] | None = None,
    algorithms: Iterable[Algorithm] = (),
    contraction: bool = False,
    flops: Size = 0,
) -> Rule:
    """The rule of `op`. `labels` is text, or per tensor a list with a label, a list of them, or None a dimension.

    A dimension of size 1 is broadcast, whatever its label. With no `reduction`, a label that some result lacks stays
    replicated. A `contraction` does a multiplication and an addition for each combination of its labels.
    """
    values = [*op.operands, *op.results]
    tensors = _parse(labels, op) if isinstance(labels, str) else labels
    if [len(dims) for dims in tensors] != [value.ndim for value in values]:
        raise Misfit(f"The rule {labels!r} does not fit {_shapes(op)}. Give each dimension one label, or use `...`.")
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
            raise Misfit(
                f"The rule {labels!r} does not fit {_shapes(op)}: the sizes of {' '.join(map(str, dim))!r} differ or "
                "are not known. Write `_` for a dimension that shares nothing, and give sizes= for a product."
            )
        known.update(dict.fromkeys(unknown, rest))
    if reduction is None:
        for dims, result in zip(named[len(op.operands) :], op.results):
            fixed |= known.keys() - {label for dim in dims for label in dim} if result.numel != 0 else set()
    return Rule(
        tuple(tuple(tuple(label for label in dim if known[label] != 1) for dim in dims) for dims in named),
        known,
        frozenset(fixed),
        reduction or PARTIAL,
        tuple(reduced),
        tuple(map(tuple, linear)),
        tuple(addends),
        frozenset(contiguous),
        sections,
        positions,
        experts,
        local,
        tuple(algorithms),
        plain(2 * math.prod(known.values()) if contraction else flops),
    )


def _shapes(op: Op) -> str:
    return f"{op.name} in {op.where}, from {[v.shape for v in op.operands]} to {[v.shape for v in op.results]}"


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
        raise Misfit(f"The rule {text!r} names {len(terms)} tensors, but there are {len(values)}: {_shapes(op)}.")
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
    """Each dimension labelled by its index, except those in `without`, which stay replicated."""
    skipped = {dim % max(value.ndim, 1) for dim in without}
    return [None if dim in skipped else dim for dim in range(value.ndim)]


def dropping(op: Op, dim: int) -> list[list[Any]]:
    """The labels of an op such as `select` or `stack`: its largest tensors have `dim`, and the others lack it."""
    values = (*op.operands, *op.results)
    labels = numbered(max(values, key=lambda value: value.ndim), without=[dim])
    rest = [label for label in labels if label is not None]
    return [labels if value.ndim == len(labels) else rest for value in values]


def resized(argument: str) -> Callable[[Site], Call]:
    """The local form of an op that is told its result's shape."""
    return lambda site: site.call(**{argument: site.results[0].shape})


def calling(function: Callable[..., Any]) -> Callable[[Site], Call]:
    """The local form that gives the op's arguments to `function` instead."""
    return lambda site: Call(function, tuple(site.arguments.values()))


def unshardable(op: Op) -> Rule:
    """The rule of an op in which every element of the result may depend on every element of the operands."""
    return describe(op, [[None] * value.ndim for value in (*op.operands, *op.results)])


def along(op: Op, dims: int | Iterable[int], **options: Any) -> Rule:
    """The rule of an op that works along `dims` of tensors that agree in their other dimensions."""
    dims = [dims] if isinstance(dims, int) else list(dims)
    return describe(op, [numbered(value, dims) for value in (*op.operands, *op.results)], reduction=None, **options)


def batched(op: Op, cores: int | Sequence[int], **options: Any) -> Rule:
    """The rule of an op that works on each tensor's last `cores` dimensions, and broadcasts over the rest."""
    values = [*op.operands, *op.results]
    counts = [cores] * len(values) if isinstance(cores, int) else cores
    labels = [[*range(core - v.ndim, 0), *[None] * min(core, v.ndim)] for v, core in zip(values, counts)]
    return describe(op, labels, reduction=None, **options)


def ratio(part: Local, dim: int, divisor: Local | Size = 1, other_dim: int = 0) -> Query:
    """A dimension's local length, over a number or over the local length of another tensor's `other_dim`."""
    below = (divisor.dims, divisor.layout, other_dim) if isinstance(divisor, Local) else divisor
    return Query(_quotient, ((part.dims, part.layout, dim), below))


def _quotient(grid: Grid, above: Any, below: Any, at: Coordinates) -> int:
    first, second = (
        grid.local_shape(size[0], size[1], at)[size[2]] if isinstance(size, tuple) else grid.evaluate(size)
        for size in (above, below)
    )
    return first // max(second, 1)
