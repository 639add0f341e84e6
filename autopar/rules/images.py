"""Pooling, resampling and mirrored pads: the spatial dimensions stay replicated, and batch and channels are free."""

import math
import re

import torch

from autopar.ir.graph import Op
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, batched, describe, resized

aten = torch.ops.aten

_LINEAR = [
    *(f"{name}{n}d" for name in ("avg_pool", "_adaptive_avg_pool") for n in (2, 3)),
    *(f"{name}{n}d" for name in ("reflection_pad", "replication_pad") for n in (1, 2, 3)),
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{name}2d_aa" for name in ("bilinear", "bicubic")),
]
_MAXIMA = [
    name.format(n)
    for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d")
    for n in (2, 3)
]


@rule(*(getattr(aten, name + suffix) for name in _LINEAR + _MAXIMA for suffix in ("", "_backward")))
def _spatial(op: Op) -> Rule:
    name = op.target.overloadpacket.__name__
    spatial = int(re.findall(r"(\d)d", name)[0])
    cores = [1 if value is op.arguments.get("random_samples") else spatial for value in (*op.operands, *op.results)]
    if "random_samples" in op.arguments and op.operands[1].ndim - 1 > op.operands[0].ndim - spatial:
        cores = [value.ndim for value in (*op.operands, *op.results)]
    linear = name not in _MAXIMA and op.results[0].dtype.is_floating_point
    local = resized("input_size") if "input_size" in op.arguments else None
    if name.startswith(("adaptive_max", "fractional")):  # their kernels do not all heed the strides of the indices
        local = Site.packed
    return batched(op, cores, linear=[[0]] if linear else [], local=local)


@rule(aten.max_unpool2d, aten.max_unpool3d)
def _unpool(op: Op) -> Rule:
    return batched(op, len(op.arguments["output_size"]), linear=[[0]])


@rule(aten.im2col, aten.col2im)
def _patches(op: Op) -> Rule:
    labels = "... c _ _ -> ... (c k) _" if op.target is aten.im2col.default else "... (c k) _ -> ... c _ _"
    return describe(op, labels, whole="k", sizes={"k": math.prod(op.arguments["kernel_size"])}, linear=[[0]])


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _sample(op: Op) -> Rule:
    space = " _" * (op.operands[0].ndim - 2)
    return describe(op, f"n c{space}, n ... _ -> n c ...", linear=[[0]])


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def _sample_backward(op: Op) -> Rule:
    image, grid = "n c" + " _" * (op.operands[0].ndim - 2), "n ... _"
    results = [image, grid][-len(op.results) :]
    return describe(op, f"n c ..., {image}, {grid} -> {', '.join(results)}", linear=[[0]], local=Site.packed)
