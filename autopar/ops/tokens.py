"""Kernels for packed tokens. A rank's samples keep their number, and their live tokens lie end to end in shorter rows:

    a a a . . .                 a a a b             table:  0  1  2  6
    b b b b . .       ->        b b b b*                    7  8  9 ~9

A *slot* is a place in those rows. The last ones are *fillers*, which repeat the last live token, so that they are
finite wherever it is. A gradient is zero in them, so that they add nothing to a sum over tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ops.host import reads_values

Axes = tuple[int | None, int]  # the indices of the samples' factor and of the positions', among a tensor's extents


class Slots(NamedTuple):
    """Each has an entry for every slot."""

    tokens: Tensor  # the index of its token, among the rank's
    samples: Tensor
    positions: Tensor
    filler: Tensor
    destination: Tensor  # as `tokens`, but a filler's lies past the end
    shape: tuple[int, int]  # the number of samples, and their length before packing


def token_slots(table: Tensor, length: int) -> Slots:
    entries = table.flatten()[: len(table) * length]
    index, filler = entries.maximum(~entries), entries < 0
    places = index // table.shape[1], index % table.shape[1]
    return Slots(index, *places, filler, index.masked_fill(filler, table.numel()), (len(table), table.shape[1]))


def _tokens_first(x: Tensor, extents: Sequence[int], axes: Axes) -> Tensor:
    x = x.reshape(extents)
    return x.movedim(axes[1], 0)[None] if axes[0] is None else x.movedim(axes, (0, 1))  # type: ignore[arg-type]


def _restored(rows: Tensor, samples: int, axes: Axes, shape: Sequence[int]) -> Tensor:
    """From one row a token. In memory the tokens stay outermost, as matmuls and attention want them."""
    x = rows.movedim(0, axes[1]) if axes[0] is None else rows.unflatten(0, (samples, -1)).movedim((0, 1), axes)  # type: ignore[arg-type]
    return x.reshape(shape)


def _cleared(rows: Tensor, filler: Tensor) -> Tensor:
    if reads_values(rows.device):  # They are few, and at the end.
        rows[len(rows) - int(filler.sum()) :] = 0
        return rows
    return rows.masked_fill_(filler.view(-1, *[1] * (rows.ndim - 1)), 0)


def pack(x: Tensor, slots: Slots, extents: Sequence[int], axes: Axes, shape: Sequence[int], clear: bool) -> Tensor:
    """`x` may be the same for all samples, or for all positions. With `clear`, the fillers are zeros."""
    x = _tokens_first(x, extents, axes)
    if x.shape[0] == 1 or x.shape[1] == 1:
        rows = x.flatten(0, 1).index_select(0, slots.positions if x.shape[0] == 1 < x.shape[1] else slots.samples)
    elif x.stride(0) == x.shape[1] * x.stride(1):
        rows = x.flatten(0, 1).index_select(0, slots.tokens)
    else:
        rows = x[slots.samples, slots.positions]
    return _restored(_cleared(rows, slots.filler) if clear else rows, slots.shape[0], axes, shape)


def unpack(x: Tensor, slots: Slots, extents: Sequence[int], axes: Axes, shape: Sequence[int]) -> Tensor:
    """With zeros for the dead tokens."""
    rows = _tokens_first(x, extents, axes).flatten(0, 1)
    full = rows.new_zeros(slots.shape[0] * slots.shape[1] + 1, *rows.shape[1:]).index_copy_(0, slots.destination, rows)
    return _restored(full[:-1], slots.shape[0], axes, shape)


def clear_fillers(x: Tensor, slots: Slots, extents: Sequence[int], axes: Axes, shape: Sequence[int]) -> Tensor:
    rows = _tokens_first(x, extents, axes).clone(memory_format=torch.contiguous_format).flatten(0, 1)
    return _restored(_cleared(rows, slots.filler), slots.shape[0], axes, shape)


def dealt(x: Tensor, order: Tensor, extents: Sequence[int], sample: int) -> Tensor:
    """With its samples in another order."""
    return x.reshape(extents).index_select(sample, order).reshape(x.shape)
