"""All ranks of a fake mesh in this process.

Each rank is a thread, and exactly one runs at a time: it goes on until it must wait, then hands over to the first rank
that can go on. So runs repeat exactly, and when no rank can go on, that is a deadlock, reported with what each awaits.
"""

import functools
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from autopar.errors import ExecutionError
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.runtime.communicator import REDUCERS, Blocks, Pending

MAX_RUNNING_RANKS = 512
T = TypeVar("T")


class _Stopped(BaseException):
    """Unwinds a rank because another has failed."""


@dataclass
class _Meeting:
    description: Any
    posted: dict[int, Any] = field(default_factory=dict)
    results: Any = None


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


class FakeWorld:
    def __init__(self, mesh: Mesh) -> None:
        if mesh.size() > MAX_RUNNING_RANKS:
            raise ExecutionError(
                f"A fake mesh runs at most {MAX_RUNNING_RANKS} ranks, not {mesh.size()}. prepare() plans for more."
            )
        self.mesh = mesh
        self.communicators = {rank: FakeCommunicator(self, rank) for rank in mesh.process_ids}
        self.meetings: dict[Any, _Meeting] = {}
        self.counts: Counter[Any] = Counter()
        self._pool: tuple[int, futures.ThreadPoolExecutor] | None = None  # kept, as new threads start with cold memory

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Calls `work` for every rank."""
        ranks, results = self.mesh.process_ids, dict[int, T]()
        self.meetings.clear()
        self.counts.clear()
        self._turns = {rank: _held_lock() for rank in ranks}
        self._waiting: dict[int, tuple[Callable[[], bool], Any]] = dict.fromkeys(ranks, (lambda: True, "its start"))
        self._failure: BaseException | None = None

        def main(rank: int) -> None:
            try:
                self._await_turn(rank)
                results[rank] = work(rank)
            except BaseException as error:
                self._failure = self._failure or error
            self._hand_over()

        if self._pool is None or self._pool[0] != os.getpid():  # threads do not survive a fork
            self._pool = os.getpid(), futures.ThreadPoolExecutor(len(ranks), "autopar-rank")
        others = [self._pool[1].submit(main, rank) for rank in ranks[1:]]
        self._hand_over()
        main(ranks[0])
        try:
            futures.wait(others)
        except KeyboardInterrupt as interrupt:
            self._failure = interrupt
            futures.wait(others)
        if self._failure:
            raise self._failure
        for (dim, line, _), meeting in self.meetings.items():
            absent = [rank for rank in line if rank not in meeting.posted]
            raise ExecutionError(f"Ranks {absent} never joined {meeting.description} along {dim}.")
        return [results[rank] for rank in ranks]

    def wait(self, rank: int, ready: Callable[[], bool], what: Any) -> None:
        if not ready():
            self._waiting[rank] = ready, what
            self._hand_over()
            self._await_turn(rank)

    def _await_turn(self, rank: int) -> None:
        try:
            self._turns[rank].acquire()
        except KeyboardInterrupt as interrupt:  # in the caller's thread, while another rank has the turn
            self._failure = interrupt
            self._turns[rank].acquire()
        if self._failure:
            raise _Stopped

    def _hand_over(self) -> None:
        if not self._waiting:
            return
        rank = next((rank for rank, (ready, _) in self._waiting.items() if self._failure or ready()), None)
        if rank is None:
            waits = "; ".join(f"rank {rank} waits for {what}" for rank, (_, what) in sorted(self._waiting.items())[:8])
            self._failure, rank = ExecutionError(f"Deadlock: {waits}."), next(iter(self._waiting))
        del self._waiting[rank]
        self._turns[rank].release()


class FakeCommunicator:
    def __init__(self, world: FakeWorld, rank: int) -> None:
        self.world, self.rank = world, rank
        self._lines = {dim: world.mesh.line(rank, dim) for dim in world.mesh.dim_names}

    def _meet(self, dim: str, line: tuple[int, ...], description: Any, mine: Any, combine: Any) -> Pending[Any]:
        """`combine` turns all members' posts into all their results, once the last has come."""
        world, channel = self.world, (dim, line)
        key = (*channel, world.counts[channel, self.rank])
        world.counts[channel, self.rank] += 1
        meeting = world.meetings.setdefault(key, _Meeting(description))
        if meeting.description != description:
            raise ExecutionError(
                f"Mismatched collective along {dim}: rank {self.rank} calls {description}, where rank "
                f"{next(iter(meeting.posted))} called {meeting.description}."
            )
        meeting.posted[self.rank] = mine
        if len(meeting.posted) == len(line):
            meeting.results = combine([meeting.posted.pop(rank) for rank in line])
            del world.meetings[key]

        def wait() -> Any:
            world.wait(self.rank, lambda: meeting.results is not None, (description, dim, line))
            return meeting.results[line.index(self.rank)]

        return wait

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        def combine(tensors: list[Tensor]) -> list[Tensor]:
            total = functools.reduce(lambda a, b: REDUCERS[reduction](a, b, out=a), tensors)
            return [total, *(each.copy_(total) for each in tensors[1:])]

        return self._meet(dim, self._lines[dim], ("all_reduce", reduction, tensor.shape, tensor.dtype), tensor, combine)

    def all_gather(self, sent: Blocks, into: Sequence[Blocks], dim: str) -> Pending[object]:
        return self._exchange("all_gather", [sent] * len(into), into, dim)

    def all_to_all(self, sent: Sequence[Blocks], into: Sequence[Blocks], dim: str, like: Tensor) -> Pending[object]:
        return self._exchange("all_to_all", sent, into, dim)

    def reduce_scatter(self, sent: Sequence[Blocks], into: Blocks, dim: str) -> Pending[object]:
        return self._exchange("reduce_scatter", sent, [into] * len(sent), dim)

    def _exchange(self, kind: str, sent: Sequence[Blocks], into: Sequence[Blocks], dim: str) -> Pending[object]:
        def combine(posts: list[Any]) -> list[None]:
            for receiver, (_, destinations) in enumerate(posts):
                for sender, (offered, _) in enumerate(posts):
                    blocks, expected = offered[receiver], destinations[sender]
                    if [(x.numel(), x.dtype) for x in blocks] != [(x.numel(), x.dtype) for x in expected]:
                        raise ExecutionError(
                            f"Mismatched collective along {dim}: in {kind}, member {sender} does not send what "
                            f"member {receiver} expects."
                        )
                    write = Tensor.add_ if kind == "reduce_scatter" and sender else Tensor.copy_
                    for destination, block in zip(expected, blocks):
                        write(destination, block.reshape(destination.shape))
            return [None] * len(posts)

        return self._meet(dim, self._lines[dim], kind, (sent, into), combine)

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]:
        return self._copy(dim, self._lines[dim], tensor, root, "broadcast")

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        return self._copy(PIPELINE, (self.rank, self._lines[PIPELINE][peer]), tensor, 0, "a message")

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]:
        return self._copy(PIPELINE, (self._lines[PIPELINE][peer], self.rank), tensor, 0, "a message")

    def _copy(self, dim: str, line: tuple[int, ...], tensor: Tensor, root: int, kind: str) -> Pending[Tensor]:
        def combine(tensors: list[Tensor]) -> list[Tensor]:
            return [each if member == root else each.copy_(tensors[root]) for member, each in enumerate(tensors)]

        channel = dim if kind == "broadcast" else f"{dim} (point to point)"
        return self._meet(channel, line, (kind, root, tensor.shape, tensor.dtype), tensor, combine)
