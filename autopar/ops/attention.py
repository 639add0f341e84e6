"""Fused attention, kept as one op on any device. Its kernel is picked when a rank runs it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autopar.ops.host import may_use_values, untried
from autopar.ops.library import define

aten = torch.ops.aten
Tensor = torch.Tensor
_ALIGNMENT = 16  # of a bias's rows, which CUDA's memory-efficient kernel needs
_CUDNN_LENGTHS = 128  # cuDNN builds a kernel for each shape, so it gets only the lengths that are multiples of this


def additive_mask(mask: Tensor, dtype: torch.dtype, square: bool, fill: float = -math.inf) -> Tensor | None:
    """A mask as the kernels take it, or None if it is the causal one, which they apply without a tensor."""
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    if square and mask.shape[-1] == mask.shape[-2] > 1 and may_use_values():  # on a GPU, worth its wait
        causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
        if torch.equal(mask, causal.expand_as(mask)):
            return None
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, fill)


def _unit_stride(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _is_aligned(bias: Tensor) -> bool:
    *strides, last = bias.stride()
    return last == 1 and all(each % _ALIGNMENT == 0 for each in (*strides, bias.storage_offset()))


def _efficient_operands(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> list[Any]:
    """CUDA's memory-efficient kernel takes one key head a query head, and a full, aligned bias."""
    group = query.shape[1] // key.shape[1]
    if bias is not None:
        bias = bias.expand(*bias.shape[:-1], key.shape[2])
        if not _is_aligned(bias):
            bias = torch.nn.functional.pad(bias, (0, -key.shape[2] % _ALIGNMENT)).contiguous()[..., : key.shape[2]]
        bias = bias.expand(*query.shape[:3], key.shape[2])
    return [query, *(x.repeat_interleave(group, 1) if group > 1 else x for x in (key, value)), bias]


def _uses_flash(query: Tensor, key: Tensor, bias: Tensor | None) -> bool:
    suits = bias is None and query.dtype.itemsize == 2 and query.shape[-1] <= 192 and query.shape[2] == key.shape[2]
    return suits and torch.cuda.get_device_capability(query.device)[0] >= 8


def _uses_cudnn(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool) -> bool:
    """Only since Hopper is it quicker than flash attention. It is not deterministic, which torch's test knows."""
    if bias is not None or query.shape[2] != key.shape[2] or query.shape[2] % _CUDNN_LENGTHS or not untried("cudnn"):
        return False
    query, key, value = (x.detach().requires_grad_() for x in (query, key, value))  # to test the backward kernel too
    params = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, causal, query.shape[1] != key.shape[1])
    with torch.enable_grad():
        suits = torch.backends.cuda.can_use_cudnn_attention(params)
    return suits and torch.cuda.get_device_capability(query.device)[0] >= 9


def attend_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    output, logsumexp, *_ = aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, True, 0.0, causal, scale=scale
    )
    return output, logsumexp.reshape(query.shape[:3])


def attend_cudnn_backward(tensors: tuple[Tensor, ...], logsumexp: Tensor, causal: bool, scale: float | None) -> Any:
    """`tensors` are the gradient, the queries, the keys, the values and the output."""
    unused, length = logsumexp.new_empty((), dtype=torch.int64), logsumexp.shape[2]
    options = logsumexp.contiguous()[..., None], unused, unused, None, None, None, length, length, 0.0, causal
    return aten._scaled_dot_product_cudnn_attention_backward(*tensors, *options, scale=scale)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of the scores. `causal` counts only without a bias."""
    (query, key, value), causal = _unit_stride(query, key, value), causal and bias is None
    if not query.is_cuda:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
        return kernel(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    if _uses_cudnn(query, key, value, bias, causal):
        return attend_cudnn(query, key, value, causal, scale)
    if _uses_flash(query, key, bias):
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)[:2]
    operands = _efficient_operands(query, key, value, bias)
    output, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(*operands, True, 0.0, causal, scale=scale)
    return output, logsumexp[..., : query.shape[2]]


@contextmanager
def in_fixed_order(wanted: bool) -> Iterator[None]:
    """CUDA's backward kernels add in no fixed order. Replicated ranks would drift apart, so they ask for one."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float | None,
    replicated: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    if replicated and query.is_cuda:
        with in_fixed_order(True):
            return attend_backward(gradient, query, key, value, output, logsumexp, bias, causal, scale)
    gradient, query, key, value, output = _unit_stride(gradient, query, key, value, output)
    causal = causal and bias is None
    if not query.is_cuda:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return kernel(gradient, query, key, value, output, logsumexp, 0.0, causal, attn_mask=bias, scale=scale)
    if _uses_cudnn(query, key, value, bias, causal):
        return attend_cudnn_backward((gradient, query, key, value, output), logsumexp, causal, scale)
    unused = query.new_empty((), dtype=torch.int64)  # the dropout's seed and offset
    if _uses_flash(query, key, bias):
        lengths = (None, None, query.shape[2], key.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(
            gradient,
            query,
            key,
            value,
            output,
            logsumexp.contiguous(),
            *lengths,
            0.0,
            causal,
            unused,
            unused,
            scale=scale,
        )
    logsumexp = torch.nn.functional.pad(logsumexp, (0, -query.shape[2] % 32), value=math.inf).contiguous()
    output = output.transpose(1, 2).contiguous().transpose(1, 2)  # this kernel takes that order for granted
    operands, wanted = _efficient_operands(query, key, value, bias), [True, True, True, False]
    of_query, of_key, of_value, _ = aten._scaled_dot_product_efficient_attention_backward(
        gradient, *operands, output, logsumexp, unused, unused, 0.0, wanted, causal, scale=scale
    )
    if key.shape[1] == query.shape[1]:
        return of_query, of_key, of_value
    return of_query, of_key.unflatten(1, (key.shape[1], -1)).sum(2), of_value.unflatten(1, (key.shape[1], -1)).sum(2)


def empty_gradients(gradient: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """Of the queries, keys and values. As the kernels give them, their heads lie within their positions."""
    return tuple(x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in tensors[:3])


def empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    precise = torch.promote_types(query.dtype, torch.float32)
    return torch.empty_like(query), query.new_empty(query.shape[:3], dtype=precise)


def _unsharded(kernel: Any) -> Any:
    def run(*args: Any) -> Any:
        *tensors, mask, causal, scale = args
        return kernel(*tensors, mask if mask is None else additive_mask(mask, args[0].dtype, False), causal, scale)

    return run


_TAIL = "Tensor? mask, bool causal, float? scale"
attention = define(
    f"attention(Tensor query, Tensor key, Tensor value, {_TAIL}) -> (Tensor, Tensor)", _unsharded(attend), empty_results
)
attention_backward = define(
    "attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor output, Tensor logsumexp, "
    f"{_TAIL}) -> (Tensor, Tensor, Tensor)",
    _unsharded(attend_backward),
    empty_gradients,
)
