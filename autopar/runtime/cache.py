"""The key-value cache as the ranks hold it: each has a `Buffer` with its own shard of each slot.

A program expects each slot where its own plan puts it. The prompt's program and a token's nearly always agree on
that. Where they do not, `ShardedCache.arrange` moves the slot once, so any layout is correct here too.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from autopar.distributed.communicator import Communicator
from autopar.distributed.resharding import Packing, gather
from autopar.ir.geometry import Coordinates, Grid, Split
from autopar.ir.instructions import ReadCache, WriteCache
from autopar.ir.layout import Dims, Layout, factors_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import locate
from autopar.ops.cache import POSITIONS
from autopar.parameters.store import lasting
from autopar.runtime.executable import Executable

# Calls a function of a rank and its communicator on each of this process's ranks.
OnRanks = Callable[[Callable[[int, Communicator], Any]], list[Any]]
_LEAST_ROOM = 64  # positions that a new buffer has to spare; or half its length, if that is more
_SLOTS: WeakKeyDictionary[Executable, dict[Any, list[str]]] = WeakKeyDictionary()  # by holders, dims and layout


class Buffer:
    """One rank's shard of a slot. It lies at `start:stop` of a longer tensor, so a new token is one small copy."""

    def __init__(self, tensor: Any = None) -> None:
        self.tensor, self.start = tensor, 0
        self.stop = self.capacity = 0 if tensor is None else tensor.shape[POSITIONS]

    def append(self, new: Tensor, length: int, forgets: bool) -> Tensor:
        """Returns the latest `length` positions. With `forgets` it keeps only those, as a sliding window does."""
        count = new.shape[POSITIONS]
        if forgets:
            self.start = self.stop + count - length
        if self.stop + count > self.capacity:
            self._grow(new, self.stop - self.start, count)
        self.tensor.narrow(POSITIONS, self.stop, count).copy_(new)
        self.stop += count
        return self.tensor.narrow(POSITIONS, self.stop - length, length)

    def _grow(self, new: Tensor, kept: int, count: int) -> None:
        # What is written just once, as the keys of cross-attention are, needs no room to spare.
        capacity = kept + count + (max((kept + count) // 2, _LEAST_ROOM) if self.capacity else 0)
        tensor = new.new_empty((*new.shape[:POSITIONS], capacity, new.shape[-1]))
        if kept:
            tensor.narrow(POSITIONS, 0, kept).copy_(self.latest(kept))
        self.tensor, self.start, self.stop, self.capacity = tensor, 0, kept, capacity

    def latest(self, length: int) -> Tensor:
        return self.tensor.narrow(POSITIONS, self.stop - length, length)

    @property
    def content(self) -> Tensor:
        return self.latest(self.stop - self.start)


class RankCache(dict[str, Buffer]):
    """One rank's buffers, by slot."""

    forgets = True  # not while a rollback may need the positions that have left a window

    def write(self, slot: str, new: Tensor, length: int) -> Tensor:
        if slot not in self:
            self[slot] = Buffer()
        return self[slot].append(new, length, self.forgets)

    def read(self, slot: str, length: int) -> Tensor:
        return self[slot].latest(length)


@dataclass(frozen=True, eq=False)
class Placement:
    """Where a slot lies: on which pipeline ranks, and how the other axes shard it."""

    holders: frozenset[int]
    grid: Grid
    dims: Dims
    layout: Layout
    _splits: dict[Coordinates, list[tuple[int, Split]]] = field(default_factory=dict)

    def splits(self, at: Coordinates) -> list[tuple[int, Split]]:
        if at not in self._splits:
            self._splits[at] = self.grid.splits(self.dims, self.layout, at)
        return self._splits[at]

    @cached_property
    def sharding(self) -> list[Any]:
        """Equal for placements that give each rank the same part, whatever their lengths and their factors."""
        factors, splits = factors_of(self.dims), self.splits((0,) * len(self.layout))
        return [(axis, split, factors[self.layout[axis]][1].batch and self.grid.batch_axes) for axis, split in splits]

    def part(self, full: Tensor, at: Coordinates, dim: int | None = None) -> Tensor:
        """A rank's shard; with `dim`, of a tensor that is full along that dimension alone."""
        for axis, split in self.splits(at):
            full = split.take(full, at[axis]) if dim in (None, split.dim) else full
        return full

    def joined(self, part: Tensor, at: Coordinates, communicator: Communicator, dim: int | None = None) -> Tensor:
        """The reverse of `part`."""
        for axis, split in reversed(self.splits(at)):
            if dim in (None, split.dim):
                packing = Packing([split], [part.shape], at[axis])
                (part,) = gather(communicator, self.grid.axes[axis].name, packing, [part], part.dtype)()
        return part

    def local_rows(self, index: Tensor) -> dict[Coordinates, Tensor] | None:
        """For each shard of the samples, `index` within that shard. None if a sample would have to change ranks."""
        rows, found = torch.arange(len(index), device=index.device), {}
        for at in itertools.product(*(range(axis.size if i in self._row_axes else 1) for i, axis in self._axes)):
            own = self.part(rows, at, 0)
            places = torch.full_like(rows, -1).index_copy_(0, own, rows[: len(own)])
            found[at] = places[index[own]]
        return None if self._row_axes and (torch.cat(list(found.values())) < 0).any() else found

    def row_shard(self, at: Coordinates) -> Coordinates:
        return tuple([index if axis in self._row_axes else 0 for axis, index in enumerate(at)])

    @property
    def _axes(self) -> Iterable[tuple[int, Any]]:
        return enumerate(self.grid.axes)

    @cached_property
    def _row_axes(self) -> set[int]:
        return {axis for axis, split, _ in self.sharding if split.dim == 0}


def placements(executable: Executable, grid: Grid) -> dict[str, Placement]:
    """Where a program reads and writes each slot."""
    if executable not in _SLOTS:
        found: dict[str, tuple[frozenset[int], Dims, Layout]] = {}
        for each in executable.lowered.instructions:
            if isinstance(each, (ReadCache, WriteCache)):
                holders = {executable.context.state.stage_ranks[each.place.stage], *found.get(each.slot, [()])[0]}
                found[each.slot] = frozenset(holders), each.results[0].dims, each.results[0].layout
        _SLOTS[executable] = {
            key: [slot for slot in found if found[slot] == key] for key in dict.fromkeys(found.values())
        }
    placed = (
        (Placement(holders, grid, dims, layout), slots) for (holders, dims, layout), slots in _SLOTS[executable].items()
    )
    return {slot: placement for placement, slots in placed for slot in slots}


class ShardedCache:
    """All slots of one cache, on the ranks that this process has. Ranks must call its methods together."""

    def __init__(self, mesh: Callable[[], Mesh], on_ranks: OnRanks) -> None:
        self._mesh, self._on_ranks = mesh, on_ranks  # the mesh may not be known before the first plan
        self._ranks: dict[int, RankCache] = {}
        self._placed: dict[str, Placement] = {}
        self._full: dict[str, Tensor] = {}  # what the cache came with, until a program says where it wants that
        self._forgets = True
        self._reordered: tuple[Any, dict[Placement, Any]] = None, {}

    def of(self, rank: int) -> RankCache:
        cache = self._ranks.setdefault(rank, RankCache())
        cache.forgets = self._forgets
        return cache

    def record_past(self) -> None:
        self._forgets = False
        for cache in self._ranks.values():
            cache.forgets = False

    def _holds(self, rank: int, placement: Placement) -> bool:
        return self._mesh().coordinates(rank).get(PIPELINE, 0) in placement.holders

    def drop(self, slot: str) -> None:
        for table in (self._placed, self._full, *self._ranks.values()):
            table.pop(slot, None)  # type: ignore[attr-defined]

    def is_full(self, slot: str) -> bool:
        """Whether the slot is still as it was `put`."""
        return slot in self._full

    def put(self, slot: str, full: Tensor) -> None:
        self.drop(slot)
        self._full[slot] = full

    def full(self, slot: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The latest positions of a slot, with all samples and heads, on every rank."""
        length, mesh = shape[POSITIONS], self._mesh
        if slot in self._full:
            return Buffer(self._full[slot]).latest(length)
        placement = self._placed[slot]

        def collect(rank: int, communicator: Communicator) -> Tensor:
            full = torch.empty(shape, dtype=dtype, device=device)
            if self._holds(rank, placement):
                full.copy_(placement.joined(self.of(rank).read(slot, length), locate(mesh(), rank), communicator))
            pipelined = mesh().size(PIPELINE) > 1
            return communicator.broadcast(full, PIPELINE, min(placement.holders))() if pipelined else full

        return self._on_ranks(collect)[0]

    @lasting()
    def arrange(self, wanted: Mapping[str, Placement], ranks: Iterable[int], full: Callable[[str], Tensor]) -> None:
        """Puts the slots where a program expects them. `full` gathers one."""
        for slot, placement in wanted.items():
            now = self._placed.get(slot)
            if slot in self._full or (now and (now.holders, now.sharding) != (placement.holders, placement.sharding)):
                tensor = full(slot)
                self.drop(slot)
                for rank in ranks:
                    if self._holds(rank, placement):
                        self.of(rank)[slot] = Buffer(placement.part(tensor, locate(self._mesh(), rank)).clone())
            self._placed[slot] = placement

    def crop(self, slot: str, count: int, kept: int) -> None:
        """Removes the latest `count` positions, and all but `kept` of the others."""
        if slot in self._full:
            self._full[slot] = self._full[slot][..., : -count or None, :]
        for buffer in (cache[slot] for cache in self._ranks.values() if slot in cache):
            buffer.stop -= count
            buffer.start = max(buffer.start, buffer.stop - kept)

    def reorder(self, slot: str, index: Tensor) -> None:
        """Sample `i` takes over the content of sample `index[i]`. Ranks communicate only if a sample changes ranks."""
        if slot in self._full:
            self._full[slot] = self._full[slot].index_select(0, index.to(self._full[slot].device))
            return
        placement, mesh = self._placed[slot], self._mesh()
        if self._reordered[0] is not index:  # All layers are given the same one.
            self._reordered = index, {}
        if placement not in (known := self._reordered[1]):
            known[placement] = placement.local_rows(index)

        def select(rank: int, communicator: Any) -> None:
            if slot in self._ranks[rank]:
                content, at = self._ranks[rank][slot].content, locate(mesh, rank)
                if rows := known[placement]:
                    content.copy_(content.index_select(0, rows[placement.row_shard(at)].to(content.device)))
                else:
                    rows = placement.part(index, at, 0).to(content.device)
                    content.copy_(placement.joined(content, at, communicator, 0).index_select(0, rows))

        if known[placement]:
            for rank in self._ranks:
                select(rank, None)
        else:
            self._on_ranks(select)
