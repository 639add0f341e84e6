"""The model's parameters and buffers: taken over at `compile`, laid out at the first plan, and lent to each run.

On real ranks a parameter is a DTensor that holds this rank's shard. On a fake mesh it stays whole, and each rank is
lent its part.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar.errors import ExecutionError
from autopar.ir.geometry import Split
from autopar.ir.layout import REPLICATED, Factor, axes_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import Storage, locate
from autopar.runtime.deferred import is_deferred, replay
from autopar.runtime.process_world import device_mesh_of
from autopar.runtime.sharded import ShardedTensor, as_parameter, local_part, relay
from autopar.torch_private import foreach_add_

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def aliases_of(module: nn.Module) -> dict[str, str]:
    """Each further name of a tied tensor, with its first."""
    first: dict[int, str] = {}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {name: first[id(tensor)] for name, tensor in named if first.setdefault(id(tensor), name) != name}


def check_agreement(name: str, first: Tensor, second: Tensor) -> None:
    if torch.equal(first, second):
        return
    tolerance = torch.finfo(first.dtype).eps ** 0.5 if first.is_floating_point() and first.is_cuda else 0.0
    if not torch.allclose(first, second, tolerance, tolerance, equal_nan=True):  # CUDA adds in no fixed order
        raise ExecutionError(f"The replicas of {name} differ between ranks. A custom op or rule may be at fault.")


class Weights:
    """What real and fake meshes share: models without memory, and adding into `.grad`."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        self.module, self.device, self.stored_dtype = module, device, dtype
        self.storage: Mapping[str, Storage] = {}
        self.aliases = aliases_of(module)
        self.own_dtypes = {name: parameter.dtype for name, parameter in module.named_parameters()}
        self._tables = {
            f"{prefix}.{key}" if prefix else key: (table, key)
            for prefix, inner in module.named_modules(remove_duplicate=False)
            for table in (inner._parameters, inner._buffers)
            for key in table
        }
        named = [*module.named_parameters(), *module.named_buffers()]
        self.absent: dict[str, Tensor] = {name: tensor for name, tensor in named if tensor.is_meta}
        self.buffer_names = [name for name, _ in module.named_buffers()]
        self._fills: list[Callable[[], None]] = []
        self._filled: set[str] = set()

    def get(self, name: str) -> Any:
        table, key = self._tables[name]
        return table[key]

    def put(self, name: str, tensor: Tensor) -> None:
        for each in (name, *(alias for alias, first in self.aliases.items() if first == name)):
            table, key = self._tables[each]
            table[key] = tensor  # type: ignore[index]

    def dtype_of(self, name: str) -> torch.dtype:
        own = self.own_dtypes[name]
        return self.stored_dtype or own if own.is_floating_point else own

    def defer(self, fill: Callable[[], None], names: Collection[str]) -> bool:
        if self.absent:
            self._fills.append(fill)
            self._filled.update(self.aliases.get(name, name) for name in names)
        return bool(self.absent)

    def materialize(self) -> None:
        """Gives memory and values to whatever has none."""
        if not self.absent:
            return
        wanted = {name: tensor for name, tensor in self.absent.items() if name not in self._filled}
        lacking = [name for name, tensor in wanted.items() if not is_deferred(tensor)]
        if lacking:
            raise ExecutionError(
                f"{lacking[0]!r} is on the meta device and has no value ({len(lacking)} such tensors in all). Build the "
                "model under autopar.deferred_init(), or give it its values with autopar.load()."
            )
        for name in self._filled & self.absent.keys():
            self._install(name, None)
        for name, value in replay(wanted, agree=self._agree) if wanted else ():
            self._install(name, value)
            del value
        self.absent = {}
        while self._fills:
            self._fills.pop(0)()

    def _install(self, name: str, value: Tensor | None) -> None:
        like = self.absent[name]
        if name in self.own_dtypes:
            self._install_parameter(name, value)
        else:
            self.put(
                name,
                torch.zeros(like.shape, dtype=like.dtype, device=self.device)
                if value is None
                else value.to(self.device),
            )

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        raise NotImplementedError

    def _agree(self, tensor: Tensor) -> Tensor:
        return tensor

    def lay_out(self, storage: Mapping[str, Storage]) -> None:
        self.storage = storage

    def shards(self, rank: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def gradients(self, names: Collection[str], by_rank: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """The ranks' shards of the gradients, as tensors of their parameters' kind."""
        raise NotImplementedError

    def add_gradients(self, gradients: dict[str, Tensor]) -> None:
        hooked, sums, terms = {}, [], []
        for name, gradient in gradients.items():
            parameter = self.get(name)
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                hooked[parameter] = gradient
            elif parameter.grad is None:
                parameter.grad = gradient
            else:
                sums.append(parameter.grad)
                terms.append(gradient)
        if sums:
            with torch.no_grad():
                foreach_add_(sums, terms)
        if hooked:  # hooks see the whole step's gradient, as on one device
            torch.autograd.backward(list(hooked), list(hooked.values()))


class WholeWeights(Weights):
    def __init__(self, module: nn.Module, mesh: Mesh, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(module, device, dtype)
        self._cuts: dict[tuple[str, int], list[tuple[Split, int]] | None] = {}
        for name, parameter in module.named_parameters():
            if name in self.absent:
                stand_in = torch.empty(parameter.shape, dtype=self.dtype_of(name), device="meta")
                self.put(name, _with_hooks(nn.Parameter(stand_in, parameter.requires_grad), parameter))
            elif parameter.dtype != self.dtype_of(name):
                parameter.data = parameter.data.to(self.dtype_of(name))

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        parameter = self.get(name)
        value = torch.zeros(parameter.shape, dtype=parameter.dtype) if value is None else value
        torch.utils.swap_tensors(
            parameter, nn.Parameter(value.to(self.device, parameter.dtype), parameter.requires_grad)
        )
        for table in _HOOKS:
            setattr(parameter, table, getattr(parameter, table))  # ties them to the new tensor

    def _cuts_of(self, name: str, rank: int) -> list[tuple[Split, int]] | None:
        if (name, rank) not in self._cuts:
            storage = self.storage[name]
            at = locate(storage.mesh, rank)
            splits = [(split, at[axis]) for axis, split in storage.grid.splits(storage.dims, storage.layout, at)]
            self._cuts[name, rank] = splits if storage.holds(rank) else None
        return self._cuts[name, rank]

    def shards(self, rank: int) -> dict[str, Tensor]:
        shards = {}
        for name in self.storage:
            tensor, cuts = self.get(name).detach(), self._cuts_of(name, rank)
            for split, member in cuts or ():
                tensor = split.take(tensor, member)
            shards[name] = tensor.new_empty(0) if cuts is None else tensor
        return shards

    def gradients(self, names: Collection[str], by_rank: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        gradients = {}
        for name in names:
            ranks = zip(self.storage[name].mesh.process_ids, by_rank)
            parts = [
                (cuts, found.pop(name)) for rank, found in ranks if (cuts := self._cuts_of(name, rank)) is not None
            ]
            gradients[name] = _joined(name, parts).to(self.get(name).dtype)
        return gradients


def _joined(name: str, parts: list[tuple[list[tuple[Split, int]], Tensor]]) -> Tensor:
    cuts, first = parts[0]
    if not cuts:
        for _, other in parts[1:]:
            check_agreement(f"the gradient of {name!r}", first, other)
        return first
    members = range(len(cuts[0][0].members))
    return cuts[0][0].join([_joined(name, [(c[1:], x) for c, x in parts if c[0][1] == member]) for member in members])


class ShardedWeights(Weights):
    def __init__(self, module: nn.Module, mesh: Mesh, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(module, device, dtype)
        self.rank, self.root = dist.get_rank(), 0
        self.device_mesh = device_mesh_of(mesh, dist.group.WORLD)
        self._check_same_model()
        everywhere, whole = tuple(range(mesh.size(PIPELINE))), (REPLICATED,) * len(axes_of(mesh))
        for name, parameter in list(module.named_parameters()):
            dtype = self.dtype_of(name)
            if name in self.absent:
                local = torch.empty(parameter.shape, dtype=dtype, device="meta")
            else:
                local = self._agree(parameter.detach()).to(device, dtype)
            dims = tuple((Factor(size),) if size != 1 else () for size in parameter.shape)
            stored = as_parameter(
                local, Storage(mesh, dims, whole, everywhere), self.device_mesh, parameter.requires_grad
            )
            self.put(name, _with_hooks(stored, parameter))
        for name in self.buffer_names:
            if name not in self.absent:
                self.put(name, self._agree(self.get(name)).to(device))

    def _check_same_model(self) -> None:
        named = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        mine = [f"{name}: {tuple(tensor.shape)} {tensor.dtype}{' meta' * tensor.is_meta}" for name, tensor in named]
        theirs: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(theirs, mine)
        for rank, other in enumerate(theirs):
            for first, second in itertools.zip_longest(theirs[0], other):
                if first != second:
                    raise ExecutionError(
                        f"The ranks built different models: rank 0 has {first}, rank {rank} has {second}."
                    )

    def _agree(self, tensor: Tensor) -> Tensor:
        """Rank 0's value."""
        shared = tensor.to(self.device).contiguous()
        dist.broadcast(shared.view(-1).view(torch.uint8), self.root)
        return shared.to(tensor.device)

    def lay_out(self, storage: Mapping[str, Storage]) -> None:
        super().lay_out(storage)
        self.device_mesh = (
            device_mesh_of(next(iter(storage.values())).mesh, dist.group.WORLD) if storage else self.device_mesh
        )
        for name, stored in storage.items():
            parameter = self.get(name)
            relay(parameter, local_part(parameter.local, stored, self.rank), stored, self.device_mesh)

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        parameter = self.get(name)
        stored = parameter.storage_layout
        local = (
            torch.zeros(stored.local_shape(self.rank), dtype=parameter.dtype)
            if value is None
            else local_part(value, stored, self.rank)
        )
        relay(parameter, local.to(self.device, parameter.dtype), stored, self.device_mesh)

    def shards(self, rank: int) -> dict[str, Tensor]:
        return {name: self.get(name).local for name in self.storage}

    def gradients(self, names: Collection[str], by_rank: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return dict(self._wrapped(names, by_rank[0]))

    def _wrapped(self, names: Collection[str], found: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            own = self.get(name).local
            local = found.pop(name).to(own.dtype) if name in found else own.new_empty(0)
            yield name, ShardedTensor.wrap(local, self.storage[name], self.device_mesh)


def _with_hooks(new: Any, old: Tensor) -> Any:
    for table in _HOOKS:
        if getattr(old, table):
            setattr(new, table, getattr(old, table))
    return new
