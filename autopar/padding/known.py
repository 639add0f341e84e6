"""The values that the host can work out before a step, because they follow exactly from its inputs and buffers.

    counted = labels[:, 1:] != -100             is known
    counted = x.sum(-1) > 0                     is not: another order of summation could tip the comparison

Each is a small program of its own, made by the partitioner's means, so that it holds for symbolic sizes and for a data
rank that has only its own samples.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from autopar.ir.factoring import Choice
from autopar.ir.geometry import Coordinates, Grid, Split
from autopar.ir.graph import Op, Source, Value, ancestors, name_of
from autopar.ir.instructions import Instruction, Output, ReadSource
from autopar.ir.layout import REPLICATED, Layout, Role
from autopar.ir.program import EVERYWHERE, Local, Place, Section
from autopar.padding.tokens import TokenMap
from autopar.passes.codegen.emit import Program
from autopar.passes.partition.algorithms import lowerings
from autopar.passes.partition.reshard import moves

_CPU, _PLACE = torch.device("cpu"), Place(Section.BEFORE, EVERYWHERE)
_SOURCES = (Source.INPUT, Source.BUFFER, Source.CONSTANT)
# On floats, these give the same bits on any device; and so does arithmetic with a whole number, as in `1 - mask`.
_EXACT = {"reshape", "permute", "expand", "slice", "select", "cat", "constant_pad_nd", "index", "clone", "_to_copy"}
_EXACT |= {"full", "where", "masked_fill", "tril", "triu", "neg", "eq", "ne", "lt", "le", "gt", "ge"}
_ARITHMETIC = {"add", "sub", "rsub", "mul"}
# Ties and repeated indices are for each device's kernel to settle.
_UNORDERED = {"sort", "topk", "kthvalue", "median", "mode", "index_put", "index_copy", "scatter", "put", "empty"}


class Known:
    def __init__(self, tokens: TokenMap) -> None:
        self.tokens, self.context = tokens, tokens.context
        self._values = {value for value in tokens.graph.values if value.source in _SOURCES}
        self._programs: dict[tuple[Value, bool], Program] = {}
        for op in tokens.graph.ops:
            if (
                self._values.issuperset(op.operands)
                and self._is_exact(op)
                and self._choice(op, self.context.local_inputs)
            ):
                self._values.update(op.results)

    def __contains__(self, value: Value) -> bool:
        return value in self._values

    def _is_exact(self, op: Op) -> bool:
        name, values = name_of(op), (*op.operands, *op.results)
        if not name or name in _UNORDERED or self.context.rules[op.index] is None:
            return False
        if name in _EXACT or not any(value.dtype.is_floating_point or value.dtype.is_complex for value in values):
            return True
        return name in _ARITHMETIC and isinstance(op.args[1], int | float) and op.args[1] % 1 == 0 and not op.kwargs

    def _choice(self, op: Op, own_samples: bool) -> Choice | None:
        """How the op runs along the data axes. None if it would need other ranks' samples."""
        batched = [self.context.factoring.has_batch(value) for value in (*op.operands, *op.results)]
        for choice in self.tokens.ties(op) if own_samples else ():
            if choice.batch and min(choice.gives) >= 0 and [p >= 0 for p in choice.needs + choice.gives] == batched:
                return choice
        return None if own_samples and any(batched[: len(op.operands)]) else self.context.factoring.choices[op.index][0]

    def reader(
        self, sources: Callable[[str, str], Tensor], grid: Grid, at: Coordinates | None
    ) -> Callable[[Value], Tensor]:
        """For one call. With `at`, the inputs hold the samples of the data rank there, and so do the results."""
        sources = cache(sources)

        @cache
        def read(value: Value) -> Tensor:
            if (key := (value, at is not None)) not in self._programs:
                self._programs[key] = Program("known", self._instructions(*key), _CPU)
            ((module, sizes),) = self._programs[key].specialise(grid, at or (0,) * len(grid.axes), 1)
            module.forward(host := _Host(sources), sizes)
            return host.result

        return read

    def _instructions(self, wanted: Value, own_samples: bool) -> list[Instruction]:
        context, instructions, made = self.context, list[Instruction](), dict[Value, Local]()

        def layout(placement: int) -> Layout:
            return tuple(placement if own_samples and axis.role is Role.DATA else REPLICATED for axis in context.axes)

        def local(value: Value, placement: int) -> Local:
            return Local(value, context.dims(value), layout(placement), value.dtype)

        def fetch(value: Value, placement: int) -> Local:
            if value.source and value not in made:
                arrives = context.factoring.batch_placement(value) if value.source is Source.INPUT else REPLICATED
                made[value] = local(value, arrives)
                instructions.append(ReadSource(value.source.value, value.name).at(_PLACE, None, [made[value]]))
            instructions.extend(slices := list(moves(made[value], layout(placement), context.axes, _PLACE, None)))
            return slices[-1].results[0] if slices else made[value]

        for op in sorted(ancestors([wanted]), key=lambda op: op.index):
            choice: Any = self._choice(op, own_samples)
            operands, results = list(map(fetch, op.operands, choice.needs)), list(map(local, op.results, choice.gives))
            lowering = lowerings(op, context.rules[op.index], operands, results, _PLACE, context.axes, {})[0]
            instructions += lowering.instructions
            made.update(zip(op.results, lowering.results))
        result = fetch(wanted, context.factoring.batch_placement(wanted))
        for instruction in instructions:
            instruction.rewire(lambda _: _CPU, torch.device)
        return [*instructions, Output("", "", result).at(_PLACE, None)]


class _Host:
    """As much of a `RankContext` as these programs call."""

    result: Tensor

    def __init__(self, sources: Callable[[str, str], Tensor]) -> None:
        self.read = sources

    def slice(self, full: Tensor, split: Split, member: int) -> Tensor:
        return split.take(full, member)

    def give(self, *arguments: Sequence[Any]) -> None:
        self.result = arguments[-1]  # type: ignore[assignment]
