"""Losses before their reduction, which is traced as an op of its own."""

from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ops.library import define
from autopar.rules.pointwise import pointwise
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, describe

aten = torch.ops.aten
Tensor = torch.Tensor

_NAMES = ("binary_cross_entropy", "huber_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss")
ELEMENTWISE = [getattr(aten, name).default for name in (*_NAMES, "binary_cross_entropy_with_logits")]
ELEMENTWISE_GRADIENTS = [getattr(aten, f"{name}_backward").default for name in _NAMES]
rule(*ELEMENTWISE, *ELEMENTWISE_GRADIENTS)(pointwise)


def _alignments(scores: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, blank: int) -> Any:
    arguments = scores, targets, lengths.tolist(), target_lengths.tolist()
    return arguments, aten._ctc_loss.default(*arguments, blank)


def _ctc_backward(gradient: Tensor, *rest: Any) -> Tensor:
    *tensors, blank, zero_infinity = rest
    arguments, results = _alignments(*tensors, blank)  # type: ignore[call-arg]
    return aten._ctc_loss_backward.default(gradient.contiguous(), *arguments, *results, blank, zero_infinity)


# Torch's own op returns a table whose size depends on the lengths. These make it again instead of saving it.
_ARGUMENTS = "Tensor scores, Tensor targets, Tensor lengths, Tensor target_lengths, int blank"
ctc = define(
    f"ctc({_ARGUMENTS}) -> Tensor",
    lambda *args: _alignments(*args)[1][0],
    lambda scores, *_: scores.new_empty(scores.shape[1]),
)
ctc_backward = define(
    f"ctc_backward(Tensor gradient, {_ARGUMENTS}, bool zero_infinity) -> Tensor",
    _ctc_backward,
    lambda gradient, scores, *_: scores.new_empty(scores.shape),
)


@rule(ctc, ctc_backward)
def _ctc(op: Op) -> Rule:
    return describe(op, "_ n _, n _, n, n -> n" if op.target is ctc else "n, _ n _, n _, n, n -> _ n _")
