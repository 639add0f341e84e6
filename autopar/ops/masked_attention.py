"""Attention under a described mask (`autopar.ops.masks`): one call of the fused kernel for each tile."""

from functools import reduce
from typing import Any

import torch

from autopar.ops.attention import attend, attend_backward, empty_gradients, empty_results, in_fixed_order
from autopar.ops.flex_attention import attend_flex, attend_flex_backward
from autopar.ops.library import define
from autopar.ops.masks import ALL, Mask, Tile, described_mask
from autopar.ops.packed_attention import attend_packed, attend_packed_backward

Tensor = torch.Tensor


def _only_tile(mask: Mask) -> Tile | None:
    """The tile that is all of the score matrix, if there is one. Its results need no copy."""
    full = (ALL, slice(0, mask.shape[2]), slice(0, mask.shape[3]))
    single = (tile for tile in mask.tiles[:1] if not tile.lead)
    return next((tile for tile in single if (tile.samples, tile.queries, tile.keys) == full), None)


def _merged(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over two sets of keys, from those over each."""
    share = (second[1] - first[1]).sigmoid_()[..., None]
    return first[0].to(share.dtype).lerp_(second[0].to(share.dtype), share), torch.logaddexp(first[1], second[1])


def attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float | None) -> tuple[Tensor, Tensor]:
    """A query in no tile sees no key, and gets zeros as in eager mode."""
    if mask.documents:
        return attend_packed(query, key, value, mask.documents, scale)
    if mask.flex is not None:
        return attend_flex(query, key, value, mask.flex, scale)
    if only := _only_tile(mask):
        return attend(query, key, value, mask.bias(only), only.causal, scale)
    output, logsumexp = (x.zero_() for x in empty_results(query))
    for tile in mask.tiles:
        queries, parts = (tile.samples, ALL, tile.queries), mask.parts(tile)
        keys = (((tile.samples, ALL, part.keys), mask.bias(part), part.causal) for part in parts)
        found = (attend(query[queries], key[at], value[at], bias, causal, scale) for at, bias, causal in keys)
        output[queries], logsumexp[queries] = reduce(_merged, found)
    return output, logsumexp


def attend_masked_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    mask: Mask,
    scale: float | None,
    replicated: bool = False,
) -> tuple[Tensor, ...]:
    if mask.documents:
        with in_fixed_order(replicated):
            return attend_packed_backward((gradient, query, key, value, output), logsumexp, mask.documents, scale)
    if mask.flex is not None:
        return attend_flex_backward(gradient, (query, key, value), mask.flex, scale)
    if only := _only_tile(mask):
        tensors = gradient, query, key, value, output, logsumexp
        return attend_backward(*tensors, mask.bias(only), only.causal, scale, replicated)
    # Tiles share keys, and half precision would round the sum after each. The parts of a tile share queries.
    dtypes = logsumexp.dtype if any(tile.lead for tile in mask.tiles) else query.dtype, logsumexp.dtype, logsumexp.dtype
    sums = zip(empty_gradients(gradient, query, key, value), dtypes)
    of_query, of_key, of_value = (torch.zeros_like(x, dtype=dtype) for x, dtype in sums)
    for tile in (part for each in mask.tiles for part in mask.parts(each)):
        queries, keys = (tile.samples, ALL, tile.queries), (tile.samples, ALL, tile.keys)
        tensors = gradient[queries], query[queries], key[keys], value[keys], output[queries], logsumexp[queries]
        terms = attend_backward(*tensors, mask.bias(tile), tile.causal, scale, replicated)
        for total, term in zip((of_query[queries], of_key[keys], of_value[keys]), terms):
            total.add_(term)
    return of_query.to(query.dtype), of_key.to(key.dtype), of_value.to(value.dtype)


def unsharded(kernel: Any, query_at: int) -> Any:
    """A kernel that takes a `Mask`, as an op that takes its description."""

    def run(*args: Any) -> Any:
        *tensors, vectors, axes, relations, lowest, highest, fill, scale = args
        query, key = tensors[query_at : query_at + 2]
        sizes = query.shape, key.shape[2]
        mask = described_mask(query, vectors, axes, relations, (lowest, highest), fill, query.dtype, *sizes)
        return kernel(*tensors, mask, scale)

    return run


# `axes` has a letter for each dimension of each vector: b for samples, q for queries, k for keys, _ for a size of 1.
# Each of the `relations` takes the next vectors: "true" and "false" one, a comparison the keys' and then the queries'.
DESCRIPTION = "Tensor[] vectors, str[] axes, str[] relations, SymInt? lowest, SymInt? highest, float fill, float? scale"
masked_attention = define(
    f"masked_attention(Tensor query, Tensor key, Tensor value, {DESCRIPTION}) -> (Tensor, Tensor)",
    unsharded(attend_masked, 0),
    empty_results,
)
masked_attention_backward = define(
    "masked_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor output, "
    f"Tensor logsumexp, {DESCRIPTION}) -> (Tensor, Tensor, Tensor)",
    unsharded(attend_masked_backward, 1),
    empty_gradients,
)
