"""All ranks of a fake mesh in this process.

Each rank is a thread, and exactly one runs at a time: it goes on until it must wait, then hands over to the first rank
that can go on. So runs repeat exactly, and when no rank can go on, that is a deadlock, reported with what each awaits.

Every collective, send and receive blocks until its other ends have come. NCCL can do so too, so an order of calls that
could hang on GPUs is a deadlock here.
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from torch import Tensor

from autopar.distributed.communicator import REDUCERS, Pending, Sizes
from autopar.errors import ExecutionError
from autopar.ir.mesh import PIPELINE, Mesh

MAX_RUNNING_RANKS = 512
T = TypeVar("T")
_current = threading.local()  # its `turns` are those of the run that this thread is in


class _Stopped(BaseException):
    """Unwinds a rank because another has failed."""


@dataclass
class _Meeting:
    description: Any
    posted: dict[int, Any] = field(default_factory=dict)


class _Turns:
    """One run's state. Ctrl-C can break off the caller's thread anywhere, so nothing here outlives the run.

    A `SimpleQueue` is the only lock: unlike those written in Python, an interrupt cannot leave it half changed.
    """

    def __init__(self, ranks: Sequence[int]) -> None:
        self.meetings: dict[Any, _Meeting] = {}
        self.waiting: dict[int, Any] = {}  # the meeting's key, by rank
        self.ready = list(ranks[1:])
        self.failures: list[BaseException] = []
        self._wakers: dict[int, SimpleQueue[None]] = {rank: SimpleQueue() for rank in ranks}

    def fail(self, error: BaseException) -> None:
        self.failures.append(error)
        for waker in self._wakers.values():
            waker.put(None)

    def await_turn(self, rank: int) -> None:
        if not self.failures:
            self._wakers[rank].get()
        if self.failures:
            raise _Stopped

    def hand_over(self) -> None:
        if self.ready:
            self._wakers[self.ready.pop(0)].put(None)
        elif self.waiting:
            raise self._deadlock()

    def _deadlock(self) -> ExecutionError:
        waits = []
        for rank, (dim, group) in sorted(self.waiting.items())[:8]:
            meeting = self.meetings[dim, group]
            absent = [each for each in group if each not in meeting.posted]
            if self.waiting.keys().isdisjoint(absent):
                return ExecutionError(f"Ranks {absent} never joined {meeting.description} along {dim}.")
            waits.append(f"rank {rank} waits for {meeting.description} along {dim}, with ranks {absent}")
        return ExecutionError(f"Deadlock: {'; '.join(waits)}.")


def _serve(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        job()
        del job


def _dismiss(workers: list[SimpleQueue[Any]]) -> None:
    for jobs in workers:
        jobs.put(None)


class FakeWorld:
    def __init__(self, mesh: Mesh) -> None:
        if mesh.size() > MAX_RUNNING_RANKS:
            raise ExecutionError(
                f"A fake mesh runs at most {MAX_RUNNING_RANKS} ranks, not {mesh.size()}. prepare() plans for more."
            )
        self.mesh = mesh
        self.communicators = {rank: FakeCommunicator(mesh, rank) for rank in mesh.process_ids}
        self._workers: list[SimpleQueue[Any]] = []  # kept, as new threads start with cold memory
        self._process = os.getpid()
        weakref.finalize(self, _dismiss, self._workers)

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Calls `work` for every rank: for the first in this thread."""
        ranks, results = self.mesh.process_ids, dict[int, T]()
        turns, ended = _Turns(ranks), SimpleQueue[None]()

        def play(rank: int) -> None:
            outer, _current.turns = getattr(_current, "turns", None), turns
            try:
                if rank != ranks[0]:
                    turns.await_turn(rank)
                results[rank] = work(rank)
                turns.hand_over()
            except BaseException as error:
                turns.fail(error)
            finally:
                _current.turns = outer
                ended.put(None)

        try:
            for jobs, rank in zip(self._threads(), ranks[1:]):
                jobs.put(functools.partial(play, rank))
            play(ranks[0])
            for _ in ranks:
                ended.get()
        except BaseException as interrupt:  # the others stop at their next call, before their threads do anything else
            turns.fail(interrupt)
            raise
        if turns.failures:
            raise next((each for each in turns.failures if isinstance(each, KeyboardInterrupt)), turns.failures[0])
        return [results[rank] for rank in ranks]

    def _threads(self) -> list[SimpleQueue[Any]]:
        if self._process != os.getpid():  # threads do not survive a fork
            self._workers[:], self._process = [], os.getpid()
        while len(self._workers) < self.mesh.size() - 1:
            jobs = SimpleQueue[Any]()
            threading.Thread(target=_serve, args=(jobs,), name="autopar-rank", daemon=True).start()
            self._workers.append(jobs)
        return self._workers


class FakeCommunicator:
    def __init__(self, mesh: Mesh, rank: int) -> None:
        self.rank, self._groups = rank, {dim: mesh.axis_group(rank, dim) for dim in mesh.dim_names}

    def _meet(self, dim: str, group: tuple[int, ...], kind: Any, tensors: tuple[Tensor, ...], combine: Any) -> Any:
        """The last member to come calls `combine`, with all members' first tensors, all their second, and so on."""
        turns, description = _current.turns, (kind, tuple(tensors[-1].shape), tensors[-1].dtype)
        if turns.failures:
            raise _Stopped
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ExecutionError(f"Rank {self.rank} calls {description} along {dim} on a tensor with gaps.")
        meeting = turns.meetings.setdefault((dim, group), _Meeting(description))
        if meeting.description != description:
            raise ExecutionError(
                f"Mismatched collective along {dim}: rank {self.rank} calls {description}, where rank "
                f"{next(iter(meeting.posted))} called {meeting.description}."
            )
        meeting.posted[self.rank] = tensors
        if len(meeting.posted) < len(group):
            turns.waiting[self.rank] = dim, group
            turns.hand_over()
            turns.await_turn(self.rank)
        else:
            del turns.meetings[dim, group]
            combine(*zip(*(meeting.posted.pop(rank) for rank in group)))
            turns.ready += [rank for rank in group if turns.waiting.pop(rank, None)]
        return lambda: tensors[-1]

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        def combine(tensors: Sequence[Tensor]) -> None:
            _spread(functools.reduce(lambda a, b: REDUCERS[reduction](a, b, out=a), tensors), tensors)

        return self._meet(dim, self._groups[dim], ("all_reduce", reduction), (tensor,), combine)

    def all_gather(self, row: Tensor, rows: Tensor, dim: str) -> Pending[object]:
        def combine(sent: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
            for place, each in zip(tables[0], sent):
                place.copy_(each)
            _spread(tables[0], tables)

        return self._meet(dim, self._groups[dim], "all_gather", (row, rows), combine)

    def reduce_scatter(self, rows: Tensor, row: Tensor, dim: str) -> Pending[object]:
        def combine(tables: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
            for place, total in zip(sums, functools.reduce(Tensor.add_, tables[2:], tables[0] + tables[1])):
                place.copy_(total)

        return self._meet(dim, self._groups[dim], "reduce_scatter", (rows, row), combine)

    def all_to_all(self, sent: Tensor, rows: Tensor, dim: str) -> Pending[object]:
        def combine(offered: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
            for receiver, table in enumerate(tables):
                for place, each in zip(table, offered):
                    place.copy_(each[receiver])

        return self._meet(dim, self._groups[dim], "all_to_all", (sent, rows), combine)

    def exchange(self, sent: Tensor, into: Tensor, sizes: Sizes, dim: str) -> Pending[object]:
        group = self._groups[dim]

        def combine(*posted: Sequence[Tensor]) -> None:
            for giver, taker in itertools.product(range(len(group)), repeat=2):
                part, place = posted[taker][giver], posted[len(group) + giver][taker]
                if len(part) != len(place):
                    raise ExecutionError(
                        f"Along {dim}, rank {group[giver]} sends {len(part)} rows, where rank {group[taker]} expects "
                        f"{len(place)}."
                    )
                place.copy_(part)

        # Only the rows' shape must be the same on all members.
        return self._meet(dim, group, "exchange", (*sent.split(sizes[0]), *into.split(sizes[1]), into[:0]), combine)

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]:
        group = self._groups[dim]
        return self._meet(dim, group, ("broadcast", root), (tensor,), lambda each: _spread(each[root], each))

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        return self._message(tensor, self.rank, self._groups[PIPELINE][peer])

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]:
        return self._message(tensor, self._groups[PIPELINE][peer], self.rank)

    def _message(self, tensor: Tensor, *ends: int) -> Pending[Tensor]:
        dim = f"{PIPELINE} (point to point)"
        return self._meet(dim, ends, "a message", (tensor,), lambda each: _spread(each[0], each))


def _spread(source: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor is not source:
            tensor.copy_(source)
