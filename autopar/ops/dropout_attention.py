"""Attention with dropout, a block of queries at a time. No fused kernel can drop the same weights on every mesh.

The backward pass makes each block's weights and dropout mask again, so nothing of quadratic size is saved. `rows` and
`columns` are the hash keys of each query of each head, and of each key.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from autopar.ops.attention import additive_mask, empty_gradients
from autopar.ops.hashing import narrow_bits, threshold
from autopar.ops.library import define
from autopar.ops.masked_attention import DESCRIPTION, unsharded
from autopar.ops.masks import ALL, Mask

Tensor = torch.Tensor


class _Block(NamedTuple):
    queries: tuple[slice, ...]  # its place in the queries, and in the keys
    keys: tuple[slice, ...]
    weights: Tensor  # before dropout, with each key head's group of queries end to end
    kept: Tensor
    factor: Tensor | float  # for each query's output: it makes up for the dropout, or is 0 if no key is seen


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[3] ** -0.5 if scale is None else scale


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    return x.reshape(x.shape[0], key.shape[1], -1, x.shape[3])


def _weights(query: Tensor, key: Tensor, bias: Tensor | None, p: float) -> tuple[Tensor, Tensor | float]:
    """A block's `weights` and `factor`, from queries that are scaled already."""
    scores = _grouped(query, key) @ key.mT
    if bias is None:
        return scores.softmax(-1), 1 / (1 - p)
    blind = bias.amax(-1, keepdim=True).isneginf()
    biased = scores.view(*query.shape[:3], -1).add_(bias.masked_fill(blind, 0))
    return biased.view_as(scores).softmax(-1), (~blind).to(scores.dtype) / (1 - p)


def _kept(rows: Tensor, columns: Tensor, p: float, weights: Tensor) -> Tensor:
    return (narrow_bits(rows[..., None], columns) < threshold(1 - p)).reshape(weights.shape).to(weights.dtype)


def _blocks(
    query: Tensor, key: Tensor, rows: Tensor, columns: Tensor, dense: Tensor | None, p: float, mask: Mask
) -> Iterator[_Block]:
    for tile in mask.blocks:
        queries, keys = (tile.samples, ALL, tile.queries), (tile.samples, ALL, tile.keys)
        bias = mask.bias(tile)
        if dense is not None:
            part = tuple(ALL if size == 1 else each for size, each in zip(dense.shape, (*queries, tile.keys)))
            bias = additive_mask(dense[part], query.dtype, False)
        weights, factor = _weights(query[queries], key[keys], bias, p)
        yield _Block(queries, keys, weights, _kept(rows[queries], columns[tile.keys], p, weights), factor)


def attend_with_dropout(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """`rest` is the other arguments of `_blocks`, and the scale."""
    output = _empty_output(query, key, value).zero_()
    query, key, value = _precise(query) * _scale(query, rest[-1]), _precise(key), _precise(value)
    for queries, keys, weights, kept, factor in _blocks(query, key, *rest[:-1]):
        output[queries] = (weights.mul_(kept) @ value[keys]).view_as(output[queries]).mul_(factor)
    return output


def attend_with_dropout_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    dtype, scale = query.dtype, _scale(query, rest[-1])
    query, key, value = _precise(query) * scale, _precise(key), _precise(value)
    of_query, of_key, of_value = (x.zero_() for x in empty_gradients(gradient, query, key, value))
    for queries, keys, weights, kept, factor in _blocks(query, key, *rest[:-1]):
        of_output = _grouped(_precise(gradient[queries]) * factor, key)
        of_weights = (of_output @ value[keys].mT).mul_(kept)
        of_value[keys].add_(kept.mul_(weights).mT @ of_output)
        of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, -1, weights.dtype)
        of_query[queries] = (of_scores @ key[keys]).view_as(query[queries]).mul_(scale)
        of_key[keys].add_(of_scores.mT @ _grouped(query[queries], key))
    return of_query.to(dtype), of_key.to(dtype), of_value.to(dtype)


def quadratic_form(
    query: Tensor, key: Tensor, value: Tensor, rows: Tensor, columns: Tensor, mask: Tensor | None, *options: Any
) -> Tensor:
    """The same output in one block, of ops that can be differentiated twice."""
    p, scale = options
    bias = None if mask is None else additive_mask(mask, query.dtype, False)
    weights, factor = _weights(_precise(query) * _scale(query, scale), _precise(key), bias, p)
    output = (weights * _kept(rows, columns, p, weights)) @ _precise(value)
    return (output.view(*query.shape[:3], -1) * factor).to(query.dtype)


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """With the heads within the positions, as a model wants them next."""
    samples, heads, queries = query.shape[:3]
    return query.new_empty(samples, queries, heads, value.shape[3]).transpose(1, 2)


# A dense `mask` stands in place of the description.
_OPERANDS = f"Tensor query, Tensor key, Tensor value, Tensor rows, Tensor columns, Tensor? mask, float p, {DESCRIPTION}"
dropout_attention = define(
    f"dropout_attention({_OPERANDS}) -> Tensor", unsharded(attend_with_dropout, 0), _empty_output
)
dropout_attention_backward = define(
    f"dropout_attention_backward(Tensor gradient, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    unsharded(attend_with_dropout_backward, 1),
    empty_gradients,
)
