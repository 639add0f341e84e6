"""The programs for calls that differ only in their tensors' sizes and strides, or in the order of their keywords.

The first shape is traced statically. From the second on, the sizes that have varied are symbols, as is the batch size:

    input_ids, labels: (8, 12), then (8, 20)        ->      (batch, length) for both
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
from torch import nn

from autopar.capture import capture
from autopar.capture.request import Request
from autopar.capture.trees import Template
from autopar.compiler import Compiler
from autopar.errors import Error, PlanError
from autopar.frontend.batch_split import BatchSplit
from autopar.frontend.equivalence import same_computation
from autopar.frontend.pinned_sizes import PinnedSizes
from autopar.ir.geometry import Grid
from autopar.passes.variable_length import VariableLength
from autopar.runtime.executable import Executable

Symbolic = dict[tuple[str, int], int]
_REMEMBERED_SHAPES, _REMEMBERED_PROGRAMS = 1024, 64


class Bound(NamedTuple):
    executable: Executable
    grid: Grid


def generalise(splits: Sequence[BatchSplit], batch_dims: Mapping[str, int], fixed: set[tuple[str, int]]) -> Symbolic:
    """Symbols for the last of `splits`. Sizes that were always equal share one; 0 and 1 broadcast, so they get none."""
    numbers: dict[Hashable, int] = {}
    symbolic = {}
    for name, shape in splits[-1].longest.items():
        for dim, size in enumerate(shape):
            seen = tuple(each[name][dim] for split in splits for each in split.shapes)
            is_batch = batch_dims.get(name) == dim
            if size > 1 and (is_batch or len(set(seen)) > 1) and (name, dim) not in fixed:
                symbolic[name, dim] = numbers.setdefault((is_batch, seen), len(numbers))
    return symbolic


class ShapeVariants:
    """The programs of one kind of call. `varied`, shared by all kinds with these inputs, has the sizes seen so far."""

    def __init__(self, varied: list[BatchSplit], data_rank: int) -> None:
        self.varied, self.data_rank = varied, data_rank
        self.executables: dict[Executable, tuple[Request, BatchSplit]] = {}  # with what each was traced for
        self.digest = 0  # of its programs, for real ranks to compare
        self.random = False
        self.bound: dict[Hashable, tuple[Bound, BatchSplit]] = {}  # by the inputs' shapes
        self._first: BatchSplit | None = None
        self._orders: dict[tuple[str, ...], bool] = {}  # whether all programs hold for each order of the keywords
        self._failed: list[Symbolic] = []
        self.pinned = PinnedSizes()

    def find(self, shapes: Hashable, batch_split: BatchSplit) -> Bound | None:
        suited = (each for each, (_, traced) in self.executables.items() if traced.strides == batch_split.strides)
        bound = next(filter(None, (self._bind(executable, batch_split) for executable in suited)), None)
        if bound:
            if len(self.bound) == _REMEMBERED_SHAPES:
                del self.bound[next(iter(self.bound))]
            self.bound[shapes] = bound, batch_split
        return bound

    def serves(self, module: nn.Module, order: tuple[str, ...], template: Template) -> bool:
        """Whether the programs hold with the keywords in this order. A new order is traced to find out."""
        if order not in self._orders:
            try:
                self._orders[order] = all(
                    same_computation(executable.captured, capture(module, replace(request, template=template)))
                    for executable, (request, _) in self.executables.items()
                )
            except Error:
                self._orders[order] = False
        return self._orders[order]

    def add(self, executable: Executable, request: Request, batch_split: BatchSplit, order: tuple[str, ...]) -> None:
        self._orders = {each: False for each, holds in self._orders.items() if not holds} | {order: True}
        if self._first or batch_split.variable_length:
            self.varied += [each for each in (self._first, batch_split) if each and each not in self.varied]
            del self.varied[:-_REMEMBERED_PROGRAMS]
        self._first = self._first or batch_split
        if len(self.executables) == _REMEMBERED_PROGRAMS:
            del self.executables[next(iter(self.executables))]
            self.bound.clear()
        self.executables[executable] = request, batch_split
        self.random |= executable.random

    def _bind(self, executable: Executable, batch_split: BatchSplit) -> Bound | None:
        symbols: list[Any] = [executable.captured.shapes.bind(shapes) for shapes in batch_split.shapes]
        if None in symbols or (batch_split.variable_length and executable.sharded_inputs != batch_split.dims):
            return None
        if any(map(executable.captured.graph.is_outgrown, symbols)):
            return None
        variable, counts = executable.variable_length, batch_split.counts
        differing = {symbol for each in symbols for symbol, size in each.items() if size != symbols[0][symbol]}
        if not differing <= (variable.lengths if variable else frozenset()):
            return None
        mine = self.data_rank if counts else 0
        own = variable.bind(symbols, counts, mine) if variable and counts else symbols[mine]
        return Bound(executable, executable.bound(own, counts if counts and len(set(counts)) > 1 else None))

    def compile(
        self, compiler: Compiler, request: Request, batch_split: BatchSplit, rank: int
    ) -> tuple[Executable, Request]:
        """The most general program that compiles, and its request."""
        failed, refusal = [], None
        for symbolic in self._attempts(batch_split):
            try:
                executable = compiler.compile(general := replace(request, symbolic=symbolic))
                self._allow_variable_length(executable, batch_split, symbolic)
                if bound := self._bind(executable, batch_split):
                    executable.for_rank(rank).sized(bound.grid)  # Emitting the code may yet fail on symbols.
                    self.pinned.record(executable.captured.shapes, batch_split.longest, symbolic)
                    return executable, general
            except Exception as error:  # whatever is wrong with the call itself is raised by the static trace
                refusal = refusal or error
            failed.append(symbolic)
        if batch_split.variable_length:
            raise refusal if isinstance(refusal, Error) else _unlike(batch_split) from refusal
        executable = compiler.compile(request)
        self._failed += failed
        if refusal:
            self.pinned.record_failure(failed[-1], refusal)
        return executable, request

    def _attempts(self, batch_split: BatchSplit) -> Iterator[Symbolic]:
        batch_splits = [*self.varied, *([self._first] if self._first else []), batch_split]
        if len(batch_splits) == 1 and not batch_split.variable_length:
            return
        fixed = self.pinned.fixed
        general, narrow = generalise(batch_splits, batch_split.dims, fixed), generalise(batch_splits, {}, fixed)
        if general and general not in self._failed:
            yield general
        differs = narrow and narrow.keys() != general.keys()
        if differs and narrow not in self._failed and not batch_split.variable_length:
            yield narrow

    def _allow_variable_length(self, executable: Executable, batch_split: BatchSplit, symbolic: Symbolic) -> None:
        """Lets every length differ between data ranks if the program allows that, or else those that differ now."""
        if batch_split.counts is None:
            return
        inputs, (name, dim) = executable.graph.inputs, next(iter(batch_split.dims.items()))
        if not isinstance(batch_size := inputs[name].shape[dim], sympy.Symbol):
            return

        def symbols(places: Iterable[tuple[str, int]]) -> set[Any]:
            return {symbol for name, dim in places for symbol in sympy.sympify(inputs[name].shape[dim]).free_symbols}

        shared = symbols(place for place in symbolic if place[0] not in batch_split.dims)
        possible = frozenset(executable.graph.hints) - {batch_size} - shared
        needed = possible & symbols(batch_split.variable_length)
        for lengths in filter(None, dict.fromkeys([possible, needed])):
            try:
                executable.variable_length = VariableLength(executable.lowered, batch_size, lengths)
            except PlanError:
                if lengths == needed:
                    raise
            else:
                return executable.variable_length.apply()


def _unlike(batch_split: BatchSplit) -> PlanError:
    name, dim = batch_split.variable_length[0]
    return PlanError(
        f"Dimension {dim} of {name!r} has the lengths {[each[name][dim] for each in batch_split.shapes]} on the data "
        "ranks, and no one program holds for all: a length is under 2, or the model's Python code depends on the "
        "lengths or on the batch size (len(x) fixes it; x.shape[0] does not). Pad all ranks' samples to one length."
    )
