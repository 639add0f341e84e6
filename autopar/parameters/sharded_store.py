"""The model's parameters on real ranks. All ranks start from rank 0's values.

Until the first plan, a parameter is sharded evenly over all ranks, so that no GPU ever holds the full model. On CPUs,
where the model is in memory already, one that came with values stays replicated instead.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar.distributed.agreement import digest, meet
from autopar.distributed.axis_groups import as_bytes
from autopar.distributed.peers import peers
from autopar.distributed.process_world import device_mesh_of
from autopar.errors import ExecutionError
from autopar.ir.layout import REPLICATED, Factor, axes_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import Storage
from autopar.parameters.replacement import GuardedForward, supersede
from autopar.parameters.sharded import as_parameter, local_part, relayout
from autopar.parameters.sharded.layout import ShardMemory, make_provisional
from autopar.parameters.sharded.tensor import full_tensor_of, over
from autopar.parameters.store import StoredTypes, Weights, lasting


class ShardedWeights(Weights):
    def __init__(self, module: nn.Module, mesh: Mesh, device: torch.device, types: StoredTypes, spread: bool) -> None:
        super().__init__(module, device, types)
        self.rank = dist.get_rank()
        self._arranged: Mapping[str, Storage] | None = None  # the layouts that the parameters have, from a plan
        meet(peers(), "compile")
        self._check_same_model(mesh)
        self.device_mesh = device_mesh_of(mesh, device.type, dist.group.WORLD)
        self._agree_on_attributes()
        self._replay_attributes()
        loads = [0] * mesh.size(PIPELINE)
        for name in self.own_dtypes:
            parameter, dtype = self.get(name), self.dtype_of(name)
            storage = _provisional(mesh, parameter.shape, loads if spread or name in self.absent else None)
            if name in self.absent:
                local = torch.empty(storage.local_shape(self.rank), dtype=dtype, device="meta")
            elif spread:
                local = local_part(self._first(parameter.detach()), storage, self.rank).to(dtype)
            else:
                local = self._first(parameter.detach()).to(dtype)
            stored = as_parameter(local, storage, self.device_mesh, parameter.requires_grad)
            stored.memory.fill = self.materialize if name in self.absent else None
            if parameter.stride() != stored.stride():
                stored.original_strides = parameter.stride()
            self.put(name, supersede(parameter, stored))
        for name in self.buffer_names:
            if name not in self.absent:
                self.put(name, self._first(self.get(name)))
        vars(module)["forward"] = GuardedForward(module)
        self._seal()

    def _attributes(self) -> list[tuple[str, Tensor]]:
        return [
            (f"{prefix}.{name}", value)
            for prefix, module in self.module.named_modules()
            for name, value in vars(module).items()
            if type(value) is Tensor and not (value.is_meta or value.requires_grad or value.is_sparse)
        ]

    def _check_same_model(self, mesh: Mesh) -> None:
        named = itertools.chain(self.module.named_parameters(), self.module.named_buffers(), self._attributes())
        mine = [f"{name}: {tuple(tensor.shape)} {tensor.dtype}{' meta' * tensor.is_meta}" for name, tensor in named]
        mine.insert(0, f"the mesh ({mesh})")
        everyones = peers().objects(mine) if len(set(peers().objects(digest(mine)))) > 1 else []
        for rank, other in enumerate(everyones):
            for first, second in itertools.zip_longest(everyones[0], other):
                if first != second:
                    raise ExecutionError(
                        f"The ranks built different models: rank 0 has {first}, rank {rank} has {second}."
                    )

    def _agree_on_attributes(self) -> None:
        for _, tensor in self._attributes():
            first = self._agree(tensor.clone())
            if not torch.equal(first, tensor):
                tensor.data = first

    def _agree(self, tensor: Tensor) -> Tensor:
        return self._first(tensor).to(tensor.device)

    def _first(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, on this rank's device."""
        moved = tensor.to(self.device)
        peers().broadcast(as_bytes(shared := moved.contiguous()))
        # In place, so that buffers which share memory go on doing so.
        return moved.copy_(shared) if all(moved.stride()) else shared

    def arrange(self) -> None:
        if self._arranged is self.storage or not self.storage:
            return
        for parameter in self._parameters:
            make_provisional(parameter.memory.distribution)
        self.device_mesh = device_mesh_of(next(iter(self.storage.values())).mesh, self.device.type, dist.group.WORLD)
        with lasting():
            # A rank may get all of its new shards before it gives up most of its old ones, so those wait on the host.
            for memory in (self.get(name).memory for name in self.storage if name not in self.absent):
                memory.local = memory.local if memory.distribution.everywhere else memory.local.cpu()
            for name, stored in self.storage.items():
                parameter = self.get(name)
                if name in self.absent:
                    local = torch.empty(stored.local_shape(self.rank), dtype=parameter.dtype, device="meta")
                else:
                    parameter.memory.local = parameter.memory.local.to(self.device)
                    local = local_part(full_tensor_of(parameter.memory), stored, self.rank)
                relayout(parameter, local, stored, self.device_mesh)
        self._arranged = self.storage

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        parameter = self.get(name)
        stored = parameter.storage_layout
        if value is None:
            local = torch.zeros(stored.local_shape(self.rank), dtype=parameter.dtype, device=self.device)
        else:
            local = local_part(value, stored, self.rank).to(self.device, parameter.dtype)
        relayout(parameter, local, stored, self.device_mesh, provisional=not self._arranged)
        parameter.memory.fill = None

    def shards(self, rank: int) -> dict[str, Tensor]:
        return {name: parameter.memory.local for name, parameter in zip(self.own_dtypes, self._parameters)}

    def gradients(self, names: Collection[str], by_rank: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        found, gradients = by_rank[0], dict[str, Tensor]()
        for name in names:
            memory = self.get(name).memory
            local = found.pop(name, None)
            if local is None:
                local = memory.local.new_empty(0)
            elif local.dtype != memory.local.dtype:
                local = local.to(memory.local.dtype)
            gradients[name] = over(ShardMemory(local.contiguous(), memory.distribution))
        return gradients


def _provisional(mesh: Mesh, shape: Sequence[int], loads: list[int] | None) -> Storage:
    """A layout until the first plan: replicated or, given `loads`, sharded on the least loaded pipeline rank."""
    dims = tuple((Factor(size),) if size != 1 else () for size in shape)
    sizes, axes = [size for size in shape if size != 1], len(axes_of(mesh)) - 1
    if loads is None or not sizes:
        return Storage(mesh, dims, (REPLICATED,) * (axes + 1), tuple(range(mesh.size(PIPELINE))))
    holder = loads.index(min(loads))
    loads[holder] += torch.Size(shape).numel()
    return Storage(mesh, dims, (*[sizes.index(max(sizes))] * axes, REPLICATED), (holder,))
