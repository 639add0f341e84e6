"""A tensor in a file, read box by box: the one thing that `load` needs from any format."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autopar.parameters.sharded import ShardedTensor
from autopar.parameters.sharded.layout import Block
from autopar.parameters.sharded.tensor import values_of

Box = tuple[slice, ...]
_SLABS = 4


def box_at(offsets: Sequence[int], sizes: Sequence[int]) -> Box:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))


def stamp_of(file: os.stat_result) -> tuple[int, ...]:
    """A file's identity: the same from two hosts, but different for a copy, and after it is rewritten."""
    return file.st_ino, file.st_size, file.st_mtime_ns


@dataclass(frozen=True)
class StoredTensor:
    """A saved tensor. Each piece is a box of the full tensor, and a function that opens that box's values."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: Sequence[tuple[Box, Callable[[], torch.Tensor]]]

    @staticmethod
    def in_one_piece(like: torch.Tensor, read: Callable[[], torch.Tensor]) -> "StoredTensor":
        return StoredTensor(like.shape, like.dtype, [(box_at([0] * like.ndim, like.shape), read)])

    def copy_to(self, tensor: torch.Tensor) -> None:
        """Fills this rank's shard of `tensor`, holding one piece at a time, and only those that it needs."""
        if isinstance(tensor, ShardedTensor):
            self._copy(values_of(tensor.memory), tensor.memory.distribution.blocks)
        else:
            full = box_at([0] * len(self.shape), self.shape)
            self._copy(tensor.detach(), [Block(full, full)])

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_to(tensor)
        return tensor

    def read_like(self, like: object) -> torch.Tensor:
        """Sharded as `like` is, if that is a sharded tensor of this shape; otherwise in full."""
        if not isinstance(like, ShardedTensor) or self.shape != like.shape:
            return self.read().to(like.device) if isinstance(like, torch.Tensor) and not like.is_meta else self.read()
        tensor: Any = torch.empty_like(like, dtype=self.dtype)
        tensor.memory.local = tensor.local.contiguous()  # it has no memory of its own if `like` has no values yet
        self.copy_to(tensor)
        return tensor

    def equals(self, other: "StoredTensor") -> bool:
        if self.shape != other.shape or not self.shape:
            return self.shape == other.shape and torch.equal(self.read(), other.read())
        return all(map(torch.equal, self._slabs(), other._slabs()))

    def _slabs(self) -> Iterator[torch.Tensor]:
        rows, rest = self.shape[0], self.shape[1:]
        for index in range(_SLABS):
            start, stop = rows * index // _SLABS, rows * (index + 1) // _SLABS
            slab, corner = torch.empty(stop - start, *rest, dtype=self.dtype, device="cpu"), [0] * len(rest)
            self._copy(slab, [Block(box_at([start, *corner], slab.shape), box_at([0, *corner], slab.shape))])
            yield slab

    def _copy(self, local: torch.Tensor, blocks: Sequence[Block]) -> None:
        for box, read in self.pieces:
            values = None
            for block in blocks:
                shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, block.full)]
                if all(run.start < run.stop for run in shared):
                    values = read() if values is None else values
                    local[block.local][_within(shared, block.full)].copy_(values[_within(shared, box)])


def _within(inner: Sequence[slice], outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer))
