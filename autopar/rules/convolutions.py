"""Convolutions: sharded by batch, by group, by output channel, or by input channel, which leaves a partial sum.

    input: n (g i) ...      weight: (g o) i ...      output: n (g o) ...       transposed, the weight is (g i) o ...

The backward op is traced once for each gradient, since one is partial where the other is not.
"""

import math
from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.ir.layout import Size
from autopar.ir.program import Call, Local
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, describe, ratio

aten = torch.ops.aten


def _terms(op: Op) -> tuple[str, str, str]:
    space = " _" * (op.arguments["weight"].ndim - 2)
    return f"n (g i){space}", ("(g i) o" if op.arguments["transposed"] else "(g o) i") + space, f"n (g o){space}"


def _groups(site: Site, output: Local) -> Any:
    arguments = site.arguments
    if arguments["groups"] == 1:
        return 1
    return ratio(output if arguments["transposed"] else arguments["input"], 1, arguments["weight"], 1)


def _flops(op: Op, output_shape: tuple[Size, ...]) -> Size:
    arguments = op.arguments
    positions = arguments["input"].shape if arguments["transposed"] else output_shape
    return 2 * math.prod(positions) * math.prod(arguments["weight"].shape[1:])


def convolve_some_channels(shape: list[int], x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    """A rank that holds no input channel still adds its part of the bias."""
    if x.shape[1]:
        return aten.convolution.default(x, weight, *rest)
    return rest[0].reshape(-1, *[1] * (x.ndim - 2)).expand(shape).contiguous()


@rule(aten.convolution)
def _convolution(op: Op) -> Rule:
    (x, weight, output), biased = _terms(op), len(op.operands) == 3

    def local(site: Site) -> Call:
        call = site.call(groups=_groups(site, site.results[0]))
        if biased and site.operands[0].is_sharded(1):
            return Call(convolve_some_channels, (site.results[0].shape, *call.args))
        return call

    return describe(
        op,
        f"{x}, {weight}{', (g o)' if biased else ''} -> {output}",
        sizes={"g": op.arguments["groups"]},
        addends=[2] if biased else [],
        linear=[[0, 2], [1, 2]] if biased else [[0], [1]],
        local=local,
        flops=_flops(op, op.results[0].shape),
    )


@rule(aten.convolution_backward)
def _convolution_backward(op: Op) -> Rule:
    x, weight, output = _terms(op)
    return describe(
        op,
        f"{output}, {x}, {weight} -> {x if op.arguments['output_mask'][0] else weight}",
        sizes={"g": op.arguments["groups"]},
        linear=[[0]],
        local=lambda site: site.call(groups=_groups(site, site.operands[0])),
        flops=_flops(op, op.operands[0].shape),
    )
