"""What a `Storage` means on this rank: which blocks of the full tensor it holds, and how to get the rest.

A fused QKV weight of 4 heads, sharded by head over two ranks, is three blocks on each:

    rank 1:  full[2:4] -> local[0:2],  full[6:8] -> local[2:4],  full[10:12] -> local[4:6]
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from autopar.distributed.axis_groups import all_gather_single, as_bytes
from autopar.distributed.peers import peers
from autopar.errors import PlanError
from autopar.ir.layout import REPLICATED, axes_of, factors_of, shape_of, sharding_axes
from autopar.ir.mesh import PIPELINE
from autopar.ir.storage import Storage


class Block(NamedTuple):
    """One box of elements: where it lies in the full tensor, and where in the local one."""

    full: tuple[slice, ...]
    local: tuple[slice, ...]

    @property
    def offsets(self) -> torch.Size:
        return torch.Size(run.start for run in self.full)

    @property
    def sizes(self) -> torch.Size:
        return torch.Size(run.stop - run.start for run in self.full)


def blocks_of(storage: Storage, rank: int) -> tuple[Block, ...]:
    if not storage.holds(rank):
        return ()
    per_dim = []
    for runs in storage.ranges(rank):
        ends = itertools.accumulate(stop - start for start, stop in runs)
        per_dim.append([(slice(start, stop), slice(end - stop + start, end)) for (start, stop), end in zip(runs, ends)])
    return tuple(Block(tuple(w for w, _ in box), tuple(x for _, x in box)) for box in itertools.product(*per_dim))


def take(full: torch.Tensor, blocks: tuple[Block, ...], local_shape: tuple[int, ...]) -> torch.Tensor:
    local = full.new_empty(local_shape)
    for block in blocks:
        local[block.local] = full[block.full]
    return local


@dataclass(init=False, repr=False, unsafe_hash=True)
class _Irregular(Placement):
    """A placement that DTensor has no name for. It claims to be neither `Shard` nor `Replicate`."""

    description: str

    def __init__(self, description: str) -> None:
        super().__init__()
        self.description = description

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _Irregular, (self.description,)

    def __repr__(self) -> str:
        return self.description

    __str__ = __repr__


class Distribution:
    """A storage as this rank sees it. Equal storages share one, so dispatch compares them by identity.

    A `provisional` one is a parameter's before the first plan. Tensors made from such a parameter, like an optimizer's
    state, take on its final layout when they next meet it.
    """

    def __init__(self, storage: Storage, device_mesh: DeviceMesh, rank: int, provisional: bool) -> None:
        mesh = storage.mesh
        if mesh.size() != dist.get_world_size():
            raise PlanError(
                f"The mesh ({mesh}) has {mesh.size()} of the {dist.get_world_size()} processes, and the parameters' "
                "norms and checkpoints span them all. Compile on a mesh that holds every process."
            )
        self.storage, self.device_mesh, self.rank, self.provisional = storage, device_mesh, rank, provisional
        self.shape = torch.Size(map(int, shape_of(storage.dims)))
        self.local_shape = storage.local_shape(rank)
        self.owns = storage.owns(rank)
        self.on_all_stages = len(set(storage.holders)) == mesh.size(PIPELINE)
        self.everywhere = self.on_all_stages and all(placement == REPLICATED for placement in storage.layout)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return blocks_of(self.storage, self.rank)

    @cached_property
    def block_at(self) -> dict[torch.Size | None, Block]:
        return {block.offsets: block for block in self.blocks}

    @cached_property
    def device(self) -> torch.device:
        return torch.empty(0, device=self.device_mesh.device_type).device

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        storage = self.storage
        found = {axis.name: self._placement(factor) for axis, factor in zip(axes_of(storage.mesh), storage.layout)}
        if not self.on_all_stages:
            found[PIPELINE] = _Irregular(f"OnStages({', '.join(map(str, storage.holders))})")
        return tuple(found.get(name, Replicate()) for name in storage.mesh.dim_names)

    def _placement(self, index: int) -> Placement:
        if index == REPLICATED:
            return Replicate()
        storage, factors = self.storage, factors_of(self.storage.dims)
        dim, factor = factors[index]
        parts = math.prod(storage.grid.axes[axis].size for axis in sharding_axes(storage.layout, index))
        alone = all(other in (index, REPLICATED) or factors[other][0] != dim for other in storage.layout)
        outermost = all(other.size == 1 for other_dim, other in factors[:index] if other_dim == dim)
        as_chunks = factor.units % parts == 0 or (factor.units == self.shape[dim] and not factor.batch)
        if alone and outermost and as_chunks and len(factor.widths) == 1:
            return Shard(dim)
        return _Irregular(f"FactorShard(dim={dim}, units={factor.units}, widths={factor.widths})")

    def take(self, full: torch.Tensor) -> torch.Tensor:
        """This rank's shard, as a fresh contiguous tensor."""
        return take(full, self.blocks, self.local_shape)

    def gather(self, local: torch.Tensor, destination: int | None = None) -> torch.Tensor:
        """The full tensor, on every rank or only on `destination`. It is `local` itself if that is replicated."""
        if self.everywhere:
            return local
        full = torch.zeros(self.shape, dtype=local.dtype, device=self.device)
        for block in self.blocks if self.owns else ():
            full[block.full] = local[block.local]
        # Each element has one owner, so a sum of the bits is exact for every dtype, and needs no second buffer.
        bits = full.view(-1).view(torch.uint8 if full.nbytes % 4 or not full.nbytes else torch.int32)
        with (ranks := peers()).waiting():
            if destination is None:
                dist.all_reduce(bits, group=ranks.group_for(bits))
            else:
                dist.reduce(bits, destination, group=ranks.group_for(bits))
        return full.to(local.device)

    def from_all_ranks(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's `values`, stacked. Reducing these locally keeps NaNs, which a back end's maximum may drop."""
        flat = values.reshape(-1).to(self.device)
        stacked = flat.new_empty(self.storage.mesh.size(), len(flat))
        with (ranks := peers()).waiting():
            all_gather_single(as_bytes(stacked), as_bytes(flat.contiguous()), ranks.group_for(flat))
        return stacked.view(-1, *values.shape).to(values.device)


_shared: dict[tuple[Storage, DeviceMesh, int, bool], Distribution] = {}


def distribution_of(storage: Storage, device_mesh: DeviceMesh, provisional: bool = False) -> Distribution:
    key = storage, device_mesh, dist.get_rank(), provisional
    return _shared.get(key) or _shared.setdefault(key, Distribution(*key))


def make_provisional(distribution: Distribution) -> None:
    """Before a new plan: the tensors that have this layout will follow their parameters to the next one."""
    if not distribution.provisional:
        _shared.pop((distribution.storage, distribution.device_mesh, distribution.rank, False), None)
        distribution.provisional = True


@dataclass(eq=False, slots=True)
class ShardMemory:
    """A tensor's local shard. Aliases (`.data`, `state_dict()`, views) share it, so they follow a new layout."""

    local: torch.Tensor
    distribution: Distribution
    of_parameter: bool = False
    fill: Callable[[], None] | None = None  # gives values to a parameter that has none yet
