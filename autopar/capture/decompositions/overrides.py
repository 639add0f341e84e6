"""Functions that are traced in a form of our own, because torch's would hide what may be sharded."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from autopar.capture.decompositions.attention import native_attention, scaled_dot_product_attention
from autopar.capture.decompositions.encoders import encoder_forward
from autopar.capture.decompositions.experts import stock_experts
from autopar.capture.decompositions.flex import flex_attention, native_flex_attention
from autopar.capture.decompositions.losses import cross_entropy, ctc_loss, gaussian_nll_loss
from autopar.capture.decompositions.recurrent import CELLS
from autopar.capture.decompositions.statistics import batch_norm_forward
from autopar.capture.patches import patched
from autopar.errors import CaptureError
from autopar.rules.pointwise import checked
from autopar.torch_private import FLEX_DEVICE_CHECK, BatchNorm, is_all_true, version_of

Tensor = torch.Tensor


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """A function's own calls are hidden from the mode that caught it, so the one that matters is redirected."""
    with patched(F, "scaled_dot_product_attention", scaled_dot_product_attention):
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
    native_attention: scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
    native_flex_attention: flex_attention,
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
    **CELLS,
}


class Overrides(TorchFunctionMode):
    def __enter__(self) -> Any:
        # Every batch norm sees the whole batch here, so one that would synchronise is traced as a plain one.
        self._patches, self._windows = ExitStack(), list[tuple[Tensor, int]]()
        for kind in (BatchNorm, torch.nn.SyncBatchNorm):
            self._patches.enter_context(patched(kind, "forward", batch_norm_forward))
        self._patches.enter_context(patched(torch.nn.TransformerEncoder, "forward", encoder_forward))
        # Its own kernels have no backward on a CPU, and none on the meta device, but they are not what will run.
        self._patches.enter_context(patched(*FLEX_DEVICE_CHECK, lambda *_: None))
        # On a GPU it would move the weights into one block of memory for cuDNN, whose kernel no program calls.
        self._patches.enter_context(patched(torch.nn.RNNBase, "flatten_parameters", lambda _: None))
        self._patches.enter_context(stock_experts())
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
