"""Lets each data rank run one symbolic program at lengths of its own, or says why that would be wrong.

Rank 0 has 3 samples of length 5, and rank 1 has 2 of length 9. Both bind `batch` to 5, and `length` to their own:

    x.sum() / (batch * length)      a count over the batch becomes the sum over the ranks: 3 * 5 + 2 * 9
    an output [batch, length]       is padded with zeros to the longest before it is gathered
    dropout on [batch * length]     draws from a stream of the rank's own, since the ranks' indices overlap
    arange(length)                  is private: said to be replicated, but different on each rank

A private value may take part in a rank's own samples. It may not be sent to another data rank or end up in a result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.errors import PlanError
from autopar.ir.geometry import Grid
from autopar.ir.instructions import (
    Accumulate,
    AllGather,
    AllReduce,
    Collect,
    Collective,
    Compute,
    CountOnce,
    Instruction,
    Keep,
    Nested,
    Output,
    ReadKept,
    SendTokens,
)
from autopar.ir.layout import REPLICATED, Dims, Role, factors_of
from autopar.ir.program import Local, Query, scalar
from autopar.passes.lowered import Lowered
from autopar.rules.random import hashed_bits, random_bits, sample

_SCALAR = scalar(0).function
_STREAM_OFFSET = sympy.Symbol("stream_offset", integer=True, nonnegative=True)
_STREAMS = 1 << 32  # that a data rank may use


def repadded(x: Tensor, have: Sequence[int], want: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`x`, seen with the extents `have`, cropped or padded with zeros to `want`."""
    padding = [amount for old, new in zip(have[::-1], want[::-1]) for amount in (0, new - old)]
    return F.pad(x.reshape(have), padding).reshape(shape) if any(padding) else x


def _symbols(argument: Any) -> set[Any]:
    if isinstance(argument, (tuple, list)):
        return {symbol for item in argument for symbol in _symbols(item)}
    return argument.free_symbols if isinstance(argument, sympy.Basic) else set()


def _replaced(argument: Any, mapping: Mapping[Any, Any]) -> Any:
    if isinstance(argument, tuple):
        items = [_replaced(item, mapping) for item in argument]
        return argument._make(items) if hasattr(argument, "_make") else tuple(items)
    return argument.xreplace(mapping) if isinstance(argument, sympy.Basic) else argument


class VariableLength:
    """Checks that the symbols `lengths` may differ between data ranks, or raises. `apply` edits the instructions."""

    def __init__(self, lowered: Lowered, batch_size: Any, lengths: frozenset[Any]) -> None:
        self.lowered, self.batch_size, self.lengths = lowered, batch_size, lengths
        axes = lowered.context.axes
        self._data = {axis.name: index for index, axis in enumerate(axes) if axis.role is Role.DATA}
        self._longest = {symbol: _named(f"longest_{symbol}") for symbol in sorted(lengths, key=str)}
        self._totals: dict[Any, Any] = {}
        self._counted: dict[Compute, tuple[Any, Any]] = {}
        self._padded: list[Instruction] = []  # on an output's way, from its first gather over a data axis
        self._users = lowered.users()
        self._private: dict[Local, Instruction] = {}  # with where it became so
        self._kept: dict[str, Instruction] = {}
        self._instructions = [*(lowered.preview.instructions if lowered.preview else ()), *lowered.instructions]
        for instruction in self._instructions:
            self._check(instruction)

    def bind(self, symbols: Sequence[Mapping[Any, int]], counts: Sequence[int], mine: int) -> dict[Any, int]:
        """The symbols' values on one data rank, from those of all."""
        own = [{**each, self.batch_size: count} for each, count in zip(symbols, counts)]
        totals = {name: sum(int(count.xreplace(each)) for each in own) for count, name in self._totals.items()}
        longest = {name: max(each[symbol] for each in symbols) for symbol, name in self._longest.items()}
        alike = all(each == symbols[0] for each in symbols)  # Then the draws are those of every other mesh.
        return {**symbols[mine], **totals, **longest, _STREAM_OFFSET: 0 if alike else mine * _STREAMS}

    def again(self, lowered: Lowered) -> "VariableLength":
        """Applied to other instructions for the same call, which must bind the same symbols."""
        other = VariableLength(lowered, self.batch_size, self.lengths)
        if other._totals != self._totals:
            raise PlanError("The data ranks' samples have different lengths, and two programs count them differently.")
        other.apply()
        return other

    def cropped(self, full: Tensor, dims: Dims, grid: Grid) -> Tensor:
        """A tensor that was padded to the longest, at this rank's lengths."""
        factors = [factor.size for _, factor in factors_of(dims)]
        have = [grid.evaluate(_replaced(size, self._longest)) for size in factors]
        shape = [grid.evaluate(math.prod(factor.size for factor in each)) for each in dims]
        return repadded(full, have, list(map(grid.evaluate, factors)), shape)

    def _varies(self, argument: Any) -> bool:
        return not self.lengths.isdisjoint(_symbols(argument))

    def _refuse(self, instruction: Instruction, why: str) -> PlanError:
        place = f"{op.name} in {op.where}" if (op := instruction.op) else "the model"
        return PlanError(
            f"The data ranks' samples have different lengths, but {place} {why}. Pad all ranks' samples to one length."
        )

    def _check(self, instruction: Instruction) -> None:
        operands = instruction.operands
        if instruction in self._padded:
            return
        between_data_ranks = isinstance(instruction, Collective) and instruction.mesh_dim in self._data
        if between_data_ranks and not isinstance(instruction, SendTokens) and self._varies(operands[0].dims):
            return self._pad_output(instruction)
        origin = next((self._private[local] for local in operands if local in self._private), None)
        if isinstance(instruction, Nested) and (origin or self._mentions_length(instruction)):
            raise self._refuse(instruction, "runs a branch or a loop over them")
        if isinstance(instruction, ReadKept | Collect):
            origin = self._kept.get(instruction.key)
        elif isinstance(instruction, Keep) and origin:
            self._kept[instruction.key] = origin
        elif origin and self._shares(instruction):
            raise self._refuse(origin, "makes a value from one rank's length that should be the same on all")
        uses_length = isinstance(instruction, Compute) and self._uses_length(instruction)
        if uses_length or any(self._varies(local.dims) for local in instruction.results):
            origin = origin or instruction
        for local in instruction.results if origin else ():
            placements = [local.layout[axis] for axis in self._data.values()]
            if any(p >= 0 and not factors_of(local.dims)[p][1].batch for p in placements):
                raise self._refuse(instruction, "shards something other than the samples over the data ranks")
            if REPLICATED in placements:
                self._private[local] = origin  # type: ignore[assignment]

    def _mentions_length(self, instruction: Instruction) -> bool:
        inner = instruction.body if isinstance(instruction, Nested) else ()
        dims = [local.dims for local in (*instruction.operands, *instruction.results)]
        return self._varies((dims, instruction.arguments)) or any(map(self._mentions_length, inner))

    def _shares(self, instruction: Instruction) -> bool:
        """Whether an instruction takes one data rank's copy of its operand for that of all."""
        if isinstance(instruction, CountOnce):
            before, after = instruction.operands[0].layout, instruction.results[0].layout
            return any(before[axis] != after[axis] for axis in self._data.values())
        return isinstance(instruction, Output | Accumulate) and any(
            all(x.layout[axis] == REPLICATED for x in instruction.operands) for axis in self._data.values()
        )

    def _uses_length(self, instruction: Compute) -> bool:
        """Whether a number among the arguments is this rank's own. Counts over the batch are set aside to be summed."""
        op, own = instruction.op, []
        computes = op is not None and (
            torch.Tag.pointwise in getattr(op.target, "tags", ()) or op.target is torch.ops.aten.full.default
        )
        sized = not computes and any(self.batch_size in _symbols(local.dims) for local in instruction.results)

        def visit(argument: Any) -> Any:
            number = argument.args[0] if isinstance(argument, Query) and argument.function is _SCALAR else argument
            if not isinstance(number, sympy.Basic) or not self._varies(number):
                return argument
            if not (sized and number.is_integer):
                number = self._summed(number, instruction)
            own.append(self._varies(number))
            return number

        args, kwargs = tuple(map(visit, instruction.args)), {k: visit(v) for k, v in instruction.kwargs.items()}
        if own:
            self._counted[instruction] = args, kwargs
        return any(own)

    def _summed(self, number: Any, instruction: Instruction) -> Any:
        if not self._varies(number) or self.batch_size not in number.free_symbols:
            return number
        if number.is_integer and self.batch_size not in sympy.cancel(number / self.batch_size).free_symbols:
            return self._totals.setdefault(number, _named(f"total{len(self._totals)}"))
        if number.is_Mul and self.batch_size in number.args:
            factors = [factor for factor in number.args if factor.is_integer]
            if len(factors) < len(number.args):
                return self._summed(sympy.Mul(*factors), instruction) * (number / sympy.Mul(*factors))
        if number.is_Mul and any(self.batch_size in a.free_symbols and not self._varies(a) for a in number.args):
            raise self._refuse(instruction, f"uses the number {number}, which is no count of the batch's elements")
        if number.is_Add:
            counts = sympy.Add(*(term for term in number.args if self._varies(term) and term.has(self.batch_size)))
            if counts != number:
                return self._summed(counts, instruction) + (number - counts)
        return number.func(*(self._summed(part, instruction) for part in number.args))

    def _pad_output(self, gather: Instruction) -> None:
        source, chain = gather.operands[0], [gather]
        factors = factors_of(source.dims)
        unsharded = all(p < 0 or not self._varies(factors[p][1]) for p in source.layout)
        if not isinstance(gather, AllGather) or any(self._varies(factor.widths) for _, factor in factors):
            raise self._refuse(gather, "combines all ranks' samples position by position")
        for instruction in chain:
            if not isinstance(instruction, AllGather | AllReduce | Output) or not unsharded:
                raise self._refuse(instruction, "needs other ranks' samples together with its own")
            chain += [user for result in instruction.results for user in self._users.get(result, ())]
        if any(isinstance(each, Output) and each.role not in ("output", "input", "input_gradient") for each in chain):
            raise self._refuse(gather, "needs other ranks' samples together with its own")
        self._padded += chain

    def _draws_by_own_index(self, instruction: Compute) -> bool:
        """Whether random numbers follow from an index that counts both the samples and this rank's length."""
        op = instruction.op
        if op is None or op.target not in (random_bits, sample) or instruction.target not in (hashed_bits, sample):
            return False
        sizes = op.results[0].shape if op.target is random_bits else [op.results[0].numel]
        return any(self._varies(size) and self.batch_size in _symbols(size) for size in sizes)

    def apply(self) -> None:
        for counting, (args, kwargs) in self._counted.items():
            counting.args, counting.kwargs = args, kwargs
        for draw in filter(self._draws_by_own_index, (x for x in self._instructions if isinstance(x, Compute))):
            seed, stream, *rest = draw.args
            draw.args = seed, stream + _STREAM_OFFSET, *rest
        made = {result for instruction in self._padded for result in instruction.results}
        for instruction in self._padded:
            instruction.rewire(lambda query: _replaced(query, self._longest), Query)
            source = instruction.operands[0]
            if source not in made:
                padded = Local(source.value, _replaced(source.dims, self._longest), source.layout, source.dtype)
                extents = (Query(Grid.extents, (local.dims, local.layout)) for local in (source, padded))
                pad = Compute(repadded, (source, *extents, padded.shape), {})
                pad = pad.at(instruction.place, instruction.op, [padded])
                self.lowered.instructions.insert(self.lowered.instructions.index(instruction), pad)
                instruction.rewire(lambda _, padded=padded: padded)  # type: ignore[misc]
        for local in made:
            local.dims = _replaced(local.dims, self._longest)


def _named(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)
