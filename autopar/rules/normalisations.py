"""Softmax and the normalisations. What is normalised over stays replicated, except in batch normalisation.

That is traced as a mean and a variance, which are reductions like any other, and then the two ops defined here.
"""

from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ir.program import Call
from autopar.ops.library import define
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, along, broadcast, calling, describe, ratio

aten = torch.ops.aten
Tensor = torch.Tensor


@rule(
    aten._softmax, aten._safe_softmax, aten._log_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data
)
def _softmax(op: Op) -> Rule:
    return along(op, op.arguments["dim"], linear=[[0]] if len(op.operands) == 2 else [])


@rule(aten.native_layer_norm, aten.native_layer_norm_backward, aten._fused_rms_norm, aten._fused_rms_norm_backward)
def _layer_norm(op: Op) -> Rule:
    normalised, labels = range(-len(op.arguments["normalized_shape"]), 0), map(broadcast, (*op.operands, *op.results))
    if "grad_out" not in op.arguments:
        return describe(op, list(labels), whole=normalised)
    return describe(op, list(labels), whole=normalised, linear=[[0]], local=Site.packed)


@rule(aten.native_group_norm, aten.native_group_norm_backward)
def _group_norm(op: Op) -> Rule:
    x, groups, backward = op.arguments["input"], op.arguments["group"], "grad_out" in op.arguments
    image, channels, statistics = ["n", ["g", "c"], *[None] * (x.ndim - 2)], [["g", "c"]], ["n", "g"]
    if backward:
        results = [[image, channels, channels][slot] for slot in op.slots or ()]
        labels: list[Any] = [image, image, statistics, statistics, *[channels] * (len(op.operands) - 4), *results]
    else:
        labels = [image, *[channels] * (len(op.operands) - 1), image, statistics, statistics]

    def local(site: Site) -> Call:
        part = site.arguments["input"]
        return site.packed(N=ratio(part, 0), C=ratio(part, 1), group=ratio(part, 1, x.shape[1] // groups))

    return describe(op, labels, whole="c", sizes={"g": groups}, linear=[[0]] if backward else [], local=local)


@rule(aten._weight_norm_interface, aten._weight_norm_interface_backward)
def _weight_norm(op: Op) -> Rule:
    ndim, kept = op.operands[0].ndim, op.arguments["dim"]
    labels = [["kept" if dim == kept else None for dim in range(ndim)]] * (len(op.operands) + len(op.results))
    return describe(op, labels, local=Site.packed)


def _normalise(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    channels = (tensor.contiguous() for tensor in (weight, bias, mean, variance))
    return aten.native_batch_norm.default(x, *channels, False, 0.0, epsilon)[0]


def _channel_sums(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Per channel, the sums of `gradient * (x - mean) * scale` and of `gradient`, in one pass."""
    mean, scale, wanted = mean.contiguous(), scale.contiguous(), [False, True, True]
    kernel = aten.native_batch_norm_backward.default
    return kernel(gradient, x, torch.ones_like(mean), None, None, mean, scale, True, 0.0, wanted)[1:]


normalise = define(
    "normalise(Tensor x, Tensor weight, Tensor bias, Tensor mean, Tensor variance, float epsilon) -> Tensor",
    _normalise,
    lambda x, *_: torch.empty_like(x),
)
channel_sums = define(
    "channel_sums(Tensor gradient, Tensor x, Tensor mean, Tensor scale) -> (Tensor, Tensor)",
    _channel_sums,
    lambda gradient, x, mean, scale: (torch.empty_like(mean), torch.empty_like(mean)),
)


@rule(normalise, channel_sums)
def _by_channel(op: Op) -> Rule:
    if op.target is channel_sums:
        return describe(op, "n c ..., n c ..., c, c -> c, c", local=calling(_channel_sums))
    return describe(op, "n c ..., c, c, c, c -> n c ...", local=calling(_normalise))
