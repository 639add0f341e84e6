"""Reductions and scans. Sharding a reduced dimension leaves a partial sum, maximum or minimum."""

import math
from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ir.layout import PARTIAL_MAX, PARTIAL_MIN
from autopar.ir.program import Call
from autopar.ops.library import define
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, along, calling, describe, numbered

aten = torch.ops.aten


def reduced_dims(op: Op) -> list[int]:
    dims, ndim = op.arguments.get("dim"), op.operands[0].ndim
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({dim % ndim for dim in dims or range(ndim)}) if ndim else []


def reduction_labels(op: Op) -> list[list[Any]]:
    x, dims = op.operands[0], reduced_dims(op)
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    return [numbered(x), *(numbered(result) if result.ndim == x.ndim else kept for result in op.results)]


@rule(aten.sum)
def _sum(op: Op) -> Rule:
    return describe(op, reduction_labels(op), linear=[[0]] if op.operands[0].dtype == op.results[0].dtype else [])


def share_of_mean(x: torch.Tensor, dims: list[int], keepdim: bool, count: int, dtype: torch.dtype) -> torch.Tensor:
    # A half-precision sum would overflow where the mean does not.
    return (x.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32)) / count).to(dtype)


@rule(aten.mean)
def _mean(op: Op) -> Rule:
    dims = reduced_dims(op)

    def local(site: Site) -> Call:
        x, count = site.operands[0], math.prod(op.operands[0].shape[dim] for dim in dims)
        if not any(x.is_sharded(dim) for dim in dims):
            return site.call()
        return Call(share_of_mean, (x, dims, site.arguments.get("keepdim", False), count, op.results[0].dtype))

    return describe(op, reduction_labels(op), linear=[[0]], local=local)


@rule(aten.amax, aten.max.default, aten.any.default, aten.any.dim, aten.any.dims)
def _maximum(op: Op) -> Rule:
    return describe(op, reduction_labels(op), reduction=PARTIAL_MAX)


@rule(aten.amin, aten.min.default, aten.all.default, aten.all.dim, aten.all.dims)
def _minimum(op: Op) -> Rule:
    return describe(op, reduction_labels(op), reduction=PARTIAL_MIN)


def share_of_variance(x: torch.Tensor, mean: torch.Tensor, dims: list[int], divisor: float) -> torch.Tensor:
    """The squared deviations from the full tensor's `mean`, summed over this part and divided.

    They are taken from the part's own mean, and then shifted: no difference of large squares loses the digits.
    """
    if dims == [0, *range(2, x.ndim)] and x.ndim > 1:
        # Several times faster. The type of its running statistics, which are not used, sets that of its results.
        own, spread = torch.batch_norm_update_stats(x, *mean.new_zeros(2, len(mean)), 0.0)  # type: ignore[call-arg]
    else:
        spread, own = torch.var_mean(x.to(mean.dtype), dims, correction=0)
    return (spread + (own - mean).square()) * math.prod(x.shape[dim] for dim in dims) / divisor


variance_about = define(
    "variance_about(Tensor x, Tensor mean, int[] dim, Scalar divisor) -> Tensor",
    share_of_variance,
    lambda x, mean, *_: torch.empty_like(mean),
)


@rule(variance_about)
def _variance(op: Op) -> Rule:
    x, result = reduction_labels(op)
    return describe(op, [x, result, result], local=calling(share_of_variance))


@rule(aten.nansum, aten.count_nonzero)
def _count(op: Op) -> Rule:
    return describe(op, reduction_labels(op))


_POSITIONS = [aten.argmax, aten.argmin, aten.max.dim, aten.min.dim]
_BY_ORDER = [*_POSITIONS, aten.kthvalue, aten.median, aten.nanmedian, aten.mode]
_SPREADS = [aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction]


@rule(*_BY_ORDER, aten.aminmax, aten.prod, aten.linalg_vector_norm, *_SPREADS)
def _along_replicated_dims(op: Op) -> Rule:
    return describe(op, reduction_labels(op), whole=reduced_dims(op))


@rule(aten.cumsum.default, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.sort, aten.topk)
def _scan(op: Op) -> Rule:
    linear = op.target is aten.cumsum.default and op.operands[0].dtype == op.results[0].dtype
    return along(op, op.arguments["dim"], linear=[[0]] if linear else [])
