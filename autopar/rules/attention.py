"""Attention. Its batch, heads and queries may be sharded.

With grouped queries, sharding the group leaves the keys replicated and their gradients partial. Causal self-attention
takes a sharded sequence by one of two algorithms: an all-to-all to sharded heads and back, or gathering the keys.
Under a mask, dense or described, each rank keeps its queries and has all keys.
"""

import math
from collections.abc import Sequence
from typing import Any

from autopar.ir.graph import Op
from autopar.ir.layout import PARTIAL, REPLICATED, Factor, Layout
from autopar.ir.program import Call, Local
from autopar.ops.attention import additive_mask, attend, attend_backward, attention, attention_backward
from autopar.ops.masked_attention import (
    attend_masked,
    attend_masked_backward,
    masked_attention,
    masked_attention_backward,
)
from autopar.ops.masks import described_mask
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, describe

_HEADS, _SEQUENCE = 1, 2


def _call(site: Site, tensors: Sequence[Local], bias: Call | Local | None, causal: bool) -> Call:
    return _kernel(site, (attend, attend_backward), *tensors, bias, causal)


def _kernel(site: Site, kernels: tuple[Any, Any], *arguments: Any) -> Call:
    """A call of the forward or the backward one of `kernels`."""
    if "gradient" not in site.arguments:
        return Call(kernels[0], (*arguments, site.arguments["scale"]))
    return Call(kernels[1], (*arguments, site.arguments["scale"], REPLICATED in arguments[0].layout[:-1]))


def _masked_call(site: Site, tensors: Sequence[Local], band: tuple[Any, Any]) -> Call:
    """The mask's tiles depend on no tensor but its vectors, so the layers of a program share them."""
    query, keys = site.arguments["query"], site.arguments["key"].value.shape[_SEQUENCE]
    vectors, axes, relations = (tuple(site.arguments.get(name, ())) for name in ("vectors", "axes", "relations"))
    first = query.start(_SEQUENCE) if query.is_sharded(_SEQUENCE) and band != (None, None) else 0
    description = vectors, axes, relations, band, site.arguments.get("fill", -math.inf)
    mask = Call(described_mask, ((*vectors, query)[0], *description, query.dtype, query.shape, keys, first))
    return _kernel(site, (attend_masked, attend_masked_backward), *tensors, mask)


def _local(site: Site) -> Call:
    *tensors, mask, causal, _ = site.arguments.values()
    if mask is None:
        return _call(site, tensors, None, causal)
    query = site.arguments["query"]
    return _call(site, tensors, Call(additive_mask, (mask, query.dtype, not query.is_sharded(_SEQUENCE))), True)


def _by_heads(site: Site) -> list[Local] | None:
    """Each rank attends over the full sequence for some of the heads."""
    # Queries and keys must share their heads' outermost factor, so that each group stays with its keys.
    leads = [lead for x in (*site.operands, *site.results) for lead in x.dims[_HEADS][:1] or (Factor(1),)]
    shared = all(lead.units == leads[0].units != 1 and len(lead.widths) == 1 for lead in leads)
    if not (shared and site.operands[0].is_sharded(_SEQUENCE)):
        return None

    def turned(x: Local) -> Layout:
        return x.instead(_SEQUENCE, len(x.dims[0]))

    operands = [site.emit.reshard(x, turned(x)) for x in site.operands]
    like = [x.laid_out(turned(x)) for x in site.results]
    made = site.emit.compute(_call(site, operands, None, True), *like, kernel=site.op.target, arithmetic=1.0)
    return [site.emit.reshard(x, result.layout) for x, result in zip(made, site.results)]


def _with_gathered_keys(site: Site) -> list[Local] | None:
    """Each rank keeps its queries. Those of the last rank see nearly all keys, which is twice the arithmetic."""
    query, key, value = (site.arguments[name] for name in ("query", "key", "value"))
    if not query.is_sharded(_SEQUENCE):
        return None
    gathered = {x: site.emit.reshard(x, x.instead(_SEQUENCE, REPLICATED)) for x in dict.fromkeys((key, value))}
    named = (name for name, argument in site.arguments.items() if isinstance(argument, Local))
    operands = [gathered[site.arguments[n]] if n in ("key", "value") else site.arguments[n] for n in named]
    like = [
        x.laid_out(x.instead(_SEQUENCE, PARTIAL)) if i and len(site.results) == 3 else x
        for i, x in enumerate(site.results)
    ]
    call = _masked_call(site, operands, (None, 0))
    made = site.emit.compute(call, *like, kernel=site.op.target, arithmetic=2.0)
    return [site.emit.reshard(x, result.layout) for x, result in zip(made, site.results)]


def _describe(op: Op, key: str, mask: str, share: int, **options: Any) -> Rule:
    """`key` and `mask` are labels. `share` is the halves of the scores that are computed."""
    arguments, query = op.arguments, "b (h g) q _"
    if forward := "gradient" not in arguments:
        labels = f"{query}, {key}, {key}{mask} -> {query}, b (h g) q"
    else:
        labels = f"{query}, {query}, {key}, {key}, {query}, b (h g) q{mask} -> {query}, {key}, {key}"
    # Two matmuls forward and five backward.
    flops = (2 if forward else 5) * share * arguments["query"].numel * arguments["key"].shape[_SEQUENCE]
    return describe(op, labels, sizes={"h": arguments["key"].shape[_HEADS]}, flops=flops, **options)


@rule(attention, attention_backward)
def _attention(op: Op) -> Rule:
    arguments = op.arguments
    causal, lengths = arguments["causal"], {arguments[name].shape[_SEQUENCE] for name in ("query", "key")}
    square = causal and len(lengths) == 1
    mask = "" if arguments["mask"] is None else ", b _ q _" if arguments["mask"].shape[1] == 1 else ", b (h g) q _"
    return _describe(
        op,
        "b h q _" if square else "b h _ _",
        mask,
        1 if causal else 2,
        whole="q" if causal and not square else "",
        contiguous="q" if square else "",
        local=_local,
        algorithms=(_by_heads, _with_gathered_keys) if square else (),
    )


@rule(masked_attention, masked_attention_backward)
def _masked_attention(op: Op) -> Rule:
    """Its `flops` are those of all scores. How many are skipped depends on the device, so the cost model says that."""
    band, vectors = (op.arguments["lowest"], op.arguments["highest"]), op.arguments["axes"]

    def local(site: Site) -> Call:
        return _masked_call(site, site.operands[: len(site.operands) - len(vectors)], band)

    mask = "".join(f", {' '.join(axes.replace('k', '_'))}" for axes in vectors)
    return _describe(op, "b h _ _", mask, 2, contiguous="" if band == (None, None) else "q", local=local)
