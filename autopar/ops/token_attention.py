"""Attention on packed tokens (`autopar.ops.tokens`). Each query has a range among the live keys of its own sample.

A CPU takes a rank's tokens as one long sample, with a kernel call for each range that queries share. A GPU needs calls
whose shapes no batch changes. There each sample's tokens are spread over a row of their own again, from its start, so
that a causal mask needs no bias whichever side was padded. Flash attention with cumulative lengths, where that is
turned on, takes them as they lie.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ops.dropout_attention import attend_with_dropout, attend_with_dropout_backward
from autopar.ops.host import reads_values
from autopar.ops.masked_attention import attend_masked, attend_masked_backward
from autopar.ops.masks import ALL, LARGEST_BIAS, Condition, Mask, Tile, described_mask
from autopar.ops.packed_attention import Documents, is_enabled
from autopar.ops.tokens import Slots


class Form(enum.IntEnum):
    """What the host has found a mask to be, among the live tokens."""

    CAUSAL = 1  # after some tokens that see nothing and are not seen, such as the last of a sample's left padding
    FULL = 2  # each query sees all of its sample
    RANGES = 3
    HOLES = 4  # ranges, less the keys that are not shown


class _EndToEnd(NamedTuple):
    """The two ways to lay tokens out for a kernel. They take and give tensors of (samples, heads, tokens, ...)."""

    samples: int

    def give(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)

    def take(self, x: Tensor, gradient: bool) -> Tensor:
        return x[0].unflatten(1, (self.samples, -1)).transpose(0, 1)


class _Spread(NamedTuple):
    places: Tensor  # of each slot's token, in rows of `shape`
    absent: Tensor  # whether it has none
    filler: Tensor
    shape: tuple[int, int]
    samples: int

    def rows(self, x: Tensor) -> Tensor:
        count, unwritten = math.prod(self.shape), self.absent | self.filler
        full = x.new_zeros(count + 1, *x.shape[1:]).index_copy_(0, self.places.masked_fill(unwritten, count), x)
        return full[:-1].unflatten(0, self.shape)

    def give(self, x: Tensor) -> Tensor:
        return self.rows(x.transpose(1, 2).flatten(0, 1)).transpose(1, 2)

    def take(self, x: Tensor, gradient: bool) -> Tensor:
        rows, zero = (
            x.transpose(1, 2).flatten(0, 1)[self.places],
            self.absent | self.filler if gradient else self.absent,
        )
        return (
            rows.masked_fill_(zero.view(-1, *[1] * (rows.ndim - 1)), 0).unflatten(0, (self.samples, -1)).transpose(1, 2)
        )


class TokenMask(NamedTuple):
    mask: Mask
    queries: _EndToEnd | _Spread
    keys: _EndToEnd | _Spread
    positions: Tensor  # of the keys


def _firsts(slots: Slots) -> Tensor:
    """The first slot of each sample, and then the first filler."""
    samples = slots.samples.masked_fill(slots.filler, slots.shape[0])
    return torch.searchsorted(samples, torch.arange(slots.shape[0] + 1, device=samples.device))


def _spread(slots: Slots, skipped: Tensor | int = 0, absent: Tensor | None = None) -> _Spread:
    firsts = _firsts(slots)
    ranks = torch.arange(len(slots.tokens), device=firsts.device).minimum(firsts[-1] - 1) - firsts[slots.samples]
    absent = torch.zeros_like(slots.filler) if absent is None else absent
    return _Spread(slots.samples * slots.shape[1] + ranks - skipped, absent, slots.filler, slots.shape, slots.shape[0])


def token_mask(
    tables: Sequence[Tensor],
    queries: Slots,
    keys: Slots,
    form: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    dropout: bool,
) -> TokenMask:
    """`tables` are each query's start and stop, and whether each key is shown, as they lie before packing."""
    start, stop, shown = (x.flatten()[slots.tokens] for x, slots in zip(tables, (queries, queries, keys)))
    (samples, heads, _, width), device = shape, start.device
    if dropout or reads_values(device):
        first, at = _firsts(keys)[queries.samples], torch.arange(len(keys.tokens), device=device)
        vectors, relations = (
            [at, start + first, at, stop + first, shown],
            ["ge", "lt", "true"][: 2 + (form == Form.HOLES)],
        )
        sizes = dtype, (1, heads, len(start), width), len(at)
        mask = described_mask(at, vectors, "kqkqk", relations, (None, None), -math.inf, *sizes)
        return TokenMask(mask, _EndToEnd(samples), _EndToEnd(samples), keys.positions)
    if form == Form.CAUSAL and is_enabled(device, dtype, width):
        return _documents(queries, start == stop, dtype, heads)
    full = Tile(ALL, slice(0, queries.shape[1]), slice(0, keys.shape[1]))
    mask = Mask((samples, heads, queries.shape[1], keys.shape[1]), (None, None), [], -math.inf, dtype, device, [full])
    if form == Form.CAUSAL:
        full.causal, spread = True, _spread(queries, start, start == stop)
        return TokenMask(mask, spread, spread, keys.positions)
    of_queries, of_keys = _spread(queries), _spread(keys)
    full.biased, at = True, torch.arange(keys.shape[1], device=device)[None]
    mask.conditions = [Condition("eq", of_keys.rows(shown), shown.new_ones(1, 1))]
    if form != Form.FULL:
        mask.conditions += [Condition("ge", at, of_queries.rows(start)), Condition("lt", at, of_queries.rows(stop))]
        mask.tiles = list(mask.split(full, ALL, max(LARGEST_BIAS // (samples * keys.shape[1]), 1)))
    return TokenMask(mask, of_queries, of_keys, keys.positions)


def _documents(slots: Slots, blind: Tensor, dtype: torch.dtype, heads: int) -> TokenMask:
    """Each sample is two documents: the tokens that see nothing, and the others. The fillers are in none."""
    firsts, (samples, length), count = _firsts(slots), slots.shape, len(blind)
    seconds = firsts[:-1].index_add(0, slots.samples, (blind & ~slots.filler).long())
    bounds = torch.cat([torch.stack([firsts[:-1], seconds], 1).flatten(), firsts[-1:]])
    mask = Mask((1, heads, count, count), (None, 0), [], -math.inf, dtype, blind.device)
    mask.documents = Documents(bounds.int(), length)
    places = torch.arange(count, device=blind.device).minimum(firsts[-1] - 1)
    spread = _Spread(places, blind, slots.filler, (1, count), samples)
    return TokenMask(mask, spread, spread, slots.positions)


def _given(tensors: Sequence[Tensor], keys_at: int, layout: TokenMask) -> list[Tensor]:
    return [(layout.keys if 0 <= index - keys_at < 2 else layout.queries).give(x) for index, x in enumerate(tensors)]


def _gradients(found: Sequence[Tensor], layout: TokenMask) -> tuple[Tensor, ...]:
    return tuple(side.take(x, True) for side, x in zip((layout.queries, layout.keys, layout.keys), found))


def attend_tokens(tensors: Sequence[Tensor], layout: TokenMask, scale: float | None) -> tuple[Tensor, ...]:
    return tuple(layout.queries.take(x, False) for x in attend_masked(*_given(tensors, 1, layout), layout.mask, scale))  # type: ignore[call-arg, arg-type]


def attend_tokens_backward(tensors: Sequence[Tensor], layout: TokenMask, *options: Any) -> tuple[Tensor, ...]:
    return _gradients(attend_masked_backward(*_given(tensors, 2, layout), layout.mask, *options), layout)  # type: ignore[call-arg, arg-type]


def _with_dropout(
    kernel: Callable[..., Any], tensors: Sequence[Tensor], layout: TokenMask, p: float, scale: Any
) -> Any:
    """The last two tensors are the hash keys of the queries, which are packed, and of the positions."""
    given = _given(tensors[:-1], len(tensors) - 4, layout)
    return kernel(*given, tensors[-1][layout.positions], None, p, layout.mask, scale)


def attend_tokens_with_dropout(tensors: Sequence[Tensor], layout: TokenMask, *options: Any) -> Tensor:
    return layout.queries.take(_with_dropout(attend_with_dropout, tensors, layout, *options), False)


def attend_tokens_with_dropout_backward(
    tensors: Sequence[Tensor], layout: TokenMask, *options: Any
) -> tuple[Tensor, ...]:
    return _gradients(_with_dropout(attend_with_dropout_backward, tensors, layout, *options), layout)
