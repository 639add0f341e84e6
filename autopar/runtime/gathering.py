"""A rank's parameters as its programs read them: gathered from their stored shards, and cast, a group at a time."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from torch import Tensor

from autopar.distributed.communicator import Communicator, Pending
from autopar.distributed.resharding import Packing, gather
from autopar.ir.geometry import Coordinates, Grid, Split
from autopar.ir.layout import REPLICATED, Axis, Dims, Layout, placed
from autopar.ir.storage import Storage
from autopar.passes.lowered import GATHERS_IN_FLIGHT, Group


@lru_cache(maxsize=1024)  # layers repeat, and a split takes time in proportion to the group
def _split(axes: tuple[Axis, ...], dims: Dims, layout: Layout, axis: int, at: Coordinates) -> Split:
    return Grid(axes).split(dims, layout, axis, at)


def packings(stored: Sequence[Storage], axes: Sequence[int], at: Coordinates) -> dict[int, Packing]:
    """How parameters travel along each of `axes`, finest first, between their stored layouts and their full ones."""
    grid, layouts, found = stored[0].grid, [each.layout for each in stored], {}
    for axis in axes:
        splits = [_split(grid.axes, each.dims, layout, axis, at) for each, layout in zip(stored, layouts)]
        shapes = [grid.local_shape(each.dims, layout, at) for each, layout in zip(stored, layouts)]
        found[axis], layouts = Packing(splits, shapes, at[axis]), [placed(each, axis, REPLICATED) for each in layouts]
    return found


class Gatherer:
    """What all steps share: which groups of parameters are gathered, and how each is packed."""

    def __init__(self, groups: Sequence[Group], storage: Mapping[str, Storage], at: Coordinates, names: Sequence[str]):
        self.groups, self.axis_names = groups, names
        self.group_of = {name: index for index, group in enumerate(groups) for name in group.names}
        self.packings = [packings([storage[name] for name in group.names], group.gathered, at) for group in groups]


class Parameters:
    """One step's gathered copies. A gather holds a flat buffer until it is unpacked, so only a few run at once."""

    def __init__(self, gatherer: Gatherer, stored: Mapping[str, Tensor], communicator: Communicator) -> None:
        self.gatherer, self.stored, self.communicator = gatherer, stored, communicator
        self.ready: dict[str, Tensor] = {}
        self._queued: dict[int, None] = {}
        self._running: dict[int, Pending[list[Tensor]]] = {}

    def unshard(self, index: int) -> None:
        group = self.gatherer.groups[index]
        if index in self._running or all(map(self.ready.__contains__, group.names)):
            return
        if group.gathered:
            self._queued[index] = None
            self._start_queued()
        else:
            shards = ((name, self.stored[name]) for name in group.names)
            self.ready.update({name: x if x.dtype == group.dtype else x.to(group.dtype) for name, x in shards})

    def reshard(self, index: int) -> None:
        self._queued.pop(index, None)
        if index in self._running:
            self._running.pop(index)()
        for name in self.gatherer.groups[index].names:
            self.ready.pop(name, None)

    def release(self) -> None:
        self._queued.clear()
        for index in list(self._running):
            self.reshard(index)
        self.ready.clear()

    def get(self, name: str) -> Tensor:
        if name not in self.ready:
            index = self.gatherer.group_of[name]
            self.unshard(index)
            if index in self._queued:  # it goes first
                self._queued = {index: None} | self._queued
            while name not in self.ready:
                self._complete(index if index in self._running else next(iter(self._running)))
                self._start_queued()
        return self.ready[name]

    def _start_queued(self) -> None:
        while self._queued and len(self._running) < GATHERS_IN_FLIGHT:
            del self._queued[index := next(iter(self._queued))]
            group = self.gatherer.groups[index]
            self._running[index] = self._gather(index, group.gathered[0], [self.stored[name] for name in group.names])

    def _complete(self, index: int) -> None:
        group, tensors = self.gatherer.groups[index], self._running.pop(index)()
        for axis in group.gathered[1:]:
            tensors = self._gather(index, axis, tensors)()
        self.ready.update(zip(group.names, tensors))

    def _gather(self, index: int, axis: int, shards: list[Tensor]) -> Pending[list[Tensor]]:
        gatherer = self.gatherer
        dim, packing = gatherer.axis_names[axis], gatherer.packings[index][axis]
        return gather(self.communicator, dim, packing, shards, gatherer.groups[index].dtype)
