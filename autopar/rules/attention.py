"""Attention. Its batch, heads and queries may be sharded.

With grouped queries, sharding the group leaves the keys replicated and their gradients partial. A sharded sequence
takes one of the algorithms in `context_parallel`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED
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
from autopar.ops.masks import ORDERS, described_mask
from autopar.ops.sharded_masks import sharded_mask
from autopar.rules.context_parallel import HEADS, SEQUENCE, Kernel, by_heads, with_gathered_keys
from autopar.rules.registry import rule
from autopar.rules.rule import Positions, Rule, Site, describe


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
    query, keys = site.arguments["query"], site.arguments["key"].value.shape[SEQUENCE]
    vectors, axes, relations = (tuple(site.arguments.get(name, ())) for name in ("vectors", "axes", "relations"))
    arguments = (*vectors, query)[0], vectors, axes, relations, band, site.arguments.get("fill", -math.inf)
    if query.is_sharded(SEQUENCE) and _is_ordered(band, relations):
        return Call(sharded_mask, (*arguments, query.dtype, query.shape, keys, query.runs(SEQUENCE)))
    return Call(described_mask, (*arguments, query.dtype, query.shape, keys))


def _is_ordered(band: tuple[Any, Any], relations: Sequence[str]) -> bool:
    """Whether what a query sees depends on its place in the sequence."""
    return band != (None, None) or not set(ORDERS).isdisjoint(relations)


def _local(site: Site) -> Call:
    *tensors, mask, causal, _ = site.arguments.values()
    query = site.arguments["query"]
    if mask is not None:
        return _call(site, tensors, Call(additive_mask, (mask, query.dtype, not query.is_sharded(SEQUENCE))), True)
    if causal and query.is_sharded(SEQUENCE):
        return _masked_call(site, tensors, (None, 0))
    return _call(site, tensors, None, causal)


def _describe(op: Op, keys: str, share: int, kernel: Kernel, causal: bool, ordered: bool) -> Rule:
    """`keys` labels the keys' positions, and `share` counts the halves of the scores that are computed.

    `causal` says that a query's work grows with its position all along the sequence, which a window prevents.
    """
    arguments, query, by_query, key = op.arguments, "b (h g) q _", "b (h g) q", f"b h {keys} _"
    mask = "b (h g) q _" if arguments.get("mask") and arguments["mask"].shape[HEADS] != 1 else "b _ q _"
    labels = {"key": key, "value": key, "mask": mask, "logsumexp": by_query, "rows": by_query, "columns": "_"}
    operands = [labels.get(name, query) for name, argument in arguments.items() if isinstance(argument, Value)]
    operands += [" ".join(axes.replace("k", "_")) for axes in arguments.get("axes", ())]
    backward = "gradient" in arguments
    results = [query, key, key] if backward else [query, by_query][: len(op.results)]
    # Two matmuls forward and five backward.
    flops = (5 if backward else 2) * share * arguments["query"].numel * arguments["key"].shape[SEQUENCE]
    return describe(
        op,
        f"{', '.join(operands)} -> {', '.join(results)}",
        sizes={"h": arguments["key"].shape[HEADS]},
        whole="k",
        contiguous="q" * ordered,
        positions=Positions("q", keys, ordered),
        local=kernel,
        algorithms=(partial(by_heads, kernel), partial(with_gathered_keys, kernel, causal)),
        flops=flops,
    )


@rule(attention, attention_backward)
def _attention(op: Op) -> Rule:
    causal, lengths = op.arguments["causal"], {op.arguments[name].shape[SEQUENCE] for name in ("query", "key")}
    return _describe(op, "q" if causal and len(lengths) == 1 else "k", 1 if causal else 2, _local, causal, causal)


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

    relations = op.arguments["relations"]
    causal = band[0] is None and (band[1] is not None or not {"le", "lt"}.isdisjoint(relations))
    return _describe(op, "k", 2, local, causal, _is_ordered(band, relations))
