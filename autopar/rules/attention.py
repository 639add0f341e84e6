"""Attention. Its batch, heads and queries may be sharded.

With grouped queries, sharding the group leaves the keys replicated and their gradients partial. Causal self-attention
takes a sharded sequence by one of two algorithms: an all-to-all to sharded heads and back, or gathering the keys.
Under a mask, dense or described, each rank keeps its queries and has all keys.
"""

import math
from collections.abc import Sequence
from typing import Any

from autopar.ir.graph import Op, Value
from autopar.ir.layout import PARTIAL, REPLICATED, Factor, Layout
from autopar.ir.program import Call, Local
from autopar.ops.attention import additive_mask, attend, attend_backward, attention, attention_backward
from autopar.ops.dropout_attention import (
    attend_with_dropout,
    attend_with_dropout_backward,
    dropout_attention,
    dropout_attention_backward,
)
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
    return _kernel(site, (attend_masked, attend_masked_backward), *tensors, _mask(site, band))


def _mask(site: Site, band: tuple[Any, Any]) -> Call:
    """Its tiles depend on no tensor but its vectors, so the layers of a program share them."""
    query, keys = site.arguments["query"], site.arguments["key"].value.shape[_SEQUENCE]
    vectors, axes, relations = (tuple(site.arguments.get(name, ())) for name in ("vectors", "axes", "relations"))
    first = query.start(_SEQUENCE) if query.is_sharded(_SEQUENCE) and band != (None, None) else 0
    description = vectors, axes, relations, band, site.arguments.get("fill", -math.inf)
    return Call(described_mask, ((*vectors, query)[0], *description, query.dtype, query.shape, keys, first))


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


def _describe(op: Op, key: str, share: int, **options: Any) -> Rule:
    """`key` is the keys' labels, and `share` the halves of the scores that are computed."""
    arguments, query, by_query = op.arguments, "b (h g) q _", "b (h g) q"
    mask = "b (h g) q _" if arguments.get("mask") and arguments["mask"].shape[_HEADS] != 1 else "b _ q _"
    labels = {"key": key, "value": key, "mask": mask, "logsumexp": by_query, "rows": by_query, "columns": "_"}
    operands = [labels.get(name, query) for name, argument in arguments.items() if isinstance(argument, Value)]
    operands += [" ".join(axes.replace("k", "_")) for axes in arguments.get("axes", ())]
    backward = "gradient" in arguments
    results = [query, key, key] if backward else [query, by_query][: len(op.results)]
    # Two matmuls forward and five backward.
    flops = (5 if backward else 2) * share * arguments["query"].numel * arguments["key"].shape[_SEQUENCE]
    sizes = {"h": arguments["key"].shape[_HEADS]}
    return describe(op, f"{', '.join(operands)} -> {', '.join(results)}", sizes=sizes, flops=flops, **options)


@rule(attention, attention_backward)
def _attention(op: Op) -> Rule:
    arguments = op.arguments
    causal, lengths = arguments["causal"], {arguments[name].shape[_SEQUENCE] for name in ("query", "key")}
    square = causal and len(lengths) == 1
    return _describe(
        op,
        "b h q _" if square else "b h _ _",
        1 if causal else 2,
        whole="q" if causal and not square else "",
        contiguous="q" if square else "",
        local=_local,
        algorithms=(_by_heads, _with_gathered_keys) if square else (),
    )


@rule(masked_attention, masked_attention_backward, dropout_attention, dropout_attention_backward)
def _described(op: Op) -> Rule:
    """Its `flops` are those of all scores. How many are skipped depends on the device, so the cost model says that."""
    band = op.arguments["lowest"], op.arguments["highest"]

    def local(site: Site) -> Call:
        leading = list(site.arguments.values())[: list(site.arguments).index("vectors")]
        if "p" not in site.arguments:
            return _masked_call(site, leading, band)
        kernel = attend_with_dropout_backward if "gradient" in site.arguments else attend_with_dropout
        return Call(kernel, (*leading, _mask(site, band), site.arguments["scale"]))

    return _describe(op, "b h _ _", 2, contiguous="" if band == (None, None) else "q", local=local)
