"""What each op does with sharded operands. There is no sharding propagation, only four kinds of op:

elementwise, foreach, fused optimizers    run on the local tensors
reductions to one number                  reduce locally, then across the mesh (`reductions`)
views                                     are remembered, and replayed at each use
anything else                             gathers, runs on full tensors, and writes back what it changed
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from autopar.distributed.axis_groups import as_bytes
from autopar.distributed.peers import peers
from autopar.errors import ExecutionError
from autopar.parameters.sharded.layout import Distribution, ShardMemory
from autopar.parameters.sharded.reductions import REDUCTIONS
from autopar.parameters.sharded.tensor import (
    DISTRIBUTED,
    SHARDED,
    Handler,
    Replay,
    ShardedTensor,
    ShardedView,
    full_tensor_of,
    over,
    values_of,
)
from autopar.torch_private import OpOverload, current_backward_pass, schema_of

aten = torch.ops.aten
Positional = Sequence[Any]
Keywords = dict[str, Any]

_UNTAGGED_ELEMENTWISE = {"copy", "fill", "zero", "clone", "_to_copy", "masked_fill", "floor_divide", "rsub", "lerp"}
_FUSED_OPTIMIZERS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_LIKE = {"zeros_like", "ones_like", "full_like", "empty_like"}
_NEW = {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
_FOREACH = "_foreach_"


def choose_handler(op: OpOverload) -> Handler:
    schema = schema_of(op)
    namespace, name = schema.name.split("::")
    if namespace in ("c10d", "_c10d_functional"):
        return _refuse_collective
    if namespace != "aten":
        return _gathering
    if op in (aten.detach.default, aten.alias.default):
        return _alias
    if op is aten.detach_.default:
        return lambda op, args, kwargs: args[0]
    if op is aten.is_same_size.default:
        return lambda op, args, kwargs: args[0].shape == args[1].shape
    if op is aten.is_pinned.default:
        return lambda op, args, kwargs: op(args[0].memory.local, *args[1:], **kwargs)
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _check_overflow
    if op in REDUCTIONS:
        return partial(_reducing, REDUCTIONS[op])
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # these come in inference mode
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return _refuse_reshaping
    if op.is_view:
        return _view
    if any(argument.is_out for argument in schema.arguments):
        return _elementwise if torch.Tag.pointwise in op.tags and len(schema.returns) == 1 else _gathering
    if name in _LIKE or name in _NEW:
        return _like if name in _LIKE else _new
    if name in _FUSED_OPTIMIZERS or (name.startswith(_FOREACH) and _is_elementwise(name.removeprefix(_FOREACH))):
        return _foreach
    one_tensor = [str(result.type) for result in schema.returns] == ["Tensor"]
    return _elementwise if one_tensor and _is_elementwise(name, schema.overload_name or "default") else _gathering


def _is_elementwise(name: str, overload: str | None = None) -> bool:
    """In-place forms often lack the tag that their functional form has. A foreach op has overloads of its own."""
    functional = name.removesuffix("_")
    if overload is None and functional in ("max", "min"):
        return False
    packets = [getattr(aten, each) for each in (name, functional) if hasattr(aten, each)]
    forms = [getattr(packet, each) for packet in packets for each in packet.overloads() if overload in (None, each)]
    tags = {tag for form in forms for tag in form.tags}
    tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return tagged or functional in _UNTAGGED_ELEMENTWISE


@cache
def _written(op: OpOverload) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that the op writes to."""
    arguments = enumerate(schema_of(op).arguments)
    return tuple((index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write)


def _targets(op: OpOverload, args: Positional, kwargs: Keywords) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written(op)]


def _settle(tensors: Sequence[ShardedTensor]) -> None:
    """Gives tensors that were made before the first plan the layout of those they now meet."""
    settled = next((each.memory.distribution for each in tensors if not each.memory.distribution.provisional), None)
    for memory in (each.memory for each in tensors):
        local, old = values_of(memory), memory.distribution
        if settled is None or not old.provisional or old.shape != settled.shape:
            continue
        if old.storage == settled.storage:
            memory.distribution = settled
        elif not memory.of_parameter:
            memory.local, memory.distribution = settled.take(old.gather(local)), settled
        if not memory.local.is_contiguous():  # a constant that `_like` made without memory
            memory.local = memory.local.contiguous()


def _align(operands: Positional, targets: Positional) -> tuple[Distribution | None, list[Any]] | None:
    """The layout that an elementwise op's operands share, and their local shards; None if they must be gathered."""
    sharded = [operand for operand in operands if type(operand) is ShardedTensor]
    if any(operand.memory.distribution.provisional for operand in sharded):
        _settle(sharded)
    distribution = sharded[0].memory.distribution if sharded else None
    parts = []
    for operand in operands:
        if type(operand) is ShardedTensor:
            if operand.memory.distribution is not distribution:
                return None
            operand = operand.memory.local
        elif isinstance(operand, DISTRIBUTED):
            return None
        elif isinstance(operand, torch.Tensor) and distribution is not None:
            shape = distribution.shape
            fits = operand.ndim <= len(shape) and all(a in (1, b) for a, b in zip(operand.shape[::-1], shape[::-1]))
            if not fits or any(operand is target for target in targets):
                return None
            if operand.ndim or not shape:
                operand = distribution.take(operand.expand(shape))
        parts.append(operand)
    return distribution, parts


def _elementwise(op: OpOverload, args: Positional, kwargs: Keywords) -> Any:
    first = args[0]
    if not kwargs or kwargs.keys() <= {"alpha", "value"}:
        parts = _same_layout(args)
        if parts is not None:
            result = op(*parts, **kwargs)
            return first if _written(op) else over(ShardMemory(result, first.memory.distribution))
    if "device" in kwargs and kwargs["device"].type == "meta":
        return op(torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs)
    targets = _targets(op, args, kwargs)
    if not targets and _joins_own_values([*args, *kwargs.values()]):
        return _gathering(op, args, kwargs)
    keywords = {name: value for name, value in kwargs.items() if name != "memory_format"}
    distribution, parts = _align([*args, *keywords.values()], targets) or (None, [])
    if distribution is None:
        return _gathering(op, args, kwargs)
    result = op(*parts[: len(args)], **dict(zip(keywords, parts[len(args) :])))
    return targets[0] if targets else over(ShardMemory(result, distribution))


def _joins_own_values(operands: Positional) -> bool:
    """Whether this is part of a loss, or of its backward pass, in which a plain tensor may differ between ranks."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if all(isinstance(tensor, SHARDED) for tensor in tensors) or not peers().values_differ:
        return False
    return current_backward_pass() != -1 or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def _same_layout(args: Positional) -> list[Any] | None:
    """The common case of `_align`, kept short because an optimizer's loop meets it ten times a parameter."""
    if type(args[0]) is not ShardedTensor or (distribution := args[0].memory.distribution).provisional:
        return None
    parts = []
    for operand in args:
        if type(operand) is ShardedTensor and operand.memory.distribution is distribution:
            operand = operand.memory.local
        elif isinstance(operand, torch.Tensor):
            return None
        parts.append(operand)
    return parts


@cache
def _columns(op: OpOverload) -> tuple[int, ...]:
    """The positions of a foreach op's lists of operands."""
    arguments = enumerate(schema_of(op).arguments)
    return tuple(index for index, each in arguments if str(each.type) == "List[Tensor]" and each.name != "state_steps")


def _local_columns(op: OpOverload, args: Positional) -> tuple[Sequence[Distribution | None], list[Any]] | None:
    """The layout of each row of operands, and the arguments with local shards; None if they must be gathered."""
    if any(isinstance(each, DISTRIBUTED) for each in args):
        return None
    columns, local = [index for index in _columns(op) if args[index]], list(args)
    if {ShardedTensor} == {kind for index in columns for kind in set(map(type, args[index]))}:
        memories = [[tensor.memory for tensor in args[index]] for index in columns]
        layouts = [[memory.distribution for memory in column] for column in memories]
        if all(column == layouts[0] for column in layouts) and not any(each.provisional for each in set(layouts[0])):
            for index, column in zip(columns, memories):
                local[index] = [memory.local for memory in column]
            return layouts[0], local
    if len({len(args[index]) for index in columns}) != 1:
        return None
    written = [columns.index(index) for index, _ in _written(op) if index in columns]
    rows = []
    for row in zip(*(args[index] for index in columns)):
        aligned = _align(row, [row[column] for column in written])
        if aligned is None:
            return None
        rows.append(aligned)
    for position, index in enumerate(columns):
        local[index] = [parts[position] for _, parts in rows]
    return [distribution for distribution, _ in rows], local


def _foreach(op: OpOverload, args: Positional, kwargs: Keywords) -> Any:
    aligned = _local_columns(op, args)
    if aligned is None:
        return _gathering(op, args, kwargs)
    results = op(*aligned[1], **kwargs)
    if results is None:
        torch.autograd.graph.increment_version(args[0])  # a foreach kernel does that itself, but saw only local shards
        return None
    return [x if layout is None else over(ShardMemory(x, layout)) for x, layout in zip(results, aligned[0])]


def _check_overflow(op: OpOverload, args: Positional, kwargs: Keywords) -> None:
    _foreach(op, args, kwargs)
    found = args[1]
    distribution = next(each.memory.distribution for each in args[0] if isinstance(each, SHARDED))
    found.copy_(distribution.from_all_ranks(found).amax(0))


def _reducing(reduce: Handler, op: OpOverload, args: Positional, kwargs: Keywords) -> Any:
    result = reduce(op, args, kwargs)
    return _gathering(op, args, kwargs) if result is NotImplemented else result


def _like(op: OpOverload, args: Positional, kwargs: Keywords) -> torch.Tensor:
    tensor, device = args[0], kwargs.get("device") or args[0].device
    if type(tensor) is not ShardedTensor or device.type == "meta":
        return op(tensor.new_empty(tensor.shape, device="meta"), *args[1:], **{**kwargs, "device": device})
    local, distribution = tensor.local, tensor.memory.distribution
    kwargs = {**kwargs, "memory_format": torch.contiguous_format, "device": device}
    if local.is_meta:  # an optimizer's first state must keep its value, but take no memory until the first plan
        return over(ShardMemory(op(local.new_empty(()), *args[1:], **kwargs).expand(local.shape), distribution))
    return over(ShardMemory(op(local, *args[1:], **kwargs), distribution))


def _new(op: OpOverload, args: Positional, kwargs: Keywords) -> torch.Tensor:
    tensor, size, *rest = args
    strided, device = op is aten.new_empty_strided.default, kwargs.get("device") or tensor.device
    template = torch.empty(0, dtype=tensor.dtype, device=device)
    alike = type(tensor) is ShardedTensor and tuple(size) == tensor.shape and not template.is_meta
    if not alike or (strided and tuple(rest[0]) != tensor.stride()):
        return op(template, size, *rest, **kwargs)
    distribution = tensor.memory.distribution
    op, rest = (aten.new_empty.default, []) if strided else (op, rest)
    return over(ShardMemory(op(template, distribution.local_shape, *rest, **kwargs), distribution))


def _alias(op: OpOverload, args: Positional, kwargs: Keywords) -> Any:
    if type(args[0]) is ShardedTensor and not torch.is_inference_mode_enabled():
        return over(args[0].memory)
    return _view(op, args, kwargs)


def _view(op: OpOverload, args: Positional, kwargs: Keywords) -> Any:
    base, *rest = args
    memory, earlier = base.memory, base.replay if type(base) is ShardedView else None

    def replay(full: torch.Tensor) -> Any:
        return op(earlier(full) if earlier else full, *rest, **kwargs)

    def wrap(like: torch.Tensor, replay: Replay) -> torch.Tensor:
        unchanged = like.shape == root.shape and like.stride() == root.stride() and like.dtype == root.dtype
        if unchanged and not like.is_conj() and not like.is_neg():
            return over(memory)
        return ShardedView.of(memory, replay, like, base.device)

    with torch.inference_mode(base.is_inference()):  # a view shares its base's version counter, or its lack of one
        root = torch.empty(memory.distribution.shape, dtype=memory.local.dtype, device="meta")
        results = replay(root)
        if isinstance(results, torch.Tensor):
            return wrap(results, replay)
        return [wrap(like, partial(lambda i, full: replay(full)[i], index)) for index, like in enumerate(results)]


def _gathering(op: OpOverload, args: Positional, kwargs: Keywords) -> Any:
    fulls: dict[ShardMemory, torch.Tensor] = {}
    originals: dict[int, torch.Tensor] = {}

    def gathered(value: Any) -> Any:
        if not isinstance(value, SHARDED):
            return value.full_tensor() if isinstance(value, DTensor) else value
        if value.memory not in fulls:
            fulls[value.memory] = full_tensor_of(value.memory)
        full = value.replay(fulls[value.memory]) if isinstance(value, ShardedView) else fulls[value.memory]
        originals[id(full)] = value
        return full

    targets = [each for target in _targets(op, args, kwargs) for each in _listed(target)]
    if any(type(target) is DTensor for target in targets):
        raise ExecutionError(f"{op} cannot write a sharded tensor to a stock DTensor. Call `redistribute` on it first.")
    operands = [_mapped(gathered, value) for value in args]
    keywords = {name: _mapped(gathered, value) for name, value in kwargs.items()}
    result = op(*operands, **keywords)
    changed = {target.memory for target in targets if isinstance(target, SHARDED)}
    written = [(memory, full) for memory, full in fulls.items() if memory in changed]
    if torch.Tag.nondeterministic_seeded in op.tags:  # ranks may be seeded apart, and replicas must stay equal
        device = next(iter(fulls)).distribution.device
        for drawn in [full for _, full in written] or _listed(result):
            first = drawn.to(device).contiguous()
            peers().broadcast(as_bytes(first))
            drawn.copy_(first)
    for memory, full in written:
        if full.shape != memory.distribution.shape:
            _refuse_reshaping(op, args, kwargs)
        if full is not memory.local:
            memory.local.copy_(memory.distribution.take(full))
    if not targets or result is None:
        return result
    restored = [originals.get(id(each), each) for each in _listed(result)]
    return restored[0] if isinstance(result, torch.Tensor) else tuple(restored)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return list(map(function, value)) if isinstance(value, (list, tuple)) else function(value)


def _listed(value: Any) -> list[torch.Tensor]:
    return [each for each in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(each, torch.Tensor)]


def _refuse_reshaping(op: OpOverload, args: Positional, kwargs: Keywords) -> None:
    raise ExecutionError(
        f"{op} would change a sharded tensor's shape or strides in place, and its layout over the ranks is fixed. "
        "Use the form that returns a new tensor, or work on `.full_tensor()`."
    )


def _refuse_collective(op: OpOverload, args: Positional, kwargs: Keywords) -> None:
    raise ExecutionError(
        f"{op} was called on a sharded tensor, which already stands for the same full value on every rank: gradients "
        "are summed and weights kept equal for you. Remove the call, or pass `.to_local()`."
    )
