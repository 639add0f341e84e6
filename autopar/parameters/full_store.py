"""A fake mesh's store: the parameters stay full, plain tensors, of which each rank is lent its shards."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from autopar.errors import ExecutionError
from autopar.ir.geometry import Split
from autopar.ir.mesh import Mesh
from autopar.ir.storage import locate
from autopar.parameters.deferred import is_deferred
from autopar.parameters.lazy import LazyTensor, become
from autopar.parameters.replacement import supersede
from autopar.parameters.store import StoredTypes, Weights, zeros_like_absent
from autopar.torch_private import (
    HOOKS,
)

Splits = list[tuple[Split, int]]  # how a tensor is sharded along each axis, and which shard a rank has


class FullWeights(Weights):
    def __init__(self, module: nn.Module, mesh: Mesh, device: torch.device, types: StoredTypes) -> None:
        super().__init__(module, device, types)
        self._splits: dict[tuple[str, int], Splits | None] = {}
        self._replay_attributes()
        for name, parameter in list(module.named_parameters()):
            dtype = self.dtype_of(name)
            if is_deferred(parameter):
                self.put(name, supersede(parameter, LazyTensor.of(parameter, dtype, device, self.materialize)))
            elif name in self.absent:
                stand_in = torch.empty_like(parameter, dtype=dtype)
                self.put(name, supersede(parameter, nn.Parameter(stand_in, parameter.requires_grad)))
            elif parameter.dtype != dtype:
                parameter.data = parameter.data.to(dtype)
        self._seal()

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        parameter = self.get(name)
        value = zeros_like_absent(parameter) if value is None else value
        filled = nn.Parameter(value.to(self.device, parameter.dtype), parameter.requires_grad)
        become(parameter, filled)
        for table in HOOKS:
            setattr(parameter, table, getattr(parameter, table))  # ties them to the new tensor

    def arrange(self) -> None:
        self._splits = {}

    def _splits_of(self, name: str, rank: int) -> Splits | None:
        if (name, rank) not in self._splits:
            storage = self.storage[name]
            at = locate(storage.mesh, rank)
            splits = [(split, at[axis]) for axis, split in storage.grid.splits(storage.dims, storage.layout, at)]
            self._splits[name, rank] = splits if storage.holds(rank) else None
        return self._splits[name, rank]

    def shards(self, rank: int) -> dict[str, Tensor]:
        shards = {}
        for name in self.storage:
            tensor, splits = self.get(name).detach(), self._splits_of(name, rank)
            for split, member in splits or ():
                tensor = split.take(tensor, member)
            shards[name] = tensor.new_empty(0) if splits is None else tensor
        return shards

    def gradients(self, names: Collection[str], by_rank: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        gradients = {}
        for name in names:
            ranks = zip(self.storage[name].mesh.process_ids, by_rank)
            held = ((self._splits_of(name, rank), found) for rank, found in ranks)
            parts = [(splits, found.pop(name)) for splits, found in held if splits is not None]
            gradients[name] = _joined(name, parts).to(self.get(name).dtype)
        return gradients


def _joined(name: str, parts: list[tuple[Splits, Tensor]]) -> Tensor:
    splits, first = parts[0]
    if not splits:
        for _, other in parts[1:]:
            check_agreement(f"the gradient of {name!r}", first, other)
        return first
    split = splits[0][0]
    by_member = ([(each[1:], x) for each, x in parts if each[0][1] == member] for member in range(len(split.members)))
    return split.join([_joined(name, own) for own in by_member])


def check_agreement(name: str, first: Tensor, second: Tensor) -> None:
    if torch.equal(first, second):
        return
    # A kernel's rounding can depend on its tensors' strides and addresses, and CUDA adds in no fixed order.
    share = torch.finfo(first.dtype).eps ** 0.75 if first.is_floating_point() else 0.0
    tolerance = share and share * first.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    if not torch.allclose(first, second, 0.0, tolerance, equal_nan=True):
        raise ExecutionError(f"The replicas of {name} differ between ranks. A custom op or rule may be at fault.")
