"""The collectives of one line of real ranks, by the cheapest means that the back end has.

NCCL gets its own collectives, on packed buffers. Gloo's take several rounds through a worker thread, and its
reduce-scatter is a whole all-reduce; so there, but for large all-reduces and broadcasts, each block goes straight to
its peer, and only small ones are packed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.runtime.communicator import REDUCERS, Blocks, Pending, then

_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_OWN_MESSAGE = 1 << 17  # bytes from which a copy costs more than a message
_ONE_ROUND = 1 << 18  # bytes up to which sending everything to everyone beats Gloo's ring


def _count(blocks: Blocks) -> int:
    return sum(block.numel() for block in blocks)


def _packed(blocks: Blocks, like: Tensor, length: int | None = None) -> Tensor:
    if len(blocks) == 1 and length in (None, blocks[0].numel()):
        return blocks[0].contiguous().view(-1)
    flat = like.new_empty(_count(blocks) if length is None else length)
    for piece, block in zip(_pieces(flat, blocks), blocks):
        piece.copy_(block)
    return flat


def _pieces(flat: Tensor, blocks: Blocks) -> list[Tensor]:
    sizes = [block.numel() for block in blocks]
    return [piece.view(block.shape) for piece, block in zip(flat.narrow(0, 0, sum(sizes)).split(sizes), blocks)]


def _copy(into: Blocks, blocks: Blocks) -> None:
    for destination, block in zip(into, blocks):
        if destination is not block:
            destination.copy_(block.view(destination.shape) if block.shape != destination.shape else block)


class NativeLine:
    """`numbers[member]` is that member's rank in the group, which counts in ascending order as a mesh need not."""

    def __init__(self, group: Any, numbers: list[int], member: int) -> None:
        self.group, self.numbers, self.member = group, numbers, member
        self._members = sorted(range(len(numbers)), key=numbers.__getitem__)

    def all_reduce(self, tensor: Tensor, reduction: str) -> Pending[Tensor]:
        return then(dist.all_reduce(tensor, _OPERATIONS[reduction], self.group, async_op=True).wait, tensor)

    def broadcast(self, tensor: Tensor, root: int) -> Pending[Tensor]:
        return then(dist.broadcast(tensor, group=self.group, async_op=True, group_src=self.numbers[root]).wait, tensor)

    def all_gather(self, sent: Blocks, into: Sequence[Blocks]) -> Pending[object]:
        length, like = max(map(_count, into)), next((block for blocks in into for block in blocks), None)
        if like is None:
            return lambda: None
        rows = like.new_empty(len(into), length)
        work = dist.all_gather(list(rows), _packed(sent, like, length), self.group, async_op=True)
        return self._unpacking(work, list(rows), [into[member] for member in self._members])

    def reduce_scatter(self, sent: Sequence[Blocks], into: Blocks) -> Pending[object]:
        length, like = max(map(_count, sent)), next((block for blocks in sent for block in blocks), None)
        if like is None:
            return lambda: None
        rows, mine = [_packed(sent[member], like, length) for member in self._members], like.new_empty(length)
        return self._unpacking(dist.reduce_scatter(mine, rows, group=self.group, async_op=True), [mine], [into])

    def all_to_all(self, sent: Sequence[Blocks], into: Sequence[Blocks], like: Tensor) -> Pending[object]:
        sent, into = ([each[member] for member in self._members] for each in (sent, into))
        counts, flat = list(map(_count, into)), _packed([block for blocks in sent for block in blocks], like)
        arrived = like.new_empty(sum(counts))
        work = dist.all_to_all_single(arrived, flat, counts, list(map(_count, sent)), self.group, async_op=True)
        return self._unpacking(work, arrived.split(counts), into)

    def _unpacking(self, work: Any, flats: Sequence[Tensor], into: Sequence[Blocks]) -> Pending[object]:
        def wait() -> None:
            work.wait()
            for flat, blocks in zip(flats, into):
                _copy(blocks, _pieces(flat, blocks))

        return wait


class DirectLine(NativeLine):
    def all_reduce(self, tensor: Tensor, reduction: str) -> Pending[Tensor]:
        count = len(self.numbers)
        if tensor.nbytes * (count - 1) > _ONE_ROUND:
            return super().all_reduce(tensor, reduction)
        copies = [tensor if member == self.member else torch.empty_like(tensor) for member in range(count)]
        pending, reduce = self._swap([[tensor]] * count, [[copy] for copy in copies]), REDUCERS[reduction]

        def wait() -> Tensor:
            pending()
            # Every member adds in the same order, so that replicas stay equal to the bit.
            return reduce(functools.reduce(reduce, copies[:-1]), copies[-1], out=tensor)

        return wait

    def broadcast(self, tensor: Tensor, root: int) -> Pending[Tensor]:
        if len(self.numbers) > 2 and tensor.nbytes > _ONE_ROUND:
            return super().broadcast(tensor, root)
        members = range(len(self.numbers))
        sent = [[tensor] if self.member == root else [] for _ in members]
        return then(self._swap(sent, [[tensor] if member == root else [] for member in members]), tensor)

    def all_gather(self, sent: Blocks, into: Sequence[Blocks]) -> Pending[object]:
        pending = self._swap([sent] * len(into), into)
        _copy(into[self.member], sent)
        return pending

    def all_to_all(self, sent: Sequence[Blocks], into: Sequence[Blocks], like: Tensor) -> Pending[object]:
        pending = self._swap(sent, into)
        _copy(into[self.member], sent[self.member])
        return pending

    def reduce_scatter(self, sent: Sequence[Blocks], into: Blocks) -> Pending[object]:
        first = 0 if self.member else 1  # its terms arrive where the sum will be
        terms = [
            into if member == first else sent[member] if member == self.member else [x.new_empty(x.shape) for x in into]
            for member in range(len(sent))
        ]
        pending = self._swap(sent, terms)

        def wait() -> None:
            pending()
            for blocks in (blocks for member, blocks in enumerate(terms) if member != first):
                for total, block in zip(into, blocks):
                    total.add_(block)

        return wait

    def _swap(self, sent: Sequence[Blocks], into: Sequence[Blocks]) -> Pending[object]:
        """Exchanges blocks with every other member. Receives are posted first, so that senders need not wait."""
        others = [(member, number) for member, number in enumerate(self.numbers) if member != self.member]
        works, staged = [], []
        for member, number in others:
            for blocks in _messages(into[member]):
                buffer = blocks[0]
                if len(blocks) > 1 or not buffer.is_contiguous():
                    buffer = buffer.new_empty(_count(blocks))
                    staged.append((blocks, buffer))
                works.append(self.group.recv([buffer], number, 0))
        for member, number in others:
            works += [self.group.send([_packed(blocks, blocks[0])], number, 0) for blocks in _messages(sent[member])]

        def wait() -> None:
            for work in works:
                work.wait()
            for blocks, buffer in staged:
                _copy(blocks, _pieces(buffer, blocks))

        return wait


def _messages(blocks: Blocks) -> list[list[Tensor]]:
    small = [block for block in blocks if 0 < block.nbytes < _OWN_MESSAGE]
    return [[block] for block in blocks if block.nbytes >= _OWN_MESSAGE] + ([small] if small else [])
