"""Builds a model without memory, and later gives each tensor the value that ordinary construction would have.

torch.manual_seed(0)
with deferred_init():
    model = LlamaForCausalLM(config)                    # records; allocates nothing
model.to(torch.bfloat16)                                # recorded too
for name, value in replay(dict(model.named_parameters())):
    keep_my_shard(name, value)                          # one full CPU tensor at a time
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar.capture.patches import patched
from autopar.errors import CaptureError
from autopar.parameters.deferred.history import DeferredStorage, Player, Recording, Seed, Step, View, ancestry, isolated
from autopar.torch_private import (
    OpOverload,
    TorchDispatchMode,
    disable_dispatch_modes,
    disabled_torch_function,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    truncated_normal,
    written_arguments,
)

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# These write their first operand without reading it.
_OVERWRITES = {
    *(aten.fill_, aten.zero_, aten.copy_, aten.uniform_, aten.normal_, aten.random_, aten.bernoulli_),
    *(aten.exponential_, aten.cauchy_, aten.log_normal_, aten.geometric_),
}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_active: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def deferred_init() -> Iterator[None]:
    """Inside this block, new tensors take no memory: how they are made is recorded for `replay`."""
    token = _active.set(_active.get() or Recording())
    try:
        # `nn.init.trunc_normal_` has no override hook. However it was imported, it calls this function.
        with _RecordFactories(), patched(torch.nn.init, truncated_normal.__name__, _record_truncated_normal):
            yield
    finally:
        _active.reset(token)


def is_deferred(tensor: Tensor) -> bool:
    """Whether `replay` can give this tensor's value."""
    return isinstance(tensor, DeferredTensor)


def replay(
    tensors: Mapping[str, Tensor], agree: Callable[[Tensor], Tensor] = lambda state: state
) -> Iterator[tuple[str, Tensor]]:
    """Yields each deferred tensor's full CPU value, in the order that draws the fewest random numbers.

    Before this returns, every generator state that the tensors' blocks recorded passes through `agree`, needed or not:
    ranks that ask for different tensors of one model make the same calls, so `agree` may be a collective.
    """
    views: dict[DeferredStorage, dict[str, View]] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, DeferredTensor):
            raise CaptureError(
                f"{name!r} was not made under autopar.deferred_init(), so there is no record of its value. "
                "Build the model inside that block, or load the value from a checkpoint."
            )
        views.setdefault(tensor.recorded, {})[name] = tensor.place()
    draws = {storage: [step for step in ancestry([storage.last]) if step.after] for storage in views}
    recordings = {storage.recording for storage in views}
    recordings |= {step.recording for steps in draws.values() for step in steps if step.recording}
    seeds = [seed for recording in sorted(recordings, key=lambda recording: recording.time) for seed in recording.seeds]
    states: dict[Step | Seed, Tensor] = {seed: agree(seed.state.clone()).cpu() for seed in seeds}
    order = sorted(views, key=lambda storage: draws[storage][-1].time if draws[storage] else -1)
    player = Player(states)
    # A loop variable would keep one value alive while the next is computed.
    return itertools.chain.from_iterable(_values(player, storage, views[storage]) for storage in order)


def _values(player: Player, storage: DeferredStorage, views: dict[str, View]) -> list[tuple[str, Tensor]]:
    memory = player.compute(storage)
    with disable_dispatch_modes():
        return [(name, view.over(memory).resolve_conj()) for name, view in views.items()]


class DeferredTensor(Tensor):
    """A tensor with a history in place of memory.

    Its `device` is the CPU, though `is_meta` is true after the block: libraries such as PEFT move their own new
    weights to a layer's device, and moving them to `meta` would lose their values.
    """

    meta: Tensor
    recorded: DeferredStorage
    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, meta: Tensor, recorded: DeferredStorage) -> "DeferredTensor":
        tensor = make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        tensor.meta, tensor.recorded = meta, recorded  # type: ignore[attr-defined]
        return tensor  # type: ignore[return-value]

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DeferredTensor))
        return _dispatch(first.recorded.recording, op, args, kwargs or {})

    def place(self) -> View:
        return View.of(self.meta, self.recorded)

    def value(self) -> Tensor:
        """The value as it stands, computed now."""
        return _values(self.recorded.recording.player, self.recorded, {"": self.place()})[0][1]

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        # Constructors, and some of `torch.nn.init` at any time, would silently skip a tensor that says yes.
        return _active.get() is None and sys._getframe(1).f_globals is not vars(torch.nn.init)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        with disable_dispatch_modes():
            source = _defer(self.recorded.recording, value)
            self.meta, self.recorded = source.meta.detach(), source.recorded
            Tensor.data.__set__(self, source)  # type: ignore[attr-defined]

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with disable_dispatch_modes():
            array = self.value().numpy()
        array.flags.writeable = False  # A write to it could not be recorded.
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(clone, self.requires_grad)
        attributes = {key: value for key, value in vars(self).items() if key not in vars(clone)}
        vars(clone).update(copy.deepcopy(attributes, memo))
        return clone.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise CaptureError(
            "A tensor made under autopar.deferred_init() has no memory, so it cannot be pickled or saved. "
            "Call autopar.compile on the model first, and save it with autopar.save."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(size={tuple(self.shape)}, dtype={self.dtype})"


class _RecordFactories(TorchDispatchMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording = _active.get()
        assert recording
        return _dispatch(recording, op, args, kwargs or {})


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _defer(recording: Recording, tensor: Tensor) -> DeferredTensor:
    """`tensor` if it is deferred, else a deferred copy of its present value."""
    if isinstance(tensor, DeferredTensor):
        return tensor
    if tensor.is_meta:
        raise CaptureError(
            "A meta tensor was written into one made under autopar.deferred_init(), but it has no value to give. "
            "Make both inside that block, without device='meta'."
        )
    snapshot = tensor.detach().to("cpu", copy=True)
    meta = torch.empty_like(snapshot, device="meta")
    storage = DeferredStorage(meta.untyped_storage(), recording)
    storage.last = Step(snapshot.clone, ((), {}), (View.of(meta, storage),))
    return DeferredTensor(meta, storage)


def _on_meta(args: Any, kwargs: dict[str, Any], op: OpOverload) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda t: t.meta if isinstance(t, DeferredTensor) else t, (args, kwargs))
    return op(*args, **_with_device(kwargs, "meta"))


def _with_device(kwargs: dict[str, Any], device: str) -> dict[str, Any]:
    return kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs


def _dispatch(recording: Recording, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Records `op`, unless its result belongs to the real or to the meta world."""
    operands, written = _tensors((args, kwargs)), _tensors(written_arguments(op, args, kwargs))
    plain = [tensor for tensor in operands if not is_deferred(tensor)]
    random = torch.Tag.nondeterministic_seeded in op.tags
    if op is aten.lift_fresh.default and plain and not plain[0].is_meta:  # The result of `torch.tensor(...)`.
        return _defer(recording, args[0])
    valueless = kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in plain)
    if operands and len(plain) == len(operands) and (valueless or not random):
        return op(*args, **kwargs)
    if valueless and not any(map(is_deferred, written)):
        return _on_meta(args, kwargs, op)
    if op is aten.native_batch_norm.default and args[5]:  # In training it moves statistics, against its schema.
        written = _tensors(args[3:5])

    deferred = {id(tensor): _defer(recording, tensor) for tensor in operands}
    args, kwargs = tree_map_only(Tensor, lambda tensor: deferred[id(tensor)], (args, kwargs))
    result = _record(recording, op, args, kwargs, [deferred[id(tensor)] for tensor in written])
    # A tensor from before the block has memory, so a write to it happens at once.
    originals = {id(deferred[id(tensor)]): tensor for tensor in written}
    for tensor in written:
        if not is_deferred(tensor):
            value = deferred[id(tensor)].value()
            (tensor if tensor.shape == value.shape else tensor.resize_(value.shape)).copy_(value)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _predict(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """`op`'s result with meta tensors in it. Where that depends on values, as for `.item()`, they are computed."""
    try:
        return _on_meta(args, kwargs, op)
    except RuntimeError as error:
        if not (isinstance(error, NotImplementedError) or _NEEDS_VALUES.intersection(op.tags)):
            raise
    real_args, real_kwargs = tree_map_only(DeferredTensor, DeferredTensor.value, (args, _with_device(kwargs, "cpu")))
    metas = {id(real): t.meta for real, t in zip(_tensors((real_args, real_kwargs)), _tensors((args, kwargs)))}  # type: ignore[attr-defined]
    with isolated():
        result = op(*real_args, **real_kwargs)
    return tree_map_only(Tensor, lambda real: metas.get(id(real), real.to("meta")), result)


def _record(recording: Recording, op: OpOverload, args: Any, kwargs: Any, written: list[DeferredTensor]) -> Any:
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DeferredTensor)]
    storages = {id(tensor.recorded.meta): tensor.recorded for tensor in operands}
    places = [tensor.place() for tensor in written]
    result = _predict(op, args, kwargs)

    for tensor, place in zip(written, places):
        tensor.recorded = storages[id(tensor.meta.untyped_storage())]
        if tensor.place() != place:  # Changed in place, as by `t_` or `resize_`.
            Tensor.data.__set__(tensor, DeferredTensor(tensor.meta, tensor.recorded))  # type: ignore[attr-defined]
    unchanged = {id(tensor.meta): tensor for tensor in written}
    created: list[DeferredStorage] = []

    def wrap(meta: Tensor) -> DeferredTensor:
        if id(meta) in unchanged:
            return unchanged[id(meta)]
        memory = meta.untyped_storage()
        if id(memory) not in storages:
            storages[id(memory)] = DeferredStorage(memory, recording)
            created.append(storages[id(memory)])
        return DeferredTensor(meta.detach(), storages[id(memory)])

    result = tree_map_only(Tensor, wrap, result)
    changed = [] if torch.Tag.inplace_view in op.tags else [tensor.recorded for tensor in written]
    if (created or changed) and op.overloadpacket not in _ALLOCATIONS:
        results = tuple(
            leaf.place() if isinstance(leaf, DeferredTensor) and leaf.recorded in created else None
            for leaf in tree_leaves(result)
        )
        random, overwrites = torch.Tag.nondeterministic_seeded in op.tags, op.overloadpacket in _OVERWRITES
        step = _step(recording, op, (args, _with_device(kwargs, "cpu")), results, random, overwrites)
        for storage in created + changed:
            storage.last = step
    return result


def _step(
    recording: Recording,
    function: Callable[..., Any],
    arguments: Any,
    results: tuple[View | None, ...],
    random: bool,
    overwrites: bool,
) -> Step:
    leaves = tree_leaves(arguments)
    generator = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), torch.default_generator)
    views = [leaf.place() for leaf in leaves if isinstance(leaf, DeferredTensor)]
    target = views.pop(0) if overwrites else None
    fills = target.storage if target and target.covers_storage() else None
    # The player loads each draw's state into the default generator.
    arguments = tree_map_only(torch.Generator, lambda _: None, arguments)
    step = Step(
        function,
        tree_map_only(DeferredTensor, DeferredTensor.place, arguments),
        results,
        reads=tuple(view.storage.last for view in views if view.storage.last),
        keeps=(target.storage.last,) if target and target.storage.last and not fills else (),
        fills=fills,
        after=recording.position(generator) if random else None,
        recording=recording,
    )
    if random:
        recording.bookmark(generator, step)
    return step


def _record_truncated_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Rejection sampling loops on the values that it draws, so it is recorded as one step, not op by op."""
    recording = _active.get()
    if recording is None or not isinstance(tensor, DeferredTensor):
        return truncated_normal(tensor, *args, **kwargs)
    with disable_dispatch_modes():
        tensor.recorded.last = _step(recording, truncated_normal, ((tensor, *args), kwargs), (), True, True)
    return tensor
