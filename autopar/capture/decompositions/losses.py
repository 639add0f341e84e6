"""Losses as a value for each element and then a plain reduction, whose count depends on the labels alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from autopar.capture.derivatives import first_derivative
from autopar.capture.patches import patched
from autopar.capture.provenance import stack, users_line
from autopar.errors import CaptureError
from autopar.ir.graph import where
from autopar.rules.losses import ELEMENTWISE, ELEMENTWISE_GRADIENTS, ctc, ctc_backward
from autopar.rules.pointwise import checked
from autopar.torch_private import named_arguments

Tensor = torch.Tensor
_NONE, _MEAN = 0, 1  # ATen's numbers for the reductions
_REDUCTIONS = ("none", "mean", "sum")


def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = named_arguments(op, args, kwargs)
    reduction, arguments["reduction"] = arguments["reduction"], _NONE
    if reduction == _NONE:
        return NotImplemented
    if "grad_output" not in arguments:
        losses = op(*arguments.values())
        return losses.mean() if reduction == _MEAN else losses.sum()
    shape = torch.broadcast_shapes(arguments["self"].shape, arguments["target"].shape)
    arguments["grad_output"] = (arguments["grad_output"] / (math.prod(shape) if reduction == _MEAN else 1)).expand(
        shape
    )
    return op(*arguments.values())


REDUCED_LOSSES: dict[Any, Callable[..., Any]] = {
    op: partial(_elementwise, op) for op in (*ELEMENTWISE, *ELEMENTWISE_GRADIENTS)
}


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` in plain ops: the classes may be sharded, and the count of labels needs only the labels."""
    dim = min(1, input.ndim - 1)
    usual = (
        dim >= 0
        and target.dtype == torch.int64
        and target.shape == input.shape[:dim] + input.shape[dim + 1 :]
        and (weight is None or weight.shape == (input.shape[dim],))
        and (size_average, reduce) == (None, None)
        and reduction in _REDUCTIONS
        and 0 <= label_smoothing <= 1
    )
    if not usual:
        return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)
    # A copy, which the graph drops: torch does not save the logits, so the model may overwrite them afterwards.
    x = input.to(torch.promote_types(input.dtype, torch.float32), copy=True)
    counted = target != ignore_index
    target = torch.where(counted, target, 0)
    if label_smoothing:  # It reads every class's log-probability, and in this form the classes may still be sharded.
        shifted = x - x.detach().amax(dim, keepdim=True)
        scores = shifted - shifted.exp().sum(dim, keepdim=True).log()
    else:
        scores = x.log_softmax(dim)
    losses = -scores.gather(dim, target.unsqueeze(dim)).squeeze(dim)
    weights = counted.to(x.dtype)
    if weight is not None:
        weights = weights * weight[target]
        losses = losses * weights
    if label_smoothing:
        every = -scores if weight is None else -scores * weight.reshape(-1, *[1] * (x.ndim - dim - 1))
        losses = (1 - label_smoothing) * losses + label_smoothing * every.mean(dim)
    losses = torch.where(counted, losses, 0.0)
    if reduction != "none":
        losses = losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
    return losses if torch.is_autocast_enabled(x.device.type) else losses.to(input.dtype)


class _Alignment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:4])
        ctx.options, ctx.place = args[4:], where("", users_line(stack()))
        return ctc(*args[:5])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        tensors, place = (gradient, *ctx.saved_tensors), ctx.place

        def refusal() -> CaptureError:
            return CaptureError(
                f"The ctc_loss in {place} is differentiated twice, and torch has no second derivative of it. "
                "Take its gradient without create_graph=True."
            )

        return *first_derivative(lambda: [ctc_backward(*tensors, *ctx.options)], tensors, refusal), *[None] * 5


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`F.ctc_loss` with one row of targets for each sample, so that the batch may be sharded."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    single, device = log_probs.ndim == 2, log_probs.device
    scores = log_probs.unsqueeze(1) if single else log_probs
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    lengths, counts = (torch.as_tensor(n, device=device).long().reshape(-1) for n in (input_lengths, target_lengths))
    targets, needed = targets.to(device).long(), counts
    if targets.ndim == 1:
        # A target longer than the input has no alignment, however much longer it is.
        positions = (counts.cumsum(0) - counts).unsqueeze(1) + torch.arange(scores.shape[0] + 1, device=device)
        positions = checked(
            positions, counts.sum() == targets.shape[0], "ctc_loss: the targets' lengths do not add up."
        )
        targets = F.pad(targets, (0, 1))[positions.minimum(counts.sum())]
        needed = counts.clamp(max=scores.shape[0] + 1)
    losses = _Alignment.apply(scores, targets, lengths, needed, blank, zero_infinity)
    losses = torch.where(losses == torch.inf, 0, losses) if zero_infinity else losses
    if reduction == "none":
        return losses[0] if single else losses
    return (losses / counts.clamp(min=1)).mean() if reduction == "mean" else losses.sum()


def gaussian_nll_loss(input: Tensor, target: Tensor, var: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`F.gaussian_nll_loss`, with its check for a negative variance moved from Python into the graph."""
    if isinstance(var, Tensor):
        var = _Checked.apply(var, var >= 0, "var has negative entry/entries")
    with patched(torch, "any", lambda _: False):
        return F.gaussian_nll_loss(input, target, var, *args, **kwargs)


class _Checked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return checked(*args)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None, None
