"""Variances, norms and batch normalisation in terms of sums, so that what they reduce over may be sharded.

mean = x.mean(dims)                          a partial sum where `dims` are sharded
variance = variance_about(x, mean, dims)     and another
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.rules.normalisations import channel_sums, normalise
from autopar.rules.reductions import variance_about
from autopar.torch_private import BatchNorm, check_batch_norm_input

aten = torch.ops.aten
_plain_forward = BatchNorm.forward


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _dims(x: Tensor, dims: Any) -> list[int]:
    return sorted(dim % x.ndim for dim in dims or range(x.ndim))


def _spread(
    root: bool, with_mean: bool, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    if x.is_complex() or not x.ndim or x.numel() == 0:
        return NotImplemented
    dims = _dims(x, dim)
    divisor = math.prod(x.shape[dim] for dim in dims) - (1 if correction is None else correction)
    if divisor <= 0:  # One part's 0 / 0 would hide another's infinity.
        return NotImplemented
    mean = x.mean(dims, dtype=_precise(x))
    variance = variance_about(x, mean, dims, divisor)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)] if keepdim else mean.shape
    spread, mean = (each.to(x.dtype).reshape(shape) for each in (variance.sqrt() if root else variance, mean))
    return (spread, mean) if with_mean else spread


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if x.is_complex() or not x.ndim or x.numel() == 0 or order == 0:
        return NotImplemented
    dims, dtype = _dims(x, dim), dtype or x.dtype
    x = x.to(torch.promote_types(dtype, torch.float32))
    if math.isinf(order):
        return (x.abs().amax if order > 0 else x.abs().amin)(dims, keepdim).to(dtype)
    powers = x.square() if order == 2 else x.abs().pow(order)
    return powers.sum(dims, keepdim).pow(1 / order).to(dtype)


def _channels(x: Tensor, tensor: Tensor | None, default: float) -> Tensor:
    return x.new_full((x.shape[1],), default, dtype=_precise(x)) if tensor is None else tensor.to(_precise(x))


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Any, ...]:
    """The output, the saved mean and inverse deviation, and the new running statistics."""
    if training:
        dims, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
        mean = x.mean(dims, dtype=_precise(x))
        variance = variance_about(x, mean, dims, count)
        saved = mean, (variance + epsilon).rsqrt()
        if running_mean is not None and running_variance is not None:
            running_mean, running_variance = (
                (old * (1 - momentum) + new * momentum).to(old.dtype)
                for old, new in ((running_mean, mean), (running_variance, variance * count / (count - 1)))
            )
    else:
        mean, variance = _channels(x, running_mean, 0), _channels(x, running_variance, 1)
        saved = x.new_empty(0), x.new_empty(0)
    output = normalise(x, _channels(x, weight, 1), _channels(x, bias, 0), mean, variance, epsilon)
    return output, *saved, running_mean, running_variance


def _batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    epsilon: float,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    if not training:
        mean, scale = _channels(x, running_mean, 0), (_channels(x, running_variance, 1) + epsilon).rsqrt()
    of_weight, of_bias = channel_sums(gradient, x, mean, scale)
    gain = scale * _channels(x, weight, 1)
    spread_out = gain.reshape(-1, *[1] * (x.ndim - 2))
    if training:
        # What reaches x through the statistics is affine in x, so the forward kernel computes it.
        share = gain / -(x.numel() // x.shape[1])
        indirect = normalise(x, of_weight * scale * share, of_bias * share, mean, torch.ones_like(mean), 0.0)
        of_x = torch.addcmul(indirect, gradient, spread_out)
    else:
        of_x = gradient * spread_out
    dtype = (x if weight is None else weight).dtype
    gradients = of_x.to(x.dtype), of_weight.to(dtype), of_bias.to(dtype)
    return tuple(each if needed else None for each, needed in zip(gradients, wanted))


def batch_norm_forward(module: Any, input: Tensor) -> Tensor:
    """With `momentum=None` torch's `forward` reads the count of batches into Python. Here it stays a tensor."""
    if module.momentum is not None or not (module.training and module.track_running_stats):
        return _plain_forward(module, input)
    check_batch_norm_input(module, input)
    mean, variance = torch.zeros_like(module.running_mean), torch.zeros_like(module.running_var)
    output = F.batch_norm(input, mean, variance, module.weight, module.bias, True, 1.0, module.eps)
    count = module.num_batches_tracked.add_(1)
    for running, new in ((module.running_mean, mean), (module.running_var, variance)):
        running.add_((new - running) / count)
    return output


def _without_running(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *options)[:3]


def _without_training(*args: Any) -> Any:
    *tensors, momentum, epsilon = args
    return _batch_norm(*tensors, False, momentum, epsilon)[:3]  # type: ignore[call-arg]


def _with_reserve(x: Tensor, *args: Any) -> Any:
    results = _batch_norm(x, *args[:4], True, *args[4:])  # type: ignore[call-arg]
    return *results[:3], x.new_empty(0, dtype=torch.uint8), *results[3:]


# Under the Python dispatcher every other form, cuDNN's too, becomes one of these.
STATISTICS: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _without_running,
    aten._native_batch_norm_legit_no_training.default: _without_training,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten._batch_norm_with_update_functional.default: _with_reserve,
    aten.batch_norm_backward.default: lambda *args: _batch_norm_backward(*args[:-1]),
    aten.var.correction: partial(_spread, False, False),
    aten.std.correction: partial(_spread, True, False),
    aten.var_mean.correction: partial(_spread, False, True),
    aten.std_mean.correction: partial(_spread, True, True),
    aten.linalg_vector_norm.default: _vector_norm,
}
