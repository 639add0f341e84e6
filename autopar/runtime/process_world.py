"""This process as one rank of a real mesh, over `torch.distributed`."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autopar.ir.mesh import PIPELINE, Mesh
from autopar.runtime.communicator import Pending

T = TypeVar("T")
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


def local_device() -> torch.device:
    on_gpu = "nccl" in dist.get_backend() and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


@cache
def device_mesh_of(mesh: Mesh, world: Any) -> DeviceMesh:
    """One a mesh and default group, since each makes process groups."""
    return DeviceMesh(
        local_device().type, torch.tensor(mesh.process_ids).view(mesh.shape), mesh_dim_names=mesh.dim_names
    )


def own_group(mesh: Mesh, dims: Sequence[str], timeout: float) -> Any:
    """A new process group of the ranks that differ from this one along `dims` alone. Every rank must call it."""
    ids = torch.tensor(mesh.process_ids).view(mesh.shape)
    positions = [mesh.dim_names.index(dim) for dim in dims]
    lines = ids.movedim(positions, list(range(-len(dims), 0))).reshape(
        -1, ids.numel() // mesh.select(**dict.fromkeys(dims, 0)).size()
    )
    return dist.new_subgroups_by_enumeration(lines.tolist(), timeout=timedelta(seconds=timeout))[0]


@cache
def process_world(mesh: Mesh, timeout: float, world: Any) -> "ProcessWorld":
    return ProcessWorld(mesh, timeout)


class ProcessWorld:
    def __init__(self, mesh: Mesh, timeout: float) -> None:
        self.mesh, self.rank = mesh, dist.get_rank()
        self.communicators = {self.rank: ProcessCommunicator(mesh, timeout)}

    def run(self, work: Callable[[int], T]) -> list[T]:
        return [work(self.rank)]


def _then(work: Any, result: T) -> Pending[T]:
    def wait() -> T:
        work.wait()
        return result

    return wait


class ProcessCommunicator:
    def __init__(self, mesh: Mesh, timeout: float) -> None:
        self.rank, self._index = dist.get_rank(), mesh.coordinates(dist.get_rank())
        dims = [dim for dim in mesh.dim_names if mesh.size(dim) > 1]
        self._groups = {dim: own_group(mesh, [dim], timeout) for dim in dims}
        # A group numbers its ranks in ascending order, which a mesh need not.
        lines = {dim: mesh.line(self.rank, dim) for dim in dims}
        self._numbers = {dim: [sorted(line).index(rank) for rank in line] for dim, line in lines.items()}
        if PIPELINE in dims:
            # NCCL runs a pair's sends and receives in one queue, where a receive posted early would hold up a send.
            # With one group a direction, each queue holds one kind.
            self._channels = {upward: own_group(mesh, [PIPELINE], timeout) for upward in (True, False)}
            self._connect(mesh.size(PIPELINE))

    def _connect(self, count: int) -> None:
        """NCCL blocks at a pair's first message until both ends have come, so all pairs meet once, in one order."""
        token, here = torch.zeros(1, device=local_device()), self._index[PIPELINE]
        for source in range(count):
            for target in range(count):
                if source != target and here in (source, target):
                    (self.send(token, target) if here == source else self.receive(token, source))()

    def _by_number(self, dim: str, items: Sequence[T]) -> list[T]:
        return [item for _, item in sorted(zip(self._numbers[dim], items), key=lambda pair: pair[0])]

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        return _then(dist.all_reduce(tensor, _REDUCTIONS[reduction], self._groups[dim], async_op=True), tensor)

    def all_gather(self, part: Tensor, dim: str, counts: Sequence[int]) -> Pending[Sequence[Tensor]]:
        if len(set(counts)) > 1:
            return self.all_to_all([part] * len(counts), dim, counts)
        whole = part.new_empty(len(counts), counts[0])
        work = dist.all_gather(list(whole), part, self._groups[dim], async_op=True)
        return _then(work, [whole[number] for number in self._numbers[dim]])

    def reduce_scatter(self, parts: Sequence[Tensor], dim: str) -> Pending[Tensor]:
        mine = torch.empty_like(parts[self._index[dim]])
        if mine.is_cuda:
            return _then(
                dist.reduce_scatter(mine, self._by_number(dim, parts), group=self._groups[dim], async_op=True), mine
            )
        # Gloo's own reduce-scatter is an all-reduce of everything.
        arrived = self.all_to_all(parts, dim, [mine.numel()] * len(parts))
        return lambda: torch.sum(torch.stack(list(arrived())), 0, out=mine)

    def all_to_all(self, parts: Sequence[Tensor], dim: str, counts: Sequence[int]) -> Pending[Sequence[Tensor]]:
        parts, counts = self._by_number(dim, parts), self._by_number(dim, counts)
        arrived, sizes = parts[0].new_empty(sum(counts)), [part.numel() for part in parts]
        work = dist.all_to_all_single(arrived, torch.cat(parts), counts, sizes, self._groups[dim], async_op=True)
        pieces = arrived.split(counts)
        return _then(work, [pieces[number] for number in self._numbers[dim]])

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]:
        work = dist.broadcast(tensor, group=self._groups[dim], async_op=True, group_src=self._numbers[dim][root])
        return _then(work, tensor)

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        channel = self._channels[peer > self._index[PIPELINE]]
        return _then(channel.send([tensor], self._numbers[PIPELINE][peer], 0), tensor)

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]:
        channel = self._channels[peer < self._index[PIPELINE]]
        return _then(channel.recv([tensor], self._numbers[PIPELINE][peer], 0), tensor)
