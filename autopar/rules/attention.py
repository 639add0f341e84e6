"""Attention. Its batch, heads and queries may be sharded.

With grouped queries, sharding the group leaves the keys replicated and their gradients partial. Causal self-attention
takes a sharded sequence by one of two algorithms: an all-to-all to sharded heads and back, or gathering the keys.
"""

from collections.abc import Sequence

from autopar.ir.graph import Op
from autopar.ir.layout import PARTIAL, REPLICATED, Factor, Layout
from autopar.ir.program import Call, Local
from autopar.ops.attention import additive_mask, attend, attend_backward, attention, attention_backward, causal_bias
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, describe

_HEADS, _SEQUENCE = 1, 2


def _call(site: Site, tensors: Sequence[Local], bias: Call | Local | None, causal: bool) -> Call:
    arguments = (*tensors, bias, causal, site.arguments["scale"])
    if site.op.target is attention:
        return Call(attend, arguments)
    return Call(attend_backward, (*arguments, REPLICATED in tensors[0].layout[:-1]))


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
    """Each rank keeps its queries. No masked block is skipped, so that is twice the arithmetic."""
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
    call = _call(site, operands, Call(causal_bias, (query, gathered[key], query.start(_SEQUENCE))), False)
    made = site.emit.compute(call, *like, kernel=site.op.target, arithmetic=2.0)
    return [site.emit.reshard(x, result.layout) for x, result in zip(made, site.results)]


@rule(attention, attention_backward)
def _attention(op: Op) -> Rule:
    arguments, forward = op.arguments, op.target is attention
    causal, lengths = arguments["causal"], {arguments[name].shape[_SEQUENCE] for name in ("query", "key")}
    square = causal and len(lengths) == 1
    query, key = "b (h g) q _", "b h q _" if square else "b h _ _"
    mask = "" if arguments["mask"] is None else ", b _ q _" if arguments["mask"].shape[1] == 1 else ", b (h g) q _"
    if forward:
        labels = f"{query}, {key}, {key}{mask} -> {query}, b (h g) q"
    else:
        labels = f"{query}, {query}, {key}, {key}, {query}, b (h g) q{mask} -> {query}, {key}, {key}"
    return describe(
        op,
        labels,
        whole="q" if causal and not square else "",
        contiguous="q" if square else "",
        sizes={"h": arguments["key"].shape[_HEADS]},
        local=_local,
        algorithms=(_by_heads, _with_gathered_keys) if square else (),
        # Two matmuls forward and five backward, of which a causal kernel skips half.
        flops=(2 if forward else 5)
        * (1 if causal else 2)
        * arguments["query"].numel
        * arguments["key"].shape[_SEQUENCE],
    )
