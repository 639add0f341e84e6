"""What instructions are made of: local tensors, and places in a step. They are the same for every rank of a stage.

Whatever differs between ranks, micro-batches or calls (a local shape, an offset) is a `Query`, answered at emission.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from autopar.ir.geometry import Coordinates, Grid, Runs
from autopar.ir.graph import Value
from autopar.ir.layout import REPLICATED, Dims, Layout, Size, factors_of, sharding_axes

if TYPE_CHECKING:
    from autopar.ir.instructions import Instruction


class Section(enum.IntEnum):
    """The programs of a step, in order. The middle three run once a stage and micro-batch, the rest once a rank."""

    BEFORE = 0  # reductions over the whole batch that depend on the inputs alone
    FORWARD = 1
    BACKWARD = 2
    WEIGHT = 3  # the weight gradients, when the schedule splits them off
    COLLECT = 4  # the loss, metrics, outputs and buffers, in full
    FINISH = 5  # what the gradients need of all micro-batches together


LOOP = (Section.FORWARD, Section.BACKWARD, Section.WEIGHT)


class Place(NamedTuple):
    section: Section
    stage: int  # outside the loop, the pipeline rank, or EVERYWHERE


EVERYWHERE = -1


@dataclass(eq=False, slots=True, repr=False)
class Local:
    """One rank's part of a value, in one layout."""

    value: Value
    dims: Dims
    layout: Layout
    dtype: Any
    producer: "Instruction | None" = None  # None for what the executor feeds

    def __repr__(self) -> str:
        return f"%{self.value.name}{list(self.layout)}"

    def is_sharded(self, dim: int) -> bool:
        return self.instead(dim, REPLICATED) != self.layout

    def instead(self, dim: int, placement: int, others: Layout | None = None) -> Layout:
        """Its layout, or `others`, with `placement` along each axis that shards its dimension `dim`."""
        factors, dim = factors_of(self.dims), dim % len(self.dims)
        pairs = zip(self.layout, others or self.layout)
        return tuple([placement if own >= 0 and factors[own][0] == dim else other for own, other in pairs])

    def laid_out(self, layout: Layout) -> "Local":
        return Local(self.value, self.dims, layout, self.dtype)

    @property
    def shape(self) -> "Query":
        return Query(Grid.local_shape, (self.dims, self.layout))

    def start(self, dim: int) -> "Query":
        """The global index of the first local element along `dim`, whose label must be `contiguous`."""
        return Query(_start, (self.dims, self.layout, dim), positional=True)

    def runs(self, dim: int) -> "Query":
        """The ranges of global indices that it holds along `dim`."""
        return Query(_runs, (self.dims, self.layout, dim), positional=True)

    def scaled(self, dim: int, size: Size) -> "Query":
        """`size` times the share of `dim` that is local."""
        return Query(_scaled, (self.dims, self.layout, dim, size))

    def asked_dim(self, query: "Query") -> int | None:
        """The dimension for which `start`, `runs` or `scaled` has made this query, if one of them has."""
        own = query.function in (_start, _runs, _scaled) and query.args[:2] == (self.dims, self.layout)
        return query.args[2] % len(self.dims) if own else None


class Call(NamedTuple):
    """A function to call on local tensors. One inside another's arguments is computed once a program, and shared."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None


class Query(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    positional: bool = False  # differs even between ranks of equal shapes, so it is passed in, never inlined

    def answer(self, grid: Grid, at: Coordinates) -> Any:
        return self.function(grid, *self.args, at)


def scalar(size: Size) -> Query:
    return Query(_scalar, (size,))


def index_along(axis: int) -> Query:
    return Query(_index, (axis,), positional=True)


def split_of(local: Local, axis: int) -> Query:
    """How `axis`, which shards `local`, divides it."""
    return Query(Grid.split, (local.dims, local.layout, axis), positional=True)


def emptiness(local: Local) -> list[Query]:
    """Per sharded factor, whether this rank holds none of it."""
    sharded = sorted({placement for placement in local.layout if placement >= 0})
    return [Query(_empty, (factors_of(local.dims)[index][1], sharding_axes(local.layout, index))) for index in sharded]


def _scalar(grid: Grid, size: Size, at: Coordinates) -> int | float | bool:
    number = size.xreplace(grid.symbols)
    if size.is_Relational or (size.is_Boolean and not size.is_Symbol):
        return bool(number)
    return int(number) if size.is_integer else float(number)


def _index(grid: Grid, axis: int, at: Coordinates) -> int:
    return at[axis]


def _empty(grid: Grid, factor: Any, axes: tuple[int, ...], at: Coordinates) -> bool:
    return not grid.runs(factor, axes, at)


def _runs(grid: Grid, dims: Dims, layout: Layout, dim: int, at: Coordinates) -> Runs:
    return grid.ranges(dims, layout, at)[dim]


def _start(grid: Grid, dims: Dims, layout: Layout, dim: int, at: Coordinates) -> int:
    runs = _runs(grid, dims, layout, dim, at)
    return runs[0][0] if runs else 0


def _scaled(grid: Grid, dims: Dims, layout: Layout, dim: int, size: Size, at: Coordinates) -> int:
    full = grid.evaluate(math.prod(factor.size for factor in dims[dim]))
    return grid.evaluate(size) * grid.local_shape(dims, layout, at)[dim] // full
