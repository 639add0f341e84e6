"""All processes together, outside the programs: process groups of our own, so that the mesh's timeout holds on them.

The default group is never used. Whoever started it chose its timeout, and may have messages of their own on it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from autopar.errors import ExecutionError
from autopar.ir.mesh import DEFAULT_TIMEOUT
from autopar.runtime.host import patient_threads

T = TypeVar("T")
WORDS = 32


class Peers:
    def __init__(self, timeout: float) -> None:
        self.world, self.timeout = dist.group.WORLD, timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.failures = 0  # of this rank's calls, after which messages may be left in the programs' groups
        limit = timedelta(seconds=timeout)
        with self.waiting(), patient_threads():
            # Gloo aborts the process when a message is longer than expected. All of this group's have one length.
            self._words: Any = dist.new_group(backend="gloo", timeout=limit)
            self.host: Any = dist.new_group(backend="gloo", timeout=limit)
            self.device: Any = dist.new_group(timeout=limit) if "nccl" in dist.get_backend() else self.host

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around communication."""
        try:
            yield
        except RuntimeError as error:
            raise self.lost(error) from error

    def lost(self, error: BaseException) -> ExecutionError:
        return ExecutionError(
            f"Rank {self.rank} gave up on the other ranks: one has raised, died, run out of data or made another call, "
            f"or is over {self.timeout:g} s late. See that rank's output. All ranks must make the same calls; for "
            f"longer waits, raise ProcessMesh(timeout=). The back end said: {error}"
        )

    def post(self, words: Sequence[int]) -> Callable[[], list[list[int]]]:
        """Starts to send up to `WORDS` integers to all ranks. The function returned waits for every rank's."""
        count, rows = len(words), np.zeros((self.size, WORDS), np.int64)
        rows[:, :count] = words
        sent = torch.from_numpy(rows)
        arrived = torch.empty_like(sent)
        # Unlike Gloo's all-gather, which goes round a ring, this takes one hop at any size.
        work = self._words.alltoall_base(arrived, sent, [], [])

        def wait() -> list[list[int]]:
            try:
                work.wait()
            except RuntimeError as error:
                raise self.lost(error) from error
            return [row[:count] for row in arrived.tolist()]

        return wait

    def objects(self, mine: T) -> list[T]:
        everyones: list[Any] = [None] * self.size
        with self.waiting():
            dist.all_gather_object(everyones, mine, self.host)
        return everyones

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Rank 0's values, in place."""
        with self.waiting():
            dist.broadcast(tensor, 0, self.group_for(tensor))

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self.host if tensor.is_cpu else self.device


_latest: list[Peers] = []


def peers(timeout: float | None = None) -> Peers:
    """This process's. Its timeout is the one last asked for; all ranks must ask for another together."""
    if not _latest or _latest[0].world is not dist.group.WORLD or timeout not in (None, _latest[0].timeout):
        _latest[:] = [Peers(timeout or DEFAULT_TIMEOUT)]
    return _latest[0]
