"""Slices, splits, concatenations and pads.

The dimension that they act on can be sharded too, when its sections share a factor: a fused QKV projection is sharded
by head in each of its three sections, and a rank splits its shard in the same proportions as the full tensor.
"""

import itertools
from typing import Any

import torch

from autopar.ir.graph import Op, Value
from autopar.ir.layout import Size
from autopar.ir.program import Call, Local
from autopar.ir.sizes import plain
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Sections, Site, describe, dropping, numbered

aten = torch.ops.aten


def _labels(value: Value, dim: int, label: Any) -> list[Any]:
    return [label if index == dim % value.ndim else index for index in range(value.ndim)]


def _tiling(pieces: list[Value], dim: int) -> Sections:
    bounds = [0, *map(plain, itertools.accumulate(piece.shape[dim] for piece in pieces))]
    return Sections("all", tuple((bounds[i], bounds[i + 1], ("piece", i)) for i in range(len(pieces))))


def _window(op: Op, full: Value, piece: Value) -> Sections:
    """Where a slice lies. One that strides, or whose start depends on the sizes, is not sharded along `dim`."""
    dim, start, step = (op.arguments[name] for name in ("dim", "start", "step"))
    start, size = start or 0, full.shape[dim]
    if step != 1 or not isinstance(start, int) or not isinstance(size, int):
        return Sections("all", ())
    start = slice(start, None).indices(size)[0]
    return Sections("all", ((start, start + piece.shape[dim], "piece"),))


def _bounds(full: Local, dim: int, sections: Sections) -> dict[str, Any]:
    if not full.is_sharded(dim):
        return {}
    ((start, stop, _),) = sections.pieces
    return {"start": full.scaled(dim, start), "end": full.scaled(dim, stop)}


@rule(aten.slice.Tensor)
def _slice(op: Op) -> Rule:
    (x,), (piece,), dim = op.operands, op.results, op.arguments["dim"]
    sections = _window(op, x, piece)

    def local(site: Site) -> Call:
        return site.call(**_bounds(site.operands[0], dim, sections))

    labels = [_labels(x, dim, "all"), _labels(piece, dim, "piece")]
    return describe(op, labels, whole=["all", "piece"], sections=sections, linear=[[0]], local=local)


@rule(aten.slice_backward, aten.slice_scatter)
def _into_slice(op: Op) -> Rule:
    piece, (x,), dim = op.operands[-1], op.results, op.arguments["dim"]
    sections = _window(op, x, piece)

    def local(site: Site) -> Call:
        bounds = _bounds(site.results[0], dim, sections)
        if "input_sizes" in site.arguments:
            return site.call(input_sizes=site.results[0].shape, **bounds)
        return site.packed(**bounds)

    labels = [*[_labels(x, dim, "all")] * (len(op.operands) - 1), _labels(piece, dim, "piece"), _labels(x, dim, "all")]
    linear = [range(len(op.operands))]
    return describe(op, labels, whole=["all", "piece"], sections=sections, linear=linear, local=local)


@rule(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes)
def _split(op: Op) -> Rule:
    x, dim = op.operands[0], op.arguments["dim"]
    sections, lengths = _tiling(op.results, dim), [piece.shape[dim] for piece in op.results]

    def local(site: Site) -> Call:
        full = site.operands[0]
        sizes: list[Size] = [full.scaled(dim, length) for length in lengths] if full.is_sharded(dim) else lengths
        return Call(aten.split_with_sizes.default, (full, sizes, dim))

    names = [label for *_, label in sections.pieces]
    labels = [_labels(x, dim, "all"), *(_labels(piece, dim, name) for piece, name in zip(op.results, names))]
    return describe(op, labels, whole=["all", *names], sections=sections, linear=[[0]], local=local)


@rule(aten.cat.default)
def _cat(op: Op) -> Rule:
    x, dim = op.results[0], op.arguments["dim"]
    sections = _tiling(op.operands, dim)
    names = [label for *_, label in sections.pieces]
    labels = [*(_labels(piece, dim, name) for piece, name in zip(op.operands, names)), _labels(x, dim, "all")]
    return describe(op, labels, whole=["all", *names], sections=sections, linear=[range(len(op.operands))])


@rule(aten.stack, aten.unbind.int)
def _stack(op: Op) -> Rule:
    return describe(op, dropping(op, op.arguments["dim"]), linear=[range(len(op.operands))])


@rule(aten.constant_pad_nd)
def _pad(op: Op) -> Rule:
    pad = op.args[1]
    labels = numbered(op.operands[0], without=[-1 - index // 2 for index, width in enumerate(pad) if width != 0])
    return describe(op, [labels, labels], linear=[[0]] if op.arguments["value"] == 0 else [])


@rule(aten.select_scatter)
def _select_scatter(op: Op) -> Rule:
    return describe(op, dropping(op, op.arguments["dim"]), linear=[[0, 1]], local=Site.packed)
