"""This process as one rank of a real mesh, over `torch.distributed`."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autopar.distributed.axis_groups import AxisGroup, DirectAxisGroup, as_bytes
from autopar.distributed.communicator import Pending, Sizes, then
from autopar.distributed.groups import GLOO, NCCL, new_group, unbound
from autopar.distributed.host import keep_freed_memory
from autopar.ir.mesh import PIPELINE, Mesh

T = TypeVar("T")
AXIS_GROUPS = {"cuda": AxisGroup, "cpu": DirectAxisGroup}
_UNUSED_TAG = 1


@cache
def device_mesh_of(mesh: Mesh, device_type: str, world: Any) -> DeviceMesh:
    """The mesh as torch's. It is cached for each default group `world`, since making one makes process groups."""
    with unbound():
        return DeviceMesh(device_type, torch.tensor(mesh.process_ids).view(mesh.shape), mesh_dim_names=mesh.dim_names)


def own_group(mesh: Mesh, dims: Sequence[str], timeout: float, backend: str | None = None) -> Any:
    """A new process group of the ranks that differ from this one along `dims` alone. Every rank must call it."""
    ids = torch.tensor(mesh.process_ids).view(mesh.shape)
    positions = [mesh.dim_names.index(dim) for dim in dims]
    members = ids.movedim(positions, list(range(-len(dims), 0))).reshape(-1, math.prod(map(mesh.size, dims)))
    return new_group(members.tolist(), backend, timeout)


@cache
def process_world(mesh: Mesh, device: torch.device, timeout: float, world: Any) -> "ProcessWorld":
    return ProcessWorld(mesh, device, timeout)


class ProcessWorld:
    def __init__(self, mesh: Mesh, device: torch.device, timeout: float) -> None:
        self.mesh, self.rank = mesh, dist.get_rank()
        if device.type == "cpu":
            keep_freed_memory()
        self.communicator = ProcessCommunicator(mesh, device, timeout)
        self.communicators = {self.rank: self.communicator}

    def run(self, work: Callable[[int], T]) -> list[T]:
        return [work(self.rank)]


class ProcessCommunicator:
    """`connect` must come before any call along a dimension, or between a pair of pipeline ranks."""

    def __init__(self, mesh: Mesh, device: torch.device, timeout: float) -> None:
        self.rank, self._index = dist.get_rank(), mesh.coordinates(dist.get_rank())
        self._mesh, self._device, self._timeout = mesh, device, timeout
        self._groups: dict[str, AxisGroup] = {}
        self._channels: dict[bool, AxisGroup] = {}  # a group for each direction, so that neither holds up the other
        self._pairs: set[tuple[int, int]] = set()
        self._connected: list[tuple[AxisGroup, int]] = []  # each with a member at the other end

    def connect(self, dims: Iterable[str], pairs: Iterable[tuple[int, int]]) -> None:
        """Makes the communicators that are missing. That blocks until both ends have come, so all go in one order."""
        token = torch.zeros(1, device=self._device)
        for dim in (dim for dim in dims if dim not in self._groups):
            group = self._groups[dim] = self._new_group(dim)
            group.all_reduce(token, "sum")()
            self._connected.append((group, 0 if group.member else 1))
        for sender, receiver in (pair for pair in pairs if pair not in self._pairs):
            self._pairs.add((sender, receiver))
            if (upward := sender < receiver) not in self._channels:
                self._channels[upward] = self._new_group(PIPELINE)
            if (here := self._index[PIPELINE]) in (sender, receiver):
                (self.send(token, receiver) if here == sender else self.receive(token, sender))()
                self._connected.append((self._channels[upward], sender + receiver - here))

    def _new_group(self, dim: str) -> AxisGroup:
        ranks, kind = self._mesh.axis_group(self.rank, dim), self._device.type
        numbers = {rank: number for number, rank in enumerate(sorted(ranks))}
        group = own_group(self._mesh, [dim], self._timeout, NCCL if kind == "cuda" else GLOO)
        return AXIS_GROUPS[kind](group, [numbers[rank] for rank in ranks], self._index[dim], self._device)

    def hang_up(self) -> None:
        """After a failure, wakes the CPU ranks that wait for this one. Gloo closes a group when a wait times out."""
        for axis, member in self._connected if self._device.type == "cpu" else ():
            with suppress(RuntimeError):
                axis.group.recv([torch.empty(1)], axis.numbers[member], _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        return self._groups[dim].all_reduce(tensor, reduction) if tensor.numel() else lambda: tensor

    def all_gather(self, row: Tensor, rows: Tensor, dim: str) -> Pending[object]:
        return self._groups[dim].all_gather(row, rows) if rows.numel() else lambda: None

    def reduce_scatter(self, rows: Tensor, row: Tensor, dim: str) -> Pending[object]:
        return self._groups[dim].reduce_scatter(rows, row) if rows.numel() else lambda: None

    def all_to_all(self, sent: Tensor, rows: Tensor, dim: str) -> Pending[object]:
        return self._groups[dim].all_to_all(sent, rows) if rows.numel() else lambda: None

    def exchange(self, sent: Tensor, into: Tensor, sizes: Sizes, dim: str) -> Pending[object]:
        return self._groups[dim].exchange(sent, into, sizes)

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]:
        return self._groups[dim].broadcast(tensor, root) if tensor.numel() else lambda: tensor

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        return self._message("send", tensor, peer, peer > self._index[PIPELINE])

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]:
        return self._message("recv", tensor, peer, peer < self._index[PIPELINE])

    def _message(self, call: str, tensor: Tensor, peer: int, upward: bool) -> Pending[Tensor]:
        if not tensor.numel():
            return lambda: tensor
        channel = self._channels[upward]
        return then(getattr(channel.group, call)([as_bytes(tensor)], channel.numbers[peer], 0).wait, tensor)
