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
from autopar.runtime.communicator import Blocks, Pending, then
from autopar.runtime.host import keep_freed_memory, patient_threads
from autopar.runtime.process_groups import DirectLine, NativeLine

T = TypeVar("T")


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
    with patient_threads():
        return dist.new_subgroups_by_enumeration(lines.tolist(), timeout=timedelta(seconds=timeout))[0]


@cache
def process_world(mesh: Mesh, timeout: float, world: Any) -> "ProcessWorld":
    return ProcessWorld(mesh, timeout)


class ProcessWorld:
    def __init__(self, mesh: Mesh, timeout: float) -> None:
        self.mesh, self.rank = mesh, dist.get_rank()
        if local_device().type == "cpu":
            keep_freed_memory()
        self.communicators = {self.rank: ProcessCommunicator(mesh, timeout)}

    def run(self, work: Callable[[int], T]) -> list[T]:
        return [work(self.rank)]


class ProcessCommunicator:
    def __init__(self, mesh: Mesh, timeout: float) -> None:
        self.rank, self._index = dist.get_rank(), mesh.coordinates(dist.get_rank())
        dims = [dim for dim in mesh.dim_names if mesh.size(dim) > 1]
        kind = NativeLine if local_device().type == "cuda" else DirectLine
        self._lines: dict[str, NativeLine] = {}
        for dim in dims:
            line = mesh.line(self.rank, dim)
            numbers = [sorted(line).index(rank) for rank in line]
            self._lines[dim] = kind(own_group(mesh, [dim], timeout), numbers, self._index[dim])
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

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        return self._lines[dim].all_reduce(tensor, reduction)

    def all_gather(self, sent: Blocks, into: Sequence[Blocks], dim: str) -> Pending[object]:
        return self._lines[dim].all_gather(sent, into)

    def reduce_scatter(self, sent: Sequence[Blocks], into: Blocks, dim: str) -> Pending[object]:
        return self._lines[dim].reduce_scatter(sent, into)

    def all_to_all(self, sent: Sequence[Blocks], into: Sequence[Blocks], dim: str, like: Tensor) -> Pending[object]:
        return self._lines[dim].all_to_all(sent, into, like)

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]:
        return self._lines[dim].broadcast(tensor, root)

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        channel = self._channels[peer > self._index[PIPELINE]]
        return then(channel.send([tensor], self._lines[PIPELINE].numbers[peer], 0).wait, tensor)

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]:
        channel = self._channels[peer < self._index[PIPELINE]]
        return then(channel.recv([tensor], self._lines[PIPELINE].numbers[peer], 0).wait, tensor)
