"""The tensor types: `ShardedTensor`, and `ShardedView` for views of one. `ops` says what each op does."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from autopar.capture.annotations import TRACING
from autopar.errors import CheckpointError, ExecutionError
from autopar.ir.storage import Storage
from autopar.parameters.sharded.layout import Distribution, ShardMemory
from autopar.torch_private import OpOverload, allow_foreach, dtensor_spec, make_wrapper_subclass

Handler = Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]
Replay = Callable[[torch.Tensor], torch.Tensor]

if TYPE_CHECKING:
    _Base = DTensor
else:
    # torch 2.11 sends the ops of every DTensor subclass to DTensor's own dispatcher, never to the subclass's.
    _Base = DTensor if torch.__version__ >= "2.13" else torch.Tensor

_data: Any = torch.Tensor.data
_grad: Any = torch.Tensor.grad
_get_grad = _grad.__get__


class _Handlers(dict[OpOverload, Handler]):
    """Each op's handler, chosen at its first call."""

    choose: Callable[[OpOverload], Handler]

    def __missing__(self, op: OpOverload) -> Handler:
        self[op] = self.choose(op)
        return self[op]


HANDLERS = _Handlers()


def values_of(memory: ShardMemory) -> torch.Tensor:
    """The local tensor, for an op that reads or writes its values."""
    if memory.local.is_meta and memory.fill:
        memory.fill()
    if memory.local.is_meta:
        raise ExecutionError(
            f"A parameter of shape {tuple(memory.distribution.shape)} was used before it had values: a model built "
            "without memory gets them from its first plan. Call `model.prepare(...)` first, or use `autopar.load`."
        )
    return memory.local


def full_tensor_of(memory: ShardMemory) -> torch.Tensor:
    return memory.distribution.gather(values_of(memory))


def over(memory: ShardMemory) -> "ShardedTensor":
    """A tensor over `memory`. One without values yet names the device that it will have, which then never changes."""
    local, distribution = memory.local, memory.distribution
    device = distribution.device if local.is_meta else local.device
    tensor = make_wrapper_subclass(ShardedTensor, distribution.shape, dtype=local.dtype, device=device)
    tensor.memory = memory
    return tensor


def laid_out(tensor: torch.Tensor, distribution: Distribution) -> ShardMemory:
    """The values of any tensor in a given layout: its own memory if that has the layout, else a copy."""
    if isinstance(tensor, ShardedTensor) and tensor.memory.distribution.storage == distribution.storage:
        return tensor.memory
    full = tensor.full_tensor() if isinstance(tensor, DISTRIBUTED) else tensor
    return ShardMemory(distribution.take(full.detach()), distribution)


class _Sharded:
    """What a sharded tensor and its views have in common."""

    memory: ShardMemory
    full_tensor: Callable[..., torch.Tensor]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return HANDLERS[func](func, args, kwargs or {})

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write to it must fail rather than be lost.
        return array


class ShardedTensor(_Sharded, _Base):  # type: ignore[misc]
    """A tensor of which this rank holds the shard that a `Storage` gives it. Every op sees the full tensor's values.

    An op that needs other ranks' values communicates, so all ranks must call it. Printing never does.
    """

    original_strides: tuple[int, ...] | None = None  # of the parameter that this one replaced, if they differ

    def stride(self, dim: int | None = None) -> Any:
        """Shards are contiguous, but a trace must see the user's strides: they decide what a view or a copy is."""
        strides = (TRACING.get() and self.original_strides) or super().stride()
        return strides if dim is None else strides[dim]

    @property
    def local(self) -> torch.Tensor:
        """This rank's shard, without autograd. Assigning to `.data` replaces it."""
        return self.memory.local

    @property
    def storage_layout(self) -> Storage:
        return self.memory.distribution.storage

    @property
    def device_mesh(self) -> DeviceMesh:
        return self.memory.distribution.device_mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.memory.distribution.placements

    @property
    def _local_tensor(self) -> torch.Tensor:
        return self.memory.local

    @_local_tensor.setter
    def _local_tensor(self, local: torch.Tensor) -> None:
        self.memory = ShardMemory(local, self.memory.distribution)

    @property
    def _spec(self) -> Any:
        return dtensor_spec(self, self.device_mesh, self.placements)

    @_spec.setter
    def _spec(self, spec: Any) -> None:
        """`dcp.async_save` copies a tensor attribute by attribute, and this one follows from `memory`."""

    @property
    def data(self) -> torch.Tensor:
        return _data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise ExecutionError(
                f"`.data` of shape {tuple(self.shape)} was assigned a tensor of shape {tuple(value.shape)}, but a "
                "compiled model's parameters keep their shapes. Resize the model before `autopar.compile`."
            )
        memory = laid_out(value, self.memory.distribution)
        theirs = getattr(value, "memory", self.memory)
        anothers = theirs is not self.memory and theirs.of_parameter
        if anothers and (memory is not theirs or theirs.distribution.provisional):
            raise ExecutionError(
                f"`.data` of shape {tuple(self.shape)} was assigned another parameter's, but the two may be sharded "
                "differently, and cannot share memory. Assign a `.clone()`, or tie them before `autopar.compile`."
            )
        of_parameter = self.memory.of_parameter
        if isinstance(self, torch.nn.Parameter):  # whoever kept the old `.data` now has it alone
            self.memory.of_parameter = False
        memory.of_parameter |= of_parameter
        _data.__set__(self, over(memory))
        self.memory = memory

    def _sharded_grad(self) -> Any:
        """Always in this tensor's layout, though the user or autograd may have left a full one, or another's."""
        gradient = _get_grad(self)
        if gradient is None:
            return None
        if type(gradient) is ShardedTensor:
            ours, theirs = self.memory.distribution, gradient.memory.distribution
            if ours is theirs or ours.storage == theirs.storage:
                return gradient
        with torch.inference_mode(False), torch.enable_grad():  # `create_graph=True` gives gradients a history
            gradient = torch.empty_like(self, dtype=gradient.dtype).copy_(gradient.to_dense())
        _grad.__set__(self, gradient)
        return gradient

    grad: Any = property(_sharded_grad, _grad.__set__, _grad.__delete__)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        _check_gradient_placements(grad_placements, self.placements)
        local = values_of(self.memory)
        differentiable = self.requires_grad and torch.is_grad_enabled()
        return _ToLocal.apply(self, self.memory.distribution) if differentiable else local

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        _check_gradient_placements(grad_placements, [Replicate()] * self.device_mesh.ndim)
        return _ToFull.apply(self)

    def redistribute(self, device_mesh: DeviceMesh | None = None, placements: Any = None, **options: Any) -> DTensor:
        """A stock DTensor with these placements."""
        device_mesh = device_mesh or self.device_mesh
        if placements is not None and device_mesh == self.device_mesh and tuple(placements) == self.placements:
            return self
        replicated = DTensor.from_local(self.full_tensor(), device_mesh, [Replicate()] * device_mesh.ndim)
        return replicated.redistribute(device_mesh, placements, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, mesh=({self.storage_layout.mesh}), "
            f"placements={self.placements}, local={self.local})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        if id(self.memory) not in memo:
            memo[id(self.memory)] = ShardMemory(values_of(self.memory).clone(), self.memory.distribution)
        memo[id(self.memory)].of_parameter |= isinstance(self, torch.nn.Parameter)
        result = memo[id(self)] = over(memo[id(self.memory)]).requires_grad_(self.requires_grad)
        vars(result).update(copy.deepcopy({key: value for key, value in vars(self).items() if key != "memory"}, memo))
        if self.is_leaf and not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        return result  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.memory.distribution.everywhere:
            raise CheckpointError(
                f"A tensor of shape {tuple(self.shape)} is sharded over the ranks, so pickling it (as torch.save does) "
                "would keep one rank's shard. Use `autopar.save`, or save `autopar.full_state_dict(model)` on rank 0."
            )
        return values_of(self.memory).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @property
    def __tensor_flatten__(self) -> Any:
        # With DTensor's, `Module.to` would swap each parameter for a new one, which drops its hooks.
        raise AttributeError("__tensor_flatten__")

    # torch.distributed.checkpoint takes any number of boxes from a rank through these three.

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(block.offsets, block.sizes) for block in self.memory.distribution.blocks]

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        chunks = self.__create_chunk_list__()
        if not self.numel():  # it has no blocks, but its name and shape must be recorded
            chunks = [ChunkStorageMetadata(torch.Size([0] * self.ndim), self.shape)]
        boxes = (TensorWriteData(chunk, properties, self.shape) for chunk in chunks)
        return [WriteItem(MetadataIndex(fqn, box.chunk.offsets), WriteItemType.SHARD, tensor_data=box) for box in boxes]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        if not self.numel():
            return self.local.new_empty(self.shape)
        return values_of(self.memory)[self.memory.distribution.block_at[index.offset].local]


allow_foreach(ShardedTensor)


class ShardedView(_Sharded, torch.Tensor):  # type: ignore[misc]
    """A view of a `ShardedTensor`. Each use gathers the base and replays the view; a write goes back to the shards."""

    replay: Replay

    @staticmethod
    def of(memory: ShardMemory, replay: Replay, like: torch.Tensor, device: torch.device) -> "ShardedView":
        geometry = like.shape, like.stride(), like.storage_offset()
        view = make_wrapper_subclass(ShardedView, *geometry, dtype=like.dtype, device=device)
        view.memory, view.replay = memory, replay
        return view

    def full_tensor(self) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        if self.memory.distribution.everywhere:
            return repr(self.replay(self.memory.local))
        return f"ShardedView(shape={tuple(self.shape)}, dtype={self.dtype}; `.full_tensor()` on all ranks gathers it)"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise CheckpointError("A view of a sharded tensor cannot be pickled. Call `.full_tensor()` on all ranks first.")


SHARDED = (ShardedTensor, ShardedView)
DISTRIBUTED = (*SHARDED, DTensor)


def _check_gradient_placements(given: Sequence[Placement] | None, expected: Sequence[Placement]) -> None:
    if given is not None and tuple(given) != tuple(expected):
        raise ExecutionError(
            f"grad_placements={given} cannot be honoured: the gradient must lie as the result does, {tuple(expected)}. "
            "Call `redistribute` first, which gives a stock DTensor."
        )


class _ToLocal(torch.autograd.Function):
    """This and `_FromLocal` are each other's backward, so derivatives of any order work."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, distribution: Distribution) -> torch.Tensor:
        ctx.distribution = distribution
        return laid_out(tensor, distribution).local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[ShardedTensor, None]:
        return _FromLocal.apply(gradient, ctx.distribution), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, distribution: Distribution) -> ShardedTensor:
        ctx.distribution = distribution
        return over(ShardMemory(local.clone(memory_format=torch.contiguous_format), distribution))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _ToLocal.apply(gradient, ctx.distribution), None


class _ToFull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> torch.Tensor:
        full = full_tensor_of(tensor.memory)
        return full.clone() if full is tensor.local else full

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
