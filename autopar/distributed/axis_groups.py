"""The collectives of the real ranks along one mesh dimension.

`AxisGroup` makes one single-tensor call of `torch.distributed` for each, as NCCL wants. Gloo's take several rounds
through a worker thread, and its reduce-scatter is a full all-reduce; so on CPUs, but for large all-reduces and
broadcasts, `DirectAxisGroup` sends each row straight to its peer.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.distributed.communicator import REDUCERS, Pending, Sizes, then

_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_ONE_ROUND = 1 << 18  # bytes up to which sending everything to everyone beats Gloo's ring
_REDUCIBLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_REDUCIBLE |= {torch.int64, torch.int32, torch.int8, torch.uint8}
# torch 2.13 renamed these.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Whatever is only moved travels so, since back ends know few dtypes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _reducible(tensor: Tensor) -> Tensor:
    """`tensor`, flat and in a dtype that NCCL and Gloo can reduce: a view if there is one, and else a wider copy."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)
    return flat if flat.dtype in _REDUCIBLE else flat.to(torch.float32 if flat.is_floating_point() else torch.int64)


def _narrowing(work: Any, wide: Tensor, tensor: Tensor) -> Pending[Tensor]:
    def wait() -> Tensor:
        work.wait()
        return tensor if wide.data_ptr() == tensor.data_ptr() else tensor.copy_(wide.view(tensor.shape))

    return wait


class AxisGroup:
    """`numbers[member]` is that member's rank in the process group, which sorts its ranks, whereas a mesh need not."""

    def __init__(self, group: Any, numbers: list[int], member: int, device: torch.device) -> None:
        self.group, self.numbers, self.member = group, numbers, member
        ascending = numbers == sorted(numbers)
        self._numbers = None if ascending else torch.tensor(numbers, device=device)
        self._members = None if self._numbers is None else self._numbers.argsort()

    def all_reduce(self, tensor: Tensor, reduction: str) -> Pending[Tensor]:
        wide, operation = _reducible(tensor), _OPERATIONS[reduction]
        if reduction == "sum" or not wide.is_floating_point():
            return _narrowing(dist.all_reduce(wide, operation, self.group, async_op=True), wide, tensor)
        # A back end's maximum or minimum may drop a NaN, which torch's keeps. So a flag that wins travels with it.
        both = torch.stack([wide, wide.isnan() * (1 if reduction == "max" else -1)])
        work: Any = dist.all_reduce(both, operation, self.group, async_op=True)
        arrived = then(work.wait, both[0])
        return lambda: tensor.copy_(arrived().masked_fill_(both[1] != 0, torch.nan).view(tensor.shape))

    def broadcast(self, tensor: Tensor, root: int) -> Pending[Tensor]:
        work: Any = dist.broadcast(as_bytes(tensor), group=self.group, async_op=True, group_src=self.numbers[root])
        return then(work.wait, tensor)

    def all_gather(self, row: Tensor, rows: Tensor) -> Pending[object]:
        row = row if self._numbers is None else row.clone()  # in place, it would be at the wrong row
        return self._by_member(all_gather_single(as_bytes(rows), as_bytes(row), self.group, async_op=True), rows)

    def reduce_scatter(self, rows: Tensor, row: Tensor) -> Pending[object]:
        wide, terms = _reducible(row), self._by_number(_reducible(rows))
        return _narrowing(_reduce_scatter_single(wide, terms, group=self.group, async_op=True), wide, row)

    def all_to_all(self, sent: Tensor, rows: Tensor) -> Pending[object]:
        work = dist.all_to_all_single(as_bytes(rows), self._by_number(as_bytes(sent)), group=self.group, async_op=True)
        return self._by_member(work, rows)

    def exchange(self, sent: Tensor, into: Tensor, sizes: Sizes) -> Pending[object]:
        members = sorted(range(len(self.numbers)), key=self.numbers.__getitem__)
        width = math.prod(sent.shape[1:]) * sent.itemsize
        going, coming = ([each[member] * width for member in members] for each in sizes)
        arrived = into
        if self._numbers is not None:
            sent, arrived = torch.cat([sent.split(sizes[0])[member] for member in members]), torch.empty_like(into)
        work: Any = dist.all_to_all_single(as_bytes(arrived), as_bytes(sent), coming, going, self.group, async_op=True)

        def wait() -> None:
            work.wait()
            if arrived is not into:
                parts = arrived.split([sizes[1][member] for member in members])
                torch.cat([parts[number] for number in self.numbers], out=into)

        return wait

    def _by_number(self, flat: Tensor) -> Tensor:
        return flat if self._members is None else flat.view(len(self.numbers), -1)[self._members].view(-1)

    def _by_member(self, work: Any, rows: Tensor) -> Pending[object]:
        def wait() -> None:
            work.wait()
            if self._numbers is not None:
                table = as_bytes(rows).view(len(self.numbers), -1)
                table.copy_(table[self._numbers])

        return wait


class DirectAxisGroup(AxisGroup):
    def all_reduce(self, tensor: Tensor, reduction: str) -> Pending[Tensor]:
        count = len(self.numbers)
        if tensor.nbytes * (count - 1) > _ONE_ROUND or tensor.dtype not in _REDUCIBLE:
            return super().all_reduce(tensor, reduction)
        copies = [tensor if member == self.member else torch.empty_like(tensor) for member in range(count)]
        pending, reduce = self._swap([tensor] * count, copies), REDUCERS[reduction]

        def wait() -> Tensor:
            pending()
            # Every member adds in the same order, so that replicas stay equal to the bit.
            return reduce(functools.reduce(reduce, copies[:-1]), copies[-1], out=tensor)

        return wait

    def broadcast(self, tensor: Tensor, root: int) -> Pending[Tensor]:
        if len(self.numbers) > 2 and tensor.nbytes > _ONE_ROUND:
            return super().broadcast(tensor, root)
        members = range(len(self.numbers))
        sent = [tensor if self.member == root else None for _ in members]
        return then(self._swap(sent, [tensor if member == root else None for member in members]), tensor)

    def all_gather(self, row: Tensor, rows: Tensor) -> Pending[object]:
        into = rows.unbind()
        into[self.member].copy_(row)  # nothing to do if it is there already
        return self._swap([row] * len(into), into)

    def all_to_all(self, sent: Tensor, rows: Tensor) -> Pending[object]:
        pending = self._swap(sent.unbind(), rows.unbind())
        rows[self.member] = sent[self.member]
        return pending

    def exchange(self, sent: Tensor, into: Tensor, sizes: Sizes) -> Pending[object]:
        parts, places = sent.split(sizes[0]), into.split(sizes[1])
        pending = self._swap(*([as_bytes(x) if x.numel() else None for x in each] for each in (parts, places)))
        places[self.member].copy_(parts[self.member])
        return pending

    def reduce_scatter(self, rows: Tensor, row: Tensor) -> Pending[object]:
        if row.dtype not in _REDUCIBLE:
            return super().reduce_scatter(rows, row)
        sent, first = rows.unbind(), 0 if self.member else 1  # its terms arrive where the sum will be
        terms = [
            row if m == first else sent[m] if m == self.member else torch.empty_like(row) for m in range(len(sent))
        ]
        pending = self._swap(sent, terms)

        def wait() -> None:
            pending()
            for term in terms[:first] + terms[first + 1 :]:
                row.add_(term)

        return wait

    def _swap(self, sent: Sequence[Tensor | None], into: Sequence[Tensor | None]) -> Pending[object]:
        """Exchanges tensors with every other member. Receives are posted first, so that senders need not wait."""
        works = [
            post([tensor], number, 0)
            for post, tensors in ((self.group.recv, into), (self.group.send, sent))
            for member, (tensor, number) in enumerate(zip(tensors, self.numbers))
            if member != self.member and tensor is not None
        ]
        return lambda: [work.wait() for work in works]
