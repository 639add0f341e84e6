"""Finds the tensors of a model that share memory, as after `second.data = first.data`.

Each parameter gets memory of its own when it is sharded or cast, so a write to it would no longer show in the other.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autopar.errors import PlanError
from autopar.parameters.deferred import DeferredTensor


class _Extent(NamedTuple):
    """The bytes from a tensor's first element to its last."""

    space: str  # a device; or a storage, on the meta device, which has no addresses
    start: int
    stop: int
    name: str
    tensor: Tensor


def _extent(name: str, tensor: Tensor) -> _Extent | None:
    tensor = tensor.meta if isinstance(tensor, DeferredTensor) else tensor
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return None
    if tensor.is_meta:
        space, start = str(id(tensor.untyped_storage())), tensor.storage_offset() * tensor.itemsize
    elif tensor.data_ptr():  # a subclass that wraps other tensors has none
        space, start = str(tensor.device), tensor.data_ptr()
    else:
        return None
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return _Extent(space, int(start), int(start + elements * tensor.itemsize), name, tensor)


def _share_a_byte(first: _Extent, second: _Extent) -> bool:
    """For extents that overlap, `first` starting no later. Two blocks of a matrix's columns interleave, and do not."""
    if first.tensor.is_contiguous():
        return True
    taken = torch.zeros(max(first.stop, second.stop) - first.start, dtype=torch.bool, device="cpu")

    def bytes_of(extent: _Extent) -> Tensor:
        size = extent.tensor.itemsize
        strides = [stride * size for stride in extent.tensor.stride()]
        return taken.as_strided((*extent.tensor.shape, size), (*strides, 1), extent.start - first.start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())


def sharing_memory(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, str]]:
    """The names of each pair of tensors that have an element in common."""
    extents = [extent for name, tensor in named if (extent := _extent(name, tensor))]
    reaching: list[_Extent] = []
    for extent in sorted(extents, key=lambda each: each[:2]):
        reaching = [each for each in reaching if each.space == extent.space and each.stop > extent.start]
        yield from ((each.name, extent.name) for each in reaching if _share_a_byte(each, extent))
        reaching.append(extent)


def check_parameters_unshared(module: nn.Module) -> None:
    """A fake mesh refuses the same models as real ranks, although it could keep some of them."""
    parameters = dict(module.named_parameters())
    for first, second in sharing_memory([*parameters.items(), *module.named_buffers()]):
        if first in parameters and second in parameters:
            raise PlanError(
                f"The parameters {first!r} and {second!r} share memory, as after assigning `.data`, but each is "
                "sharded on its own, which would separate them. To tie them, assign the parameter itself "
                "(`b.weight = a.weight`) and take any view of it in forward; to separate them, clone one."
            )
        if first in parameters or second in parameters:
            parameter, buffer = (first, second) if first in parameters else (second, first)
            raise PlanError(
                f"The buffer {buffer!r} shares memory with the parameter {parameter!r}, but a parameter is sharded on "
                "its own, which would separate them. Use the parameter's `.detach()` in forward, or clone the buffer."
            )
