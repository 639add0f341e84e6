"""All processes together, outside the programs: process groups of our own, so that the mesh's timeout holds on them.

The default group is never used. Whoever started it chose its timeout, and may have messages of their own on it.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from autopar.distributed.groups import GLOO, INTERFACE_ADVICE, NCCL, new_group
from autopar.distributed.mesh import DEFAULT_TIMEOUT
from autopar.errors import ExecutionError

T = TypeVar("T")
# Gloo aborts the process when a message is longer than expected. So every exchange begins with one of this many words,
# and one more that says whether objects follow.
WORDS = 31
_RADIX = 8  # up to this many ranks, an exchange takes one round


def rounds(size: int) -> Iterator[list[tuple[int, int]]]:
    """Bruck's all-gather: `size * log(size)` messages, where a ring or a direct exchange takes `size ** 2`.

    A rank collects the blocks of the ranks after it, in order. For each (distance, count) of a round, it gets the first
    `count` blocks that the rank so far ahead has collected, and gives its own to the rank so far behind.
    """
    held = 1
    while held < size:
        yield [(distance, min(held, size - distance)) for distance in range(held, min(held * _RADIX, size), held)]
        held *= _RADIX


class Peers:
    def __init__(self, timeout: float) -> None:
        self.world, self.timeout = dist.group.WORLD, timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.failures = 0  # of this rank's calls, after which messages may be left in the programs' groups
        self.late: Any = None  # the latest call's checksums that are still to be compared
        self.values_differ = False  # whether ranks may mix parameters with tensors of their own, as per-rank losses do
        self._rounds, self._unfinished = list(rounds(self.size)), list[Callable[[], object]]()
        try:
            self.host = new_group(None, GLOO, timeout)
            self._gather(np.zeros(self.size, np.int64), range(self.size + 1))()  # connects
        except (RuntimeError, OSError) as error:
            raise ExecutionError(
                f"Rank {self.rank} could not reach the other ranks in {timeout:g} s. All must call autopar.compile. "
                f"{INTERFACE_ADVICE} The back end said: {error}"
            ) from error

    @cached_property
    def _gpus(self) -> Any:
        return new_group(None, NCCL, self.timeout)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Turns the back end's errors within into autopar's."""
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

    def _gather(self, blocks: np.ndarray, bounds: Sequence[int]) -> Callable[[], None]:
        """Starts to fill `blocks`, which begin at `bounds`: first this rank's, then those of the ranks after it."""
        while self._unfinished:  # the others may need this rank's later rounds
            self._unfinished[0]()
        flat, remaining, works = torch.from_numpy(blocks), iter(self._rounds), list[Any]()

        def advance() -> None:
            for distance, count in next(remaining, ()):
                theirs, mine = flat[bounds[distance] : bounds[distance + count]], flat[: bounds[count]]
                works.append(self.host.recv([theirs], (self.rank + distance) % self.size, 0))
                works.append(self.host.send([mine], (self.rank - distance) % self.size, 0))

        def finish() -> None:
            try:
                while works:
                    works.pop().wait()
                    if not works:
                        advance()
            finally:
                self._unfinished[:] = [each for each in self._unfinished if each is not finish]

        advance()
        self._unfinished.append(finish)
        return finish

    def post(self, words: Sequence[int], objects: bool = False) -> Callable[[], np.ndarray]:
        """Starts to send up to `WORDS` integers to all ranks. The function returned waits for every rank's."""
        rows = np.zeros((self.size, WORDS + 1), np.int64)
        rows[0, : len(words)], rows[0, WORDS] = words, objects
        with self.waiting():
            finish = self._gather(rows.reshape(-1), range(0, rows.size + 1, WORDS + 1))

        def wait() -> np.ndarray:
            with self.waiting():
                finish()
            if (rows[:, WORDS] != objects).any():
                other = (self.rank + int((rows[:, WORDS] != objects).argmax())) % self.size
                raise ExecutionError(
                    f"Ranks {self.rank} and {other} are in different calls: one was interrupted, or has raised. See "
                    "its output. All ranks must make the same calls in the same order."
                )
            return np.concatenate([rows[self.size - self.rank :], rows[: self.size - self.rank]])[:, : len(words)]

        return wait

    def objects(self, mine: T) -> list[T]:
        data = pickle.dumps(mine)
        lengths = np.roll(self.post([len(data)], objects=True)()[:, 0], -self.rank)
        bounds, blocks = [0, *lengths.cumsum().tolist()], np.empty(lengths.sum(), np.uint8)
        blocks[: len(data)] = np.frombuffer(data, np.uint8)
        with self.waiting():
            self._gather(blocks, bounds)()
        places = ((rank - self.rank) % self.size for rank in range(self.size))
        return [pickle.loads(blocks[bounds[place] : bounds[place + 1]].data) for place in places]

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Rank 0's values, in place."""
        with self.waiting():
            dist.broadcast(tensor, 0, self.group_for(tensor))

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self.host if tensor.is_cpu else self._gpus


_latest: list[Peers] = []


def peers(timeout: float | None = None) -> Peers:
    """This process's `Peers`. Its timeout is the one last asked for; all ranks must ask for another together."""
    if not _latest or _latest[0].world is not dist.group.WORLD or timeout not in (None, _latest[0].timeout):
        _latest[:] = [Peers(timeout or DEFAULT_TIMEOUT)]
    return _latest[0]
