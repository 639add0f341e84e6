"""The rule of `class_log_prob`. With sharded classes it all-reduces three numbers for each token, and no logits."""

from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ir.layout import PARTIAL, PARTIAL_MAX, REPLICATED
from autopar.ir.program import Call, Local
from autopar.ops.cross_entropy import class_log_prob, class_log_prob_backward
from autopar.rules.indexing import gather_from, scatter_add_to
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, describe

aten = torch.ops.aten


def _step(site: Site, target: Any, *args: Any, like: Local) -> Local:
    return site.emit.compute(Call(target, args), like)[0]


def _forward(site: Site) -> list[Local]:
    (logits, dim, index), (log_prob, exponentials, total) = site.arguments.values(), site.results

    def reduced(call: Call, partial: int, like: Local, kernel: Any = None) -> Local:
        (part,) = site.emit.compute(call, like.laid_out(logits.instead(dim, partial, like.layout)), kernel=kernel)
        return site.emit.reshard(part, like.layout)

    highest = reduced(Call(aten.amax.default, (logits, [dim], True)), PARTIAL_MAX, total)
    # Picked first, so that the logits are last used by the subtraction, which can then overwrite them.
    picked = reduced(gather_from(logits, dim, index), PARTIAL, log_prob, aten.gather.default)
    exponentials = _step(
        site, aten.exp.default, _step(site, aten.sub.Tensor, logits, highest, like=logits), like=exponentials
    )
    total = reduced(Call(aten.sum.dim_IntList, (exponentials, [dim], True)), PARTIAL, total)
    # Large logits cancel before the small logarithm is taken away.
    shifted, normaliser = (
        _step(site, aten.sub.Tensor, picked, highest, like=total),
        _step(site, aten.log.default, total, like=total),
    )
    return [_step(site, aten.sub.Tensor, shifted, normaliser, like=log_prob), exponentials, total]


def _backward(site: Site) -> list[Local]:
    (gradient, exponentials, total, dim, index), (result,) = site.arguments.values(), site.results
    scale = _step(site, aten.div.Tensor, _step(site, aten.neg.default, gradient, like=gradient), total, like=total)
    scaled = _step(site, aten.mul.Tensor, exponentials, scale, like=result)
    return site.emit.compute(scatter_add_to(scaled, dim, index, gradient), result)


@rule(class_log_prob, class_log_prob_backward)
def _class_log_prob(op: Op) -> Rule:
    dim, values = op.arguments["dim"], (*op.operands, *op.results)
    labels = [["classes" if each == dim % value.ndim else each for each in range(value.ndim)] for value in values]
    algorithm = _forward if op.target is class_log_prob else _backward
    return describe(op, labels, contiguous=["classes"], reduction=REPLICATED, algorithms=[algorithm])
