"""Functions that are traced in a form of our own, because torch's would hide what may be sharded."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from autopar.capture.decompositions.encoders import encoder_forward
from autopar.capture.decompositions.losses import cross_entropy, ctc_loss, gaussian_nll_loss
from autopar.capture.decompositions.statistics import batch_norm_forward
from autopar.capture.derivatives import is_transformed
from autopar.capture.patches import patched
from autopar.errors import CaptureError
from autopar.ops.attention import attention, attention_backward
from autopar.rules.pointwise import checked
from autopar.torch_private import BatchNorm, is_all_true, version_of

Tensor = torch.Tensor
_native_attention = F.scaled_dot_product_attention


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        output, logsumexp = attention(query, key, value, mask, *options)
        ctx.save_for_backward(query, key, value, output, logsumexp, mask)
        ctx.options = options
        return output.clone()  # The model may write to it. The graph keeps no such copy.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return *attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None
        # With create_graph=True the gradients need a derivative of their own, which the fused kernels lack.
        *saved, _, _, mask = ctx.saved_tensors
        # Each gets a gradient of its own, even if they are one tensor.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in saved]
        causal, scale = ctx.options
        with torch.autocast(gradient.device.type, enabled=False):
            output = _unfused(*inputs, mask, 0.0, causal, scale=scale, enable_gqa=True)
            return *torch.autograd.grad(output, inputs, gradient, create_graph=True), None, None, None


def _unfused(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return _native_attention(*args, **kwargs)


def _autocast(x: Tensor) -> Tensor:
    cast = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if cast else x


def _asks_for_float32(query: Tensor) -> bool:
    """`sdpa_kernel` picks among kernels that agree, but for the math one, which upcasts from half precision."""
    flags = torch.backends.cuda  # they hold for every device
    fused = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    return not fused and _autocast(query).dtype.itemsize < 4


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    fused = (
        not _asks_for_float32(query)
        and query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
        and dropout_p == 0
        and query.numel() != 0 != key.numel()
        and value.numel() != 0
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
        and not any(map(is_transformed, (query, key, value)))
        and not (query.is_cuda and (query.dtype == torch.float64 or query.shape[3] % 8 or value.shape[3] % 8))
    )
    if not fused:
        return _unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None:
        attn_mask = _autocast(attn_mask)[(None,) * (4 - attn_mask.ndim)]
    operands, width = [_autocast(x) for x in (query, key, value)], value.shape[3]
    if width == query.shape[3]:
        return _Attention.apply(*operands, attn_mask, bool(is_causal), scale)
    # The kernels take one width. Zeros add nothing to a score, and give columns of the output that are dropped.
    widest, scale = max(width, query.shape[3]), int(query.shape[3]) ** -0.5 if scale is None else scale
    operands = [x if x.shape[3] == widest else F.pad(x, (0, widest - x.shape[3])) for x in operands]
    return _Attention.apply(*operands, attn_mask, bool(is_causal), scale)[..., :width].contiguous()


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """A function's own calls are hidden from the mode that caught it, so the one that matters is redirected."""
    with patched(F, "scaled_dot_product_attention", _attention):
        return F.multi_head_attention_forward(*args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Traced, torch's form gives a row of zeros for a class that is out of range, where eager mode raises."""
    if num_classes >= 0:
        tensor = checked(tensor, (tensor >= 0) & (tensor < num_classes), "A class given to one_hot is out of range.")
    return F.one_hot(tensor, num_classes)


def _validate(valid: Tensor) -> bool:
    """torch.distributions checks its arguments with this. The check is made when the program runs."""
    torch.ops.aten._assert_async.msg(valid.all(), "A distribution's parameter or sample is outside its support.")
    return True


def _embedding_bag(*args: Any, **kwargs: Any) -> Tensor:
    """An embedding and a sum, so that the table may be sharded either way, and bags of one size by sample."""
    bound = inspect.signature(F.embedding_bag).bind(*args, **kwargs)
    bound.apply_defaults()
    indices, table, offsets, max_norm, _, by_frequency, mode, sparse, weights, closed, padding = (
        bound.arguments.values()
    )
    usual = indices.ndim == (2 if offsets is None else 1) and mode in (("sum", "mean") if weights is None else ("sum",))
    if not usual or max_norm is not None or by_frequency or sparse:
        return F.embedding_bag(*args, **kwargs)
    rows = F.embedding(indices, table, padding)
    counted = torch.ones_like(indices, dtype=torch.bool) if padding is None else indices != padding % table.shape[0]
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    rows = rows if padding is None else torch.where(counted.unsqueeze(-1), rows, 0)
    if offsets is None:
        sums, counts = rows.sum(1), counted.sum(1)
    else:
        positions, count = torch.arange(indices.shape[0], device=indices.device), offsets.shape[0]
        bags, kept = torch.searchsorted(offsets.long(), positions, right=True) - 1, count - closed
        sums = rows.new_zeros(count, table.shape[1]).index_add(0, bags, rows)[:kept]
        counts = bags.new_zeros(count).index_add(0, bags, counted.long())[:kept]
    return sums if mode == "sum" else sums / counts.clamp(min=1).unsqueeze(-1)


def _lstm(*args: Any, **kwargs: Any) -> Any:
    """Step by step, as on other devices: oneDNN's fused layer keeps a workspace that has no dimensions to shard."""
    with torch.backends.mkldnn.flags(False, deterministic=None, allow_tf32=None, fp32_precision=None):
        return torch.lstm(*args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Switched off, it returns its input itself, which a later write then reaches. Traced, torch's returns a copy."""
    off = isinstance(p, int | float) and (p == 0 or (0 <= p <= 1 and not training))
    return input if off else F.dropout(input, p, training, inplace)


OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    _native_attention: _attention,
    torch.ops.aten.scaled_dot_product_attention: _attention,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
    F.cross_entropy: cross_entropy,
    F.ctc_loss: ctc_loss,
    F.gaussian_nll_loss: gaussian_nll_loss,
    is_all_true: _validate,
    F.one_hot: _one_hot,
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    F.embedding_bag: _embedding_bag,
    torch.lstm: _lstm,
}


class Overrides(TorchFunctionMode):
    def __enter__(self) -> Any:
        # Every batch norm sees the whole batch here, so one that would synchronise is traced as a plain one.
        self._patches, self._windows = ExitStack(), list[tuple[Tensor, int]]()
        for kind in (BatchNorm, torch.nn.SyncBatchNorm):
            self._patches.enter_context(patched(kind, "forward", batch_norm_forward))
        self._patches.enter_context(patched(torch.nn.TransformerEncoder, "forward", encoder_forward))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._patches.close()
        if exception[0] is None and any(version_of(windows) != version for windows, version in self._windows):
            raise CaptureError(
                "The model writes in place to a tensor that unfold() has divided into windows with gaps, and a trace "
                "would lose what lies in the gaps. Clone the windows, or write with slices."
            )

    def _unfold(self, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
        """Torch undoes a write through `unfold` with its gradient, which is zero wherever no window lies."""
        windows = x.unfold(dimension, size, step)
        if not x.ndim or (step < size and windows.shape[dimension % x.ndim] != 1):
            return windows  # They overlap, and torch refuses the write.
        dim = dimension % x.ndim
        count = windows.shape[dim]
        step = max(step, size)
        if count * step > x.shape[dim]:
            self._windows.append((windows, version_of(windows)))
            return windows
        return (
            x.narrow(dim, 0, count * step).unflatten(dim, (count, step)).narrow(dim + 1, 0, size).movedim(dim + 1, -1)
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._unfold if function is Tensor.unfold else function
        return OVERRIDES.get(function, function)(*args, **(kwargs or {}))
