"""Gathers and reduce-scatters of several tensors as one collective, over one flat buffer with a row for each member.

    weights a (5 units) and b (4 units) over two members:       row 0:  a0 a1 a2  b0 b1
                                                                row 1:  a3 a4 --  b2 b3

Members with equally large, equally spaced shards are copied as one strided view, so the number of copies does not
grow with the group. A lone tensor whose shards already lie end to end is not copied at all.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autopar.distributed.communicator import Communicator, Pending, then
from autopar.ir.geometry import Split

_ALIGNMENT = 32  # elements. A kernel's rounding can depend on its output's address, and replicas must not differ.


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where tensors of these sizes start in a flat buffer, and then its length."""
    if len(sizes) == 1:
        return [0, *sizes]
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def views_of(flat: Tensor, offsets: Sequence[int], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    return [flat.narrow(0, offset, math.prod(shape)).view(shape) for offset, shape in zip(offsets, shapes)]


class Packing:
    """Where one member's shards, and everyone's, lie in the rows. `shapes` are any shards', or the full ones."""

    def __init__(self, splits: Sequence[Split], shapes: Sequence[Sequence[int]], member: int, width: int = 0) -> None:
        self.splits, self.member, self.members = splits, member, len(splits[0].members)
        self.full_shapes = [split.shape(shape) for split, shape in zip(splits, shapes)]
        self.shard_shapes = [split.shape(shape, member) for split, shape in zip(splits, shapes)]
        # Each tensor is seen as (before, extent, after), with the sharded factor in the middle.
        self._sides = [
            (math.prod(shape[: split.dim]) * split.outer, split.inner * math.prod(shape[split.dim + 1 :]))
            for split, shape in zip(splits, shapes)
        ]
        largest = [math.prod((*shape[: s.dim], s.longest, *shape[s.dim + 1 :])) for s, shape in zip(splits, shapes)]
        *self.offsets, needed = offsets_of(largest)
        self.width, (band, *others) = max(width, needed), splits[0].bands
        end_to_end = not others and band.runs == ((0, band.length),) and band.strides == (band.length,)
        self.direct = len(splits) == 1 and end_to_end and self._sides[0][0] == 1 and self.width == needed

    def pairs(self, rows: Tensor, fulls: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same elements, in the rows and in the full tensors, which are contiguous."""
        for split, full, offset, (before, after) in zip(self.splits, fulls, self.offsets, self._sides):
            for first, count, strides, length, runs in split.bands if full.numel() else ():
                packed = rows.storage_offset() + first * self.width + offset
                for (start, stop), stride in zip(runs, strides):
                    shape, unpacked = (count, before, (stop - start) * after), full.storage_offset() + start * after
                    yield (
                        rows.as_strided(shape, (self.width, length * after, 1), packed),
                        full.as_strided(shape, (stride * after, split.extent * after, 1), unpacked),
                    )
                    packed += shape[2]

    def pack(self, fulls: Sequence[Tensor]) -> Tensor:
        fulls = [full.contiguous() for full in fulls]
        if self.direct:
            return fulls[0].view(self.members, self.width)
        rows = fulls[0].new_empty(self.members, self.width)
        for packed, unpacked in self.pairs(rows, fulls):
            packed.copy_(unpacked)
        return rows

    def unpack(self, rows: Tensor) -> list[Tensor]:
        if self.direct:
            return [rows.view(self.full_shapes[0])]
        fulls = [rows.new_empty(shape) for shape in self.full_shapes]
        for packed, unpacked in self.pairs(rows, fulls):
            unpacked.copy_(packed)
        return fulls


def gather(
    communicator: Communicator, dim: str, packing: Packing, shards: Sequence[Tensor], dtype: torch.dtype
) -> Pending[list[Tensor]]:
    """The full tensors, cast to `dtype` before they travel."""
    rows = shards[0].new_empty(packing.members, packing.width, dtype=dtype)
    row = rows[packing.member]
    for place, shard in zip(views_of(row, packing.offsets, packing.shard_shapes), shards):
        place.copy_(shard)
    arrived = then(communicator.all_gather(row, rows, dim), rows)
    return lambda: packing.unpack(arrived())


def scatter(
    communicator: Communicator, dim: str, packing: Packing, fulls: Sequence[Tensor], row: Tensor
) -> Pending[list[Tensor]]:
    """This member's shards of the sums over all members, as views of `row`."""
    pending = communicator.reduce_scatter(packing.pack(fulls), row, dim)
    return then(pending, views_of(row, packing.offsets, packing.shard_shapes))


def exchange(
    communicator: Communicator, dim: str, member: int, before: Split, after: Split, tensor: Tensor
) -> Pending[Tensor]:
    """An all-to-all: `tensor` is sharded as `before` says, and the result as `after` does."""
    # All members need rows of one width: that of the largest piece that any two exchange.
    largest = list(tensor.shape)
    largest[before.dim], largest[after.dim] = before.longest, after.longest
    sent = Packing([after], [tensor.shape], member, math.prod(largest)).pack([tensor])
    incoming = Packing([before], [after.shape(tensor.shape, member)], member, math.prod(largest))
    rows = torch.empty_like(sent)
    arrived = then(communicator.all_to_all(sent, rows, dim), rows)
    return lambda: incoming.unpack(arrived())[0]
