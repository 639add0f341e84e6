"""Which elements a rank holds.

An ordinary factor is sharded as `torch.chunk` does, one axis within the other. The batch is split evenly into one cell
per data rank and micro-batch, and a layout holds the cells that match the axes that shard it. So a sample's micro-batch
never depends on a layout, and any of those axes can be gathered alone.

>>> grid = Grid((Axis("dp", 2, Role.DATA), Axis("microbatch", 2, Role.TIME)), batch_axes=(0, 1))
>>> grid.runs(Factor(7, batch=True), (1,), (0, 1))      # micro-batch 1 of both ranks
((2, 4), (6, 7))

Under a causal mask a late position costs more than an early one. So `cp` splits such a sequence into twice as many
parts as it has ranks, and gives each rank one part and its mirror image.

>>> Grid((Axis("cp", 3, Role.CONTEXT),)).runs(Factor(12, mirrored=True), (0,), (1,))
((2, 4), (8, 10))
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from autopar.ir.layout import REPLICATED, Axis, Dims, Factor, Layout, Role, Size, factors_of, placed, sharding_axes

Runs = tuple[tuple[int, int], ...]  # ascending half-open ranges
Coordinates = tuple[int, ...]  # one index an axis


class Band(NamedTuple):
    """Consecutive members whose runs are the first one's, each run moved on by its stride for each member."""

    first: int
    members: int
    strides: tuple[int, ...]
    length: int  # of each one's runs together
    runs: Runs


@dataclass(frozen=True)
class Split:
    """How one axis divides a local tensor: seen as (outer, extent, inner), `dim` gives each member some runs."""

    dim: int
    outer: int
    extent: int
    inner: int
    members: tuple[Runs, ...]

    @cached_property
    def bands(self) -> tuple[Band, ...]:
        bands: list[Band] = []
        for member, runs in enumerate(self.members):
            if bands and len(runs) == len((last := bands[-1]).runs):
                strides = tuple(a[0] - b[0] for a, b in zip(runs, last.runs)) if last.members == 1 else last.strides
                moved = ((a + step * last.members, b + step * last.members) for (a, b), step in zip(last.runs, strides))
                if runs == tuple(moved) and min(strides, default=0) >= 0:
                    bands[-1] = last._replace(members=last.members + 1, strides=strides)
                    continue
            bands.append(Band(member, 1, (0,) * len(runs), _length(runs), runs))
        return tuple(bands)

    @cached_property
    def longest(self) -> int:
        """The largest `length` of any member."""
        return self.outer * self.inner * max(band.length for band in self.bands)

    def length(self, member: int) -> int:
        return self.outer * self.inner * _length(self.members[member])

    def shape(self, like: Sequence[int], member: int | None = None) -> tuple[int, ...]:
        """The shape of a member's part, or of the full tensor, given that of any part."""
        length = self.outer * self.extent * self.inner if member is None else self.length(member)
        return (*like[: self.dim], length, *like[self.dim + 1 :])

    def take(self, full: torch.Tensor, member: int) -> torch.Tensor:
        """A member's part; a view where it is one block."""
        runs, dim, inner = self.members[member] or ((0, 0),), self.dim, self.inner
        if self.outer != 1:
            full, dim = full.unflatten(dim, (self.outer, self.extent * inner)), dim + 1
        parts = [full.narrow(dim, start * inner, (stop - start) * inner) for start, stop in runs]
        part = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return part if self.outer == 1 else part.flatten(dim - 1, dim)

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        blocks: list[tuple[tuple[int, int], torch.Tensor]] = []
        for part, runs in zip(parts, self.members):
            rows = part.unflatten(self.dim, (self.outer, _length(runs) * self.inner))
            pieces = rows.split([(stop - start) * self.inner for start, stop in runs] or [0], self.dim + 1)
            blocks += zip(runs or ((0, 0),), pieces)
        blocks.sort(key=lambda block: block[0])
        return torch.cat([piece for _, piece in blocks], self.dim + 1).flatten(self.dim, self.dim + 1)


@dataclass(frozen=True)
class Grid:
    """The axes, and what is known only at a call: the symbolic sizes, and the samples that each data rank brought."""

    axes: tuple[Axis, ...]
    batch_axes: tuple[int, ...] = ()  # those that may shard the batch, data axes first
    symbols: Mapping[Any, int] = field(default_factory=dict)
    batch_sizes: tuple[int, ...] | None = None
    _evaluated: dict[Any, int] = field(default_factory=dict, init=False, compare=False, repr=False)

    def evaluate(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._evaluated:
            self._evaluated[size] = int(size.xreplace(self.symbols))
        return self._evaluated[size]

    def runs(self, factor: Factor, axes: tuple[int, ...], at: Coordinates) -> Runs:
        """The units held at `at` when `axes` shard the factor."""
        units = self.evaluate(factor.units)
        if factor.batch and axes:
            return self._cells(units, axes, at)
        held: Runs = ((0, units),) if units else ()
        for axis in axes:
            (_, ranks, role), index, length = self.axes[axis], at[axis], _length(held)
            if factor.mirrored and role is Role.CONTEXT:
                parts = [_even_part(0, length, 2 * ranks, each) for each in (index, 2 * ranks - 1 - index)]
            else:
                step = -(-length // ranks)
                parts = [(step * index, step * (index + 1))]
            held = _picked(held, parts)
        return held

    def _cells(self, units: int, axes: tuple[int, ...], at: Coordinates) -> Runs:
        def indices(axis: int) -> Sequence[int]:
            return (at[axis],) if axis in axes else range(self.axes[axis].size)

        data = [axis for axis in self.batch_axes if self.axes[axis].role is Role.DATA]
        ranks = [0]
        for axis in data:
            ranks = [rank * self.axes[axis].size + index for rank in ranks for index in indices(axis)]
        if self.batch_sizes is None:
            cells = [_even_part(0, units, math.prod(self.axes[axis].size for axis in data), rank) for rank in ranks]
        else:
            bounds = [0, *itertools.accumulate(self.batch_sizes)]
            cells = [(bounds[rank], bounds[rank + 1]) for rank in ranks]
        for axis in self.batch_axes[len(data) :]:
            cells = [_even_part(*cell, self.axes[axis].size, index) for cell in cells for index in indices(axis)]
        return _merged(cells)

    def units(self, factor: Factor, axes: tuple[int, ...], at: Coordinates) -> int:
        return _length(self.runs(factor, axes, at))

    def extents(self, dims: Dims, layout: Layout, at: Coordinates) -> list[int]:
        """The local size of each factor."""
        return [
            self.units(factor, sharding_axes(layout, index), at) * self.evaluate(sum(factor.widths))
            for index, (_, factor) in enumerate(factors_of(dims))
        ]

    def local_shape(self, dims: Dims, layout: Layout, at: Coordinates) -> tuple[int, ...]:
        extents = iter(self.extents(dims, layout, at))
        return tuple(math.prod(next(extents) for _ in factors) for factors in dims)

    def _elements(self, factor: Factor, runs: Runs, units: int) -> Runs:
        """Runs of units as runs of elements, in a tensor that has `units` of them."""
        elements, offset = [], 0
        for width in map(self.evaluate, factor.widths):
            elements += [(offset + start * width, offset + stop * width) for start, stop in runs]
            offset += units * width
        return _merged(elements)

    def split(self, dims: Dims, layout: Layout, axis: int, at: Coordinates) -> Split:
        """How `axis` divides the tensor that `layout` would give if that axis were replicated."""
        index, factors = layout[axis], factors_of(dims)
        dim, factor = factors[index]
        full = placed(layout, axis, REPLICATED)
        held, extents = self.runs(factor, sharding_axes(full, index), at), self.extents(dims, full, at)
        members = (
            self.runs(factor, sharding_axes(layout, index), placed(at, axis, m)) for m in range(self.axes[axis].size)
        )
        return Split(
            dim,
            math.prod(extents[i] for i in range(index) if factors[i][0] == dim),
            extents[index],
            math.prod(extents[i] for i in range(index + 1, len(factors)) if factors[i][0] == dim),
            tuple(self._elements(factor, _within(runs, held), _length(held)) for runs in members),
        )

    def ranges(self, dims: Dims, layout: Layout, at: Coordinates) -> tuple[Runs, ...]:
        """Per dimension, the global indices that the local tensor holds, in its order."""
        result: list[Runs] = [((0, 1),)] * len(dims)
        for index, (dim, factor) in enumerate(factors_of(dims)):
            size, axes = self.evaluate(factor.size), sharding_axes(layout, index)
            if axes:
                runs = self._elements(factor, self.runs(factor, axes, at), self.evaluate(factor.units))
                outer = (row for start, stop in result[dim] for row in range(start, stop))
                result[dim] = _merged([(row * size + a, row * size + b) for row in outer for a, b in runs])
            else:
                result[dim] = _merged([(start * size, stop * size) for start, stop in result[dim]])
        return tuple(result)

    def splits(self, dims: Dims, layout: Layout, at: Coordinates) -> list[tuple[int, Split]]:
        """The splits that lead from the full tensor to the local one, each with its axis, in order."""
        return [
            (axis, self.split(dims, layout[: axis + 1] + (REPLICATED,) * (len(layout) - axis - 1), axis, at))
            for axis, placement in enumerate(layout)
            if placement >= 0
        ]


def _length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _even_part(start: int, stop: int, parts: int, index: int) -> tuple[int, int]:
    each, extra = divmod(stop - start, parts)
    return start + index * each + min(index, extra), start + (index + 1) * each + min(index + 1, extra)


def _merged(runs: list[tuple[int, int]]) -> Runs:
    merged: list[tuple[int, int]] = []
    for start, stop in runs:
        if merged and merged[-1][1] == start:
            merged[-1] = (merged[-1][0], stop)
        elif stop > start:
            merged.append((start, stop))
    return tuple(merged)


def _picked(held: Runs, parts: Sequence[tuple[int, int]]) -> Runs:
    """What lies at `parts` in a tensor that holds `held`."""
    runs = []
    for first, last in parts:
        for start, stop in held:
            runs.append((start + max(first, 0), min(start + last, stop)))
            first, last = first - (stop - start), last - (stop - start)
    return _merged([(start, stop) for start, stop in runs if start < stop])


def _within(runs: Runs, held: Runs) -> Runs:
    """Where `runs` lie in a tensor that holds `held`."""
    starts = [sum(min(max(start, a), b) - a for a, b in held) for start, _ in runs]
    return tuple((local, local + stop - start) for local, (start, stop) in zip(starts, runs))
