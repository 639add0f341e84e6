"""A rank's programs at lengths that grow with each token, for a few microseconds a length.

Working a program's `sizes` out afresh takes longer than a small model takes for a token. But with the batch size fixed,
few of them change, and nearly all of those are polynomials in the lengths:

    (batch / dp, heads / tp, length, 64)      ->      lambda length: (2, 4, length, 64)
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import sympy

from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.layout import Factor, factors_of
from autopar.ir.program import Query, scalar
from autopar.runtime.executable import RankProgram, SizedPrograms

_POLYNOMIAL = (sympy.Add, sympy.Mul, sympy.Symbol, sympy.Integer, sympy.Tuple)
_REMEMBERED, REMEMBERED_LENGTHS = 16, 2048
_KNOWN: "WeakKeyDictionary[RankProgram, list[Growing]]" = WeakKeyDictionary()


def growing(program: RankProgram, grid: Grid) -> "Growing":
    """One that holds for `grid`."""
    known = _KNOWN.setdefault(program, [])
    if not (found := next((each for each in known if each.holds(grid)), None)):
        known[:] = (found := Growing(program, grid)), *known[:_REMEMBERED]
    return found


class Growing:
    """For a table with one micro-batch. It holds while the `fixed` symbols, which decide who has what, stay."""

    def __init__(self, program: RankProgram, grid: Grid) -> None:
        self.first, self._sized = grid, dict[Any, SizedPrograms]()
        executable, self._base = program.executable, program.sized(grid)
        modules = {place: variants[0][0] for place, variants in program.modules(grid).items()}
        programs: dict[Any, Any] = {place: executable.program(place) for place in modules}
        sharded = _symbols([guard.args for each in programs.values() for guard in each.emptiness])
        inputs = (
            factor for x in executable.graph.inputs.values() for _, factor in executable.context.factoring.factors(x)
        )
        self.fixed = {each: grid.symbols[each] for each in sharded | _symbols([x for x in inputs if x.batch])}
        self._free = [each for each in grid.symbols if each not in self.fixed]
        self._calls = {
            place: _Answers(programs[place].passed[module], grid, program.at, self._free)
            for place, module in modules.items()
        }
        self._arrivals = {
            place: _Answers([x.shape for x in executable.lowered.messages[place]], grid, program.at, self._free)
            for place, (message,) in self._base.arrivals.items()
            if message
        }

    def holds(self, grid: Grid) -> bool:
        return all(grid.symbols[symbol] == size for symbol, size in self.fixed.items())

    def sized(self, grid: Grid) -> SizedPrograms | None:
        """None if it does not hold."""
        if (key := tuple(grid.symbols.values())) not in self._sized:
            if not self.holds(grid):
                return None
            if len(self._sized) == REMEMBERED_LENGTHS:
                self._sized.clear()
            self._sized[key] = self._resized(grid)
        return self._sized[key]

    def _resized(self, grid: Grid) -> SizedPrograms:
        base, sized, lengths = self._base, object.__new__(SizedPrograms), [grid.symbols[each] for each in self._free]
        vars(sized).update(vars(base))
        sized.calls = {place: [(base.calls[place][0][0], each(grid, lengths))] for place, each in self._calls.items()}
        sized.arrivals = base.arrivals | {
            place: [[(shape, dtype) for shape, (_, dtype) in zip(shapes(grid, lengths), base.arrivals[place][0])]]
            for place, shapes in self._arrivals.items()
        }
        return sized


class _Answers:
    """The answers to some queries, as a function of the `free` symbols."""

    def __init__(self, queries: Sequence[Query], grid: Grid, at: Coordinates, free: list[Any]) -> None:
        self._answers, self._at = [query.answer(grid, at) for query in queries], at
        varying = {index: query for index, query in enumerate(queries) if _may_vary(query.args, free)}
        formulas = {index: _formula(query, grid, at, free) for index, query in varying.items()}
        self._known = [index for index, formula in formulas.items() if formula is not None]
        self._asked = [(index, query) for index, query in varying.items() if formulas[index] is None]
        known = [formulas[index] for index in self._known]
        self._formulas = sympy.lambdify(free, known, modules=[], docstring_limit=0) if known else lambda *_: ()

    def __call__(self, grid: Grid, lengths: list[int]) -> list[Any]:
        answers = self._answers.copy()
        for index, answer in zip(self._known, self._formulas(*lengths)):
            answers[index] = answer
        for index, query in self._asked:
            answers[index] = query.answer(grid, self._at)
        return answers


def _formula(query: Query, grid: Grid, at: Coordinates, free: list[Any]) -> Any:
    """The answer as a polynomial in the `free` symbols, or a tuple of those. None if it is not one."""
    if query.function is Grid.local_shape:
        dims, layout = query.args
        factors: list[Factor] = [factor for _, factor in factors_of(dims)]
        if not _symbols([factors[index] for index in layout if index >= 0]).isdisjoint(free):
            return None
        extents = enumerate(zip(factors, grid.extents(dims, layout, at)))
        sizes = iter([extent if index in layout else factor.size for index, (factor, extent) in extents])
        formula = sympy.Tuple(*(math.prod(next(sizes) for _ in each) for each in dims))
    elif len(query.args) == 1 and query == scalar(query.args[0]):
        formula = query.args[0]
    else:
        return None
    formula = formula.xreplace({each: sympy.Integer(size) for each, size in grid.symbols.items() if each not in free})
    return formula if all(isinstance(each, _POLYNOMIAL) for each in sympy.preorder_traversal(formula)) else None


def _may_vary(argument: Any, free: list[Any]) -> bool:
    """An object such as the body of a branch may hold any size."""
    if isinstance(argument, (tuple, list)):
        return any(_may_vary(each, free) for each in argument)
    if isinstance(argument, sympy.Basic):
        return not argument.free_symbols.isdisjoint(free)
    return not isinstance(argument, (int, float, str, type(None)))


def _symbols(argument: Any) -> set[Any]:
    if isinstance(argument, (tuple, list)):
        return set().union(*map(_symbols, argument))
    return argument.free_symbols if isinstance(argument, sympy.Basic) else set()
