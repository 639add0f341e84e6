"""A rank's parameters as its programs read them: gathered from their stored shards, and cast, a group at a time."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from autopar.ir.geometry import Coordinates, Split
from autopar.ir.layout import REPLICATED, Layout, placed
from autopar.ir.storage import Storage
from autopar.passes.lowered import Group
from autopar.runtime.communicator import Communicator, Pending
from autopar.runtime.resharding import gather


def cuts(storage: Storage, axes: Sequence[int], at: Coordinates) -> dict[int, Split]:
    """How each of `axes`, finest first, divides a parameter on its way to its stored layout."""
    layout: Layout = storage.layout
    splits = {}
    for axis in axes:
        splits[axis] = storage.grid.split(storage.dims, layout, axis, at)
        layout = placed(layout, axis, REPLICATED)
    return splits


class Gatherer:
    """The fixed part: which groups there are, and how their parameters are cut."""

    def __init__(self, groups: Sequence[Group], storage: Mapping[str, Storage], at: Coordinates, names: Sequence[str]):
        self.groups, self.axis_names, self.at = groups, names, at
        self.group_of = {name: index for index, group in enumerate(groups) for name in group.names}
        self.splits = {name: cuts(storage[name], group.gathered, at) for group in groups for name in group.names}


class Parameters:
    """One step's gathered copies."""

    def __init__(self, gatherer: Gatherer, stored: Mapping[str, Tensor], communicator: Communicator) -> None:
        self.gatherer, self.stored, self.communicator = gatherer, stored, communicator
        self.ready: dict[str, Tensor] = {}
        self._pending: dict[int, Callable[[], list[Tensor]]] = {}

    def unshard(self, index: int) -> None:
        group = self.gatherer.groups[index]
        if index in self._pending or group.names[0] in self.ready:
            return
        shards = [self.stored[name] for name in group.names]
        shards = [shard if shard.dtype == group.dtype else shard.to(group.dtype) for shard in shards]
        if group.gathered:
            self._pending[index] = self._gather(group, shards, group.gathered[0])
        else:
            self.ready.update(zip(group.names, shards))

    def reshard(self, index: int) -> None:
        self._complete(index)
        for name in self.gatherer.groups[index].names:
            self.ready.pop(name, None)

    def release(self) -> None:
        for index in list(self._pending):
            self._complete(index)
        self.ready.clear()

    def get(self, name: str) -> Tensor:
        if name not in self.ready:
            self.unshard(self.gatherer.group_of[name])
            self._complete(self.gatherer.group_of[name])
        return self.ready[name]

    def _complete(self, index: int) -> None:
        if index in self._pending:
            group, tensors = self.gatherer.groups[index], self._pending.pop(index)()
            for axis in group.gathered[1:]:
                tensors = self._gather(group, tensors, axis)()
            self.ready.update(zip(group.names, tensors))

    def _gather(self, group: Group, shards: list[Tensor], axis: int) -> Pending[list[Tensor]]:
        splits = [self.gatherer.splits[name][axis] for name in group.names]
        return gather(self.communicator, self.gatherer.axis_names[axis], self.gatherer.at[axis], splits, shards)
