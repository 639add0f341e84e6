"""The model's parameters on real ranks. All ranks start from rank 0's values.

Until the first plan, a parameter that came with values stays whole on every rank. One that came without is spread over
all ranks, so that giving it values early (to save it, to read it) never puts the whole model on one.
"""

import itertools
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar.errors import ExecutionError
from autopar.ir.layout import REPLICATED, Factor, axes_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import Storage
from autopar.runtime.agreement import meet
from autopar.runtime.peers import peers
from autopar.runtime.process_world import device_mesh_of
from autopar.runtime.sharded import as_parameter, local_part, relay
from autopar.runtime.sharded.layout import Memory
from autopar.runtime.sharded.tensor import over, whole_of
from autopar.runtime.takeover import GuardedForward, supersede
from autopar.runtime.weights import Weights, lasting


class ShardedWeights(Weights):
    def __init__(self, module: nn.Module, mesh: Mesh, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(module, device, dtype)
        self.rank, self._arranged = dist.get_rank(), False
        meet(peers(), "compile")
        self._check_same_model(mesh)
        self.device_mesh = device_mesh_of(mesh, dist.group.WORLD)
        self._agree_on_attributes()
        self._replay_attributes()
        loads = [0] * mesh.size(PIPELINE)
        for name in self.own_dtypes:
            parameter, dtype = self.get(name), self.dtype_of(name)
            storage = _provisional(mesh, parameter.shape, loads if name in self.absent else None)
            if name in self.absent:
                local = torch.empty(storage.local_shape(self.rank), dtype=dtype, device="meta")
            else:
                local = self._agree(parameter.detach()).to(device, dtype)
            stored = as_parameter(local, storage, self.device_mesh, parameter.requires_grad)
            stored.memory.fill = self.materialize if name in self.absent else None
            self.put(name, supersede(parameter, stored))
        for name in self.buffer_names:
            if name not in self.absent:
                self.put(name, self._agree(self.get(name)).to(device))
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
        everyones = peers().objects([f"the mesh ({mesh})", *mine])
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
        """Rank 0's value."""
        shared = tensor.to(self.device).contiguous()
        peers().broadcast(shared.view(-1).view(torch.uint8))
        return shared.to(tensor.device)

    def arrange(self) -> None:
        if self._arranged or not self.storage:
            return
        self.device_mesh = device_mesh_of(next(iter(self.storage.values())).mesh, dist.group.WORLD)
        with lasting():
            for name, stored in self.storage.items():
                parameter = self.get(name)
                if name in self.absent:
                    local = torch.empty(stored.local_shape(self.rank), dtype=parameter.dtype, device="meta")
                else:
                    local = local_part(whole_of(parameter.memory), stored, self.rank)
                relay(parameter, local, stored, self.device_mesh)
        self._arranged = True

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        parameter = self.get(name)
        stored = parameter.storage_layout
        if value is None:
            local = torch.zeros(stored.local_shape(self.rank), dtype=parameter.dtype, device=self.device)
        else:
            local = local_part(value, stored, self.rank).to(self.device, parameter.dtype)
        relay(parameter, local, stored, self.device_mesh, provisional=not self._arranged)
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
            gradients[name] = over(Memory(local.contiguous(), memory.distribution))
        return gradients


def _provisional(mesh: Mesh, shape: Sequence[int], loads: list[int] | None) -> Storage:
    """Whole on every rank; or, given each pipeline rank's load so far, cut along all axes on the least loaded."""
    dims = tuple((Factor(size),) if size != 1 else () for size in shape)
    sizes, axes = [size for size in shape if size != 1], len(axes_of(mesh)) - 1
    if loads is None or not sizes:
        return Storage(mesh, dims, (REPLICATED,) * (axes + 1), tuple(range(mesh.size(PIPELINE))))
    holder = loads.index(min(loads))
    loads[holder] += torch.Size(shape).numel()
    return Storage(mesh, dims, (*[sizes.index(max(sizes))] * axes, REPLICATED), (holder,))
