"""The programs for calls that differ only in their tensors' sizes and strides, or in the order of their keywords.

The first shape is traced statically. From the second on, the sizes that have varied are symbols, and so are the rows:

    input_ids, labels: (8, 12), then (8, 20)        ->      (rows, length) for both
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
from torch import nn

from autopar.capture import capture
from autopar.capture.request import Request
from autopar.capture.trees import Template
from autopar.errors import Error, PlanError
from autopar.ir.geometry import Grid
from autopar.runtime.compiler import Compiler
from autopar.runtime.equivalence import same_computation
from autopar.runtime.executable import Executable
from autopar.runtime.feeding import Deal
from autopar.runtime.ragged import Ragged

Symbolic = dict[tuple[str, int], int]
_REMEMBERED_SHAPES, _REMEMBERED_PROGRAMS = 1024, 64


class Bound(NamedTuple):
    executable: Executable
    grid: Grid


def generalise(deals: Sequence[Deal], rows: Mapping[str, int], fixed: set[tuple[str, int]]) -> Symbolic:
    """Symbols for the last deal. Sizes that were always equal share one; 0 and 1 broadcast, so they get none."""
    numbers: dict[Hashable, int] = {}
    symbolic = {}
    for name, shape in deals[-1].longest.items():
        for dim, size in enumerate(shape):
            seen, is_rows = tuple(each[name][dim] for deal in deals for each in deal.shapes), rows.get(name) == dim
            if size > 1 and (is_rows or len(set(seen)) > 1) and (name, dim) not in fixed:
                symbolic[name, dim] = numbers.setdefault((is_rows, seen), len(numbers))
    return symbolic


class Family:
    """`varied` is shared by the families that take these inputs: the deals of those whose sizes have changed."""

    def __init__(self, varied: list[Deal], data_rank: int) -> None:
        self.varied, self.data_rank = varied, data_rank
        self.executables: dict[Executable, tuple[Request, Deal]] = {}  # with what each was traced for
        self.digest = 0  # of its programs, for real ranks to compare
        self.random = False
        self.bound: dict[Hashable, tuple[Bound, Deal]] = {}  # by the inputs' shapes
        self._first: Deal | None = None
        self._orders: dict[tuple[str, ...], bool] = {}  # whether all programs hold for each order of the keywords
        self._failed: list[Symbolic] = []
        self._specialised: dict[tuple[str, int], set[int]] = {}

    def find(self, shapes: Hashable, deal: Deal) -> Bound | None:
        suited = (each for each, (_, traced) in self.executables.items() if traced.strides == deal.strides)
        bound = next(filter(None, (self._bind(executable, deal) for executable in suited)), None)
        if bound:
            if len(self.bound) == _REMEMBERED_SHAPES:
                del self.bound[next(iter(self.bound))]
            self.bound[shapes] = bound, deal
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

    def add(self, executable: Executable, request: Request, deal: Deal, order: tuple[str, ...]) -> None:
        self._orders = {each: False for each, holds in self._orders.items() if not holds} | {order: True}
        if self._first or deal.ragged:
            self.varied += [each for each in (self._first, deal) if each and each not in self.varied]
            del self.varied[:-_REMEMBERED_PROGRAMS]
        self._first = self._first or deal
        if len(self.executables) == _REMEMBERED_PROGRAMS:
            del self.executables[next(iter(self.executables))]
            self.bound.clear()
        self.executables[executable] = request, deal
        self.random |= executable.random

    def _bind(self, executable: Executable, deal: Deal) -> Bound | None:
        symbols: list[Any] = [executable.captured.shapes.bind(shapes) for shapes in deal.shapes]
        if None in symbols or (deal.ragged and executable.cut_inputs != deal.dims):
            return None
        ragged, mine = executable.ragged, self.data_rank if deal.rows else 0
        differing = {symbol for each in symbols for symbol, size in each.items() if size != symbols[0][symbol]}
        if not differing <= (ragged.lengths if ragged else frozenset()):
            return None
        own = ragged.bind(symbols, deal.rows, mine) if ragged and deal.rows else symbols[mine]
        uneven = deal.rows if deal.rows and len(set(deal.rows)) > 1 else None
        return Bound(executable, executable.bound(own, uneven))

    def compile(
        self, compiler: Compiler, request: Request, deal: Deal, emit: Callable[[Bound], object]
    ) -> tuple[Executable, Request]:
        """The most general program, and its request. `emit` makes a rank's code, which may yet fail on symbols."""
        failed, refusal = [], None
        for symbolic in self._attempts(deal):
            try:
                executable = compiler.compile(general := replace(request, symbolic=symbolic))
                self._allow_ragged(executable, deal, symbolic)
                if bound := self._bind(executable, deal):
                    emit(bound)
                    self._note_specialised(executable, deal, symbolic)
                    return executable, general
            except Exception as error:  # whatever is wrong with the call itself is raised by the static trace
                refusal = refusal or error
            failed.append(symbolic)
        if deal.ragged:
            raise refusal if isinstance(refusal, Error) else _unlike(deal) from refusal
        executable = compiler.compile(request)
        self._failed += failed
        return executable, request

    def _attempts(self, deal: Deal) -> Iterator[Symbolic]:
        deals = [*self.varied, *([self._first] if self._first else []), deal]
        if len(deals) == 1 and not deal.ragged:
            return
        # One value may be a corner, like the length 2 of `x[:, 1:]`. Two mean that the model reads the size in Python.
        fixed = {place for place, sizes in self._specialised.items() if len(sizes) > 1}
        general, narrow = generalise(deals, deal.dims, fixed), generalise(deals, {}, fixed)
        if general and general not in self._failed:
            yield general
        if narrow and narrow.keys() != general.keys() and narrow not in self._failed and not deal.ragged:
            yield narrow

    def _note_specialised(self, executable: Executable, deal: Deal, symbolic: Symbolic) -> None:
        for name, dim in symbolic:
            if isinstance(executable.graph.inputs[name].shape[dim], int):
                self._specialised.setdefault((name, dim), set()).add(deal.longest[name][dim])

    def _allow_ragged(self, executable: Executable, deal: Deal, symbolic: Symbolic) -> None:
        """Lets every length differ between data ranks if the program allows that, or else those that differ now."""
        if deal.rows is None:
            return
        inputs, (name, dim) = executable.graph.inputs, next(iter(deal.dims.items()))
        rows = inputs[name].shape[dim]
        if not isinstance(rows, sympy.Symbol):
            return
        shared = {s for n, d in symbolic if n not in deal.dims for s in sympy.sympify(inputs[n].shape[d]).free_symbols}
        possible = frozenset(executable.graph.hints) - {rows} - shared
        needed = possible & {s for n, d in deal.ragged for s in sympy.sympify(inputs[n].shape[d]).free_symbols}
        for lengths in filter(None, dict.fromkeys([possible, needed])):
            try:
                executable.ragged = Ragged(executable.lowered, rows, lengths)
            except PlanError:
                if lengths == needed:
                    raise
            else:
                return executable.ragged.apply()


def _unlike(deal: Deal) -> PlanError:
    name, dim = deal.ragged[0]
    return PlanError(
        f"Dimension {dim} of {name!r} has the lengths {[each[name][dim] for each in deal.shapes]} on the data ranks, "
        "and no one program holds for all: a length is under 2, or the model's Python code depends on the lengths or "
        "on the number of rows (len(x) fixes it; x.shape[0] does not). Pad all ranks' rows to one length."
    )
