"""Stored parameters, their gradients and their optimizer state on real ranks.

weight = as_parameter(full, replicated, device_mesh, requires_grad=True)
optimizer = torch.optim.AdamW([weight])
relayout(weight, local_part(full, storage, rank), storage, device_mesh)     # the first plan shards it
weight.grad = torch.ones_like(weight)                                       # sharded alike
optimizer.step()
"""

import torch
from torch.distributed.device_mesh import DeviceMesh

from autopar.errors import PlanError
from autopar.ir.storage import Storage
from autopar.parameters.sharded.assignment import as_plain
from autopar.parameters.sharded.layout import Distribution, ShardMemory, blocks_of, distribution_of, take
from autopar.parameters.sharded.ops import choose_handler
from autopar.parameters.sharded.tensor import HANDLERS, ShardedTensor, laid_out, over

__all__ = ["ShardedTensor", "as_parameter", "as_plain", "local_part", "relayout"]

HANDLERS.choose = choose_handler


def local_part(full: torch.Tensor, storage: Storage, rank: int) -> torch.Tensor:
    """That rank's shard, as a fresh contiguous tensor."""
    return take(full.detach(), blocks_of(storage, rank), storage.local_shape(rank))


def as_parameter(local: torch.Tensor, storage: Storage, device_mesh: DeviceMesh, requires_grad: bool) -> ShardedTensor:
    """An `nn.Parameter` over `local`. If that is on the meta device, the parameter still names the mesh's device."""
    distribution = distribution_of(storage, device_mesh, provisional=True)
    memory = ShardMemory(_checked(local, distribution), distribution, of_parameter=True)
    return torch.nn.Parameter(over(memory), requires_grad)  # type: ignore[return-value]


def relayout(
    parameter: ShardedTensor, local: torch.Tensor, storage: Storage, device_mesh: DeviceMesh, provisional: bool = False
) -> None:
    """Gives a parameter another layout. It stays the same object, so optimizers, hooks and references to it hold.

    Its aliases and its gradient change with it; optimizer state follows at its next use.
    """
    distribution, memory, gradient = distribution_of(storage, device_mesh), parameter.memory, parameter.grad
    if distribution.shape != parameter.shape or local.dtype != parameter.dtype:
        raise PlanError(
            f"A {parameter.dtype} parameter of shape {tuple(parameter.shape)} cannot be laid out as a {local.dtype} "
            f"one of shape {tuple(distribution.shape)}."
        )
    memory.local = _checked(local, distribution)
    memory.distribution = distribution_of(storage, device_mesh, provisional or local.is_meta)
    if not local.is_meta and local.device != parameter.device:
        parameter.data = over(memory)
    if gradient is not None:
        parameter.grad = over(ShardMemory(laid_out(gradient, distribution).local.to(parameter.device), distribution))


def _checked(local: torch.Tensor, distribution: Distribution) -> torch.Tensor:
    if tuple(local.shape) != distribution.local_shape:
        raise PlanError(
            f"Rank {distribution.rank} holds {distribution.local_shape} of a tensor of shape "
            f"{tuple(distribution.shape)} in this layout, not {tuple(local.shape)}."
        )
    return local.detach().contiguous()
