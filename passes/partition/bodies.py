"""Nested programs: the body of a branch or a loop, and what runs it on a rank.

A `Body` is made once for all ranks. `bind` gives one rank's function of it, which the running rank calls with itself
and the operands; so a collective in a body is the rank's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.graph import Graph
from autopar.ir.instructions import Instruction, Received, Send
from autopar.ir.layout import Size
from autopar.ir.program import Local
from autopar.passes.codegen.emit import Program

BodyFunction = Callable[..., list[Any]]


class _Frame:
    """The `rank` of a nested program."""

    def __init__(self, rank: Any, arguments: Sequence[Any]) -> None:
        self._rank, self.received, self.results = rank, arguments.__getitem__, list[Any]()

    def send(self, results: Sequence[Any]) -> None:
        self.results = list(results)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rank, name)


@dataclass(eq=False, repr=False)
class Body:
    name: str
    instructions: list[Instruction]
    arguments: list[Local]
    results: list[Local]
    graph: Graph

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def program(self) -> Program:
        own = {local: replace(local) for local in self.arguments}
        instructions: list[Instruction] = [Received(i, results=[own[local]]) for i, local in enumerate(self.arguments)]
        # Copies take the results along, and leave the outer program's locals with their producers.
        instructions += [each.copied(each.place, own) for each in (*self.instructions, Send(self.results))]
        return Program(self.name, instructions, self.graph.device)

    def bind(self, grid: Grid, at: Coordinates) -> BodyFunction:
        module, sizes = self.program.specialise(grid, at, 1)[0]

        def run(rank: Any, *arguments: Any) -> list[Any]:
            frame = _Frame(rank, arguments)
            if rank.inspector:
                rank.inspector.run(module, frame, sizes)
            else:
                module.forward(frame, sizes)
            return frame.results

        return run

    def zeros(self, wanted: Sequence[Local], grid: Grid, at: Coordinates) -> Callable[[], list[Any]]:
        """What stands for results that were not computed. Only skipped code reads one whose size depends on data."""
        kinds = [None if self.graph.data_sized(x.value) else (x.shape.answer(grid, at), x.dtype) for x in wanted]
        return lambda: [kind and torch.zeros(kind[0], dtype=kind[1], device=self.graph.device) for kind in kinds]


@dataclass(eq=False, repr=False)
class Branch(Body):
    """Takes whether it runs, then its arguments."""

    def bind(self, grid: Grid, at: Coordinates) -> BodyFunction:
        run, zeros = super().bind(grid, at), self.zeros(self.results, grid, at)
        return lambda rank, taken, *arguments: run(rank, *arguments) if taken else zeros()


@dataclass(eq=False, repr=False)
class LoopBody(Body):
    """Takes the carried values, the sequences, a tape and what it captures; gives the carried values, stacks, totals
    and a tape. A tape has an entry a trip: what the forward loop saves, the backward loop gets after the elements.
    """

    trips: Size  # -1: while the first carried value holds; in reverse, as many as the tape has
    reverse: bool
    carries: int
    sequences: int
    stacks: int
    totals: int

    def bind(self, grid: Grid, at: Coordinates) -> BodyFunction:
        run, trips = super().bind(grid, at), grid.evaluate(self.trips)
        first = self.carries + self.stacks
        zeros = self.zeros(self.results[first : first + self.totals], grid, at)

        def loop(rank: Any, *operands: Any) -> list[Any]:
            carries, sequences, (tape,), captured = _parts(operands, self.carries, self.sequences, 1)
            count, totals = len(tape) if tape is not None else trips, zeros()
            stacks: list[list[Tensor]] = []
            saved: list[Any] = []
            while len(saved) < count if count >= 0 else carries[0]:
                index = count - 1 - len(saved) if self.reverse else len(saved)
                elements = [sequence[index] for sequence in sequences]
                results = run(rank, *carries, *elements, *(tape[index] if tape else ()), *captured)
                carries, stack, terms, kept = _parts(results, self.carries, self.stacks, self.totals)
                for total, term in zip(totals, terms):
                    total.add_(term)
                stacks.append(stack)
                saved.append(kept)
            ordered = reversed(stacks) if self.reverse else stacks
            # The last carried values may be operands, or on the tape, and their users may overwrite them.
            return [*(x.clone() for x in carries), *map(torch.stack, zip(*ordered)), *totals, saved]

        return loop


def _parts(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Runs of these lengths, and the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(count)] for count in counts), list(rest)]


def bound(grid: Grid, body: Body, at: Coordinates) -> BodyFunction:
    return body.bind(grid, at)
