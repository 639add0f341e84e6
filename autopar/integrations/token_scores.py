"""TRL's scores for each token, from a head's input and weight, written so that the logits need not exist in full.

The label's log-probability is plain torch, in which the compiler finds its fused head. Statistics beside it, such as
the entropy, come from one op that works on chunks of tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from autopar.ir.graph import Op
from autopar.ops.head import block_length, chunk_length
from autopar.ops.library import define
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, describe

_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _transformed(logits: Tensor, scale: float, cap: float, temperature: float) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if scale == 1 else logits * scale
    logits = cap * torch.tanh(logits / cap) if cap else logits
    return logits if temperature == 1 else logits / temperature


def _block_statistics(logits: Tensor, labels: Tensor, wanted: Sequence[bool]) -> Tensor:
    found = logits.new_zeros(len(logits), len(_STATISTICS))
    highest = logits.amax(1, keepdim=True)
    if wanted[2]:
        found[:, 2] = logits.mean(1)
    if wanted[3]:
        found[:, 3] = logits.argmax(1) == labels
    if wanted[0] or wanted[1]:
        exponentials = logits.sub_(highest).clamp_(min=torch.finfo(logits.dtype).min).exp()
        total = exponentials.sum(1)
        found[:, 0] = total.log() - logits.mul_(exponentials).sum(1) / total
        if wanted[1]:
            found[:, 1] = exponentials.square_().sum(1).log() - 2 * total.log()
    return found


def _statistics(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, transform: Sequence[float], wanted: Sequence[bool]
) -> Tensor:
    found, chunk, block = [], chunk_length(*weight.shape), block_length(*weight.shape)
    for tokens, own in zip(x.split(chunk), labels.split(chunk)):
        blocks = zip(F.linear(tokens, weight, bias).split(block), own.split(block))
        found += [_block_statistics(_transformed(logits, *transform), each, wanted) for logits, each in blocks]
    return torch.cat(found).float()


token_statistics = define(
    "token_statistics(Tensor x, Tensor weight, Tensor labels, Tensor? bias, float[] transform, bool[] wanted) "
    "-> Tensor",
    _statistics,
    lambda x, *_: x.new_empty(x.shape[0], len(_STATISTICS), dtype=torch.float32),
)


@rule(token_statistics)
def _by_token(op: Op) -> Rule:
    labels = "n k, v k, n" + ", v" * (len(op.operands) > 3)
    return describe(op, f"{labels} -> n _", whole={"k", "v"}, contraction=True)


class _Entropy(torch.autograd.Function):
    """Gives the entropy its derivative. Only a loss that uses it pays for that, with logits in full."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, x: Tensor, weight: Tensor, bias: Any, transform: list[float]) -> Tensor:
        ctx.save_for_backward(entropy, x, weight, bias)
        ctx.transform = transform
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (entropy, x, weight, bias), (scale, cap, temperature) = ctx.saved_tensors, ctx.transform
        logits = _transformed(F.linear(x, weight, bias), scale, cap, temperature)
        log_probs = logits.log_softmax(1)
        slope = -gradient.unsqueeze(1) * log_probs.exp() * (log_probs + entropy.unsqueeze(1)) * (scale / temperature)
        slope = (slope * (1 - (logits * (temperature / cap)).square()) if cap else slope).to(x.dtype)
        return None, slope @ weight, slope.t() @ x, None if bias is None else slope.sum(0), None


class TokenScores:
    """Has the arguments and results of TRL's `ChunkedLogProbFunction`."""

    @staticmethod
    def apply(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        chunk_size: int,
        cap: float | None,
        scale: float,
        outputs: Sequence[str],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        classes: int | None,
    ) -> tuple[Tensor | None, ...]:
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        x, weight, bias = x.to(dtype), weight[:classes].to(dtype), None if bias is None else bias[:classes].to(dtype)
        transform, wanted = [scale, cap or 0.0, temperature], [name in outputs for name in _STATISTICS]
        logits = _transformed(F.linear(x, weight, bias), *transform)
        if support_ids is not None:
            supported = logits.gather(1, support_ids.clamp(min=0)).masked_fill(support_ids < 0, -torch.inf)
            log_probs = logits - supported.logsumexp(1, keepdim=True)
        else:
            log_probs = logits.log_softmax(1)
        own = log_probs.gather(1, labels.unsqueeze(1)).squeeze(1).float()
        scores = (
            None if score_ids is None else log_probs.gather(1, score_ids.clamp(min=0)).masked_fill(score_ids < 0, 0)
        )
        if not any(wanted):
            return own, None, None, None, None, scores
        constant = x.detach(), weight.detach(), labels, None if bias is None else bias.detach()
        entropy, squares, mean, top = token_statistics(*constant, transform, wanted).unbind(1)
        found = _Entropy.apply(entropy, x, weight, bias, transform), squares, mean, top > 0
        return own, *(each if asked else None for each, asked in zip(found, wanted)), scores
