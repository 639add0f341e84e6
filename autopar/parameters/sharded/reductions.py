"""Reductions of sharded tensors to one number each.

Each rank reduces the elements that it owns, so a replicated element counts once. One all-gather then carries those
numbers, however many tensors there are, and every rank combines them alike. The results are plain tensors.
A handler returns `NotImplemented` for a call that must gather instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar.parameters.sharded.tensor import Handler, ShardedTensor, values_of
from autopar.torch_private import OpOverload, foreach_norm, schema_of

aten = torch.ops.aten


def _named(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(schema_of(op).arguments, args)} | kwargs


def _is_total(named: dict[str, Any]) -> bool:
    tensor, dims = named["self"], named.get("dim")
    if type(tensor) is not ShardedTensor or named.get("keepdim") or not tensor.numel():
        return False
    return not dims or (tensor.ndim > 0 and sorted(dim % tensor.ndim for dim in dims) == list(range(tensor.ndim)))


def _norms(tensors: Sequence[Any], order: float, dtype: torch.dtype | None) -> Any:
    if any(type(tensor) not in (ShardedTensor, torch.Tensor) or not tensor.numel() for tensor in tensors):
        return NotImplemented
    parts = [values_of(tensor.memory) if type(tensor) is ShardedTensor else tensor for tensor in tensors]
    sharded = {
        index: tensor.memory.distribution
        for index, tensor in enumerate(tensors)
        if type(tensor) is ShardedTensor and not tensor.memory.distribution.everywhere
    }
    neutral: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
    for index, distribution in sharded.items():
        if not (distribution.owns and distribution.blocks):
            kind = parts[index].dtype, parts[index].device
            if kind not in neutral:
                neutral[kind] = parts[index].new_full((1,), 0 if order >= 0 else math.inf)
            parts[index] = neutral[kind]
    norms = list(foreach_norm(parts, order, dtype))
    if sharded:
        first = next(iter(sharded))
        shares = torch.stack([norms[index].to(norms[first].device) for index in sharded])
        totals = torch.linalg.vector_norm(sharded[first].from_all_ranks(shares).double(), order or 1, dim=0)
        for index, total in zip(sharded, totals.to(shares.dtype).unbind()):
            norms[index] = total.to(norms[index])
    return norms


def _foreach_norm(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = _named(op, args, kwargs)
    return _norms(named["self"], named.get("ord", 2), named.get("dtype"))


def _norm(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = _named(op, args, kwargs)
    if not _is_total(named):
        return NotImplemented
    order = named.get("ord", named.get("p"))
    return _norms([named["self"]], 2 if order is None else order, named.get("dtype"))[0]


def _total(
    tensor: ShardedTensor, reduce: Callable[..., torch.Tensor], first: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """`first` reduces a rank's elements, and `reduce` the results of the ranks that own any."""
    local, distribution = values_of(tensor.memory), tensor.memory.distribution
    if distribution.everywhere:
        return first(local)
    counts = bool(distribution.owns and distribution.blocks)
    share = first(local if counts else local.new_zeros(1))
    shares, counted = distribution.from_all_ranks(torch.stack([share, share.new_tensor(counts)])).unbind(1)
    return reduce(shares[counted != 0])


def _sum(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = _named(op, args, kwargs)
    if not _is_total(named):
        return NotImplemented
    tensor, mean = named["self"], op.overloadpacket is aten.mean
    dtype = op.overloadpacket(tensor.local.new_empty(0), dtype=named.get("dtype")).dtype
    # Shares in a narrow type would round, or overflow, where one device's wider accumulator does not.
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    total = _total(tensor, torch.sum, lambda local: local.to(dtype).sum(dtype=wide))
    return (total / tensor.numel() if mean else total).to(dtype)


def _idempotent(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _total(args[0], op, op) if _is_total(_named(op, args, kwargs)) else NotImplemented


REDUCTIONS: dict[OpOverload, Handler] = {
    aten._foreach_norm.Scalar: _foreach_norm,
    **dict.fromkeys([aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim], _norm),
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim], _sum),
    **dict.fromkeys([aten.max.default, aten.min.default, aten.amax.default, aten.amin.default], _idempotent),
    **dict.fromkeys([aten.any.default, aten.all.default], _idempotent),
}
