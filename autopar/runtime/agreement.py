"""Checks that all ranks make the same call, with one small message that travels while they compute.

Each rank posts a `Note` of checksums as it starts. The `Gate` holds back the call's first other message until the notes
are compared, since ranks that disagree would send each other tensors of the wrong size, or add up the wrong ones.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.errors import ExecutionError
from autopar.runtime.peers import WORDS, Peers

_READ_WHOLE, _BLOCK = 1 << 14, 256


class Note(NamedTuple):
    call: int  # what is asked for, with which arguments
    programs: int = 0  # what this rank has compiled for such calls
    shared: int = 0  # the values that all ranks must have alike
    own: int = 0  # those that the ranks of one data rank must
    seed: int = 0  # rank 0's counts


class Fact(NamedTuple):
    """What a note stands for, in words; sent only once the notes differ."""

    subject: str
    value: str
    advice: str = ""
    own: bool = False


SAME_CALLS = "All ranks must make the same calls in the same order, with the same flags and settings."
_ROOM = WORDS - len(Note._fields) - 1


def digest(*parts: Any) -> int:
    """Of values whose text is the same in every process."""
    return zlib.crc32(repr(parts).encode())


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    """Of the tensors' bits. A large one is summed in blocks first, which takes one pass at the speed of memory."""
    for tensor in tensors:
        if tensor.is_meta or not tensor.numel():
            continue
        flat = tensor.detach().contiguous().view(-1)
        bits = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride
        if len(bits) > _READ_WHOLE:
            bits = bits.clone() if bits.storage_offset() % 4 else bits
            whole = len(bits) - len(bits) % (4 * _BLOCK)
            words = bits[:whole].view(torch.int32)
            # Sums do not see a reordering within a block; the sample does.
            sample = words[:: len(words) // 1024 | 1]
            sums = words.view(-1, _BLOCK).sum(1, dtype=torch.int32)
            bits = torch.cat([torch.cat([sums, sample]).view(torch.uint8), bits[whole:]])
        start = zlib.crc32(bits.cpu().numpy(), start)  # type: ignore[arg-type]
    return start


class Exchange:
    """One round of notes. `leaders` gives each rank the first one of its data rank; `sizes` are passed on unchecked."""

    def __init__(
        self,
        peers: Peers,
        note: Note,
        facts: Callable[[], Iterable[Fact]],
        leaders: Sequence[int] | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        self.peers, self._facts, self._sizes = peers, facts, sizes
        self._leaders = leaders or [0] * peers.size
        self._pending: Any = peers.post([peers.failures, *note, *sizes[:_ROOM]])
        self._error: ExecutionError | None = None
        self._everyones: list[list[int]] = []

    def check(self) -> None:
        """Waits for the others' notes. If they differ, all ranks raise."""
        if self._pending:
            pending, self._pending = self._pending, None
            try:
                self._rows = rows = pending()
                if any(row[:4] != rows[0][:4] or row[4] != rows[first][4] for row, first in zip(rows, self._leaders)):
                    self.peers.failures = max(row[0] for row in rows) + any(row[0] != rows[0][0] for row in rows)
                    raise ExecutionError(self._explain([row[0] for row in rows]))
            except ExecutionError as error:
                self._error = error
        if self._error:
            raise self._error

    def seed(self) -> int:
        self.check()
        return int(self._rows[0][5])

    def sizes(self) -> list[list[int]]:
        """Every rank's. Ranks that agree on the call have equally many."""
        self.check()
        if not self._everyones:
            pages = [self.peers.post(self._sizes[i : i + WORDS])() for i in range(_ROOM, len(self._sizes), WORDS)]
            self._everyones = [row[6:] + [n for page in pages for n in page[r]] for r, row in enumerate(self._rows)]
        return self._everyones

    def _explain(self, failures: list[int]) -> str:
        if len(set(failures)) > 1:
            return f"Rank {failures.index(max(failures))} failed in the call before this one. See its output."
        facts: list[Mapping[str, Fact]] = self.peers.objects({fact.subject: fact for fact in self._facts()})
        for subject, fact in {subject: fact for each in facts for subject, fact in each.items()}.items():
            values = [each[subject].value if subject in each else "absent" for each in facts]
            for rank, value in enumerate(values):
                first = self._leaders[rank] if fact.own else 0
                if value != values[first]:
                    return (
                        f"The ranks disagree on {subject}: {values[first]} on rank {first}, {value} on rank {rank}. "
                        f"{fact.advice or SAME_CALLS}"
                    )
        return f"The ranks disagree. {SAME_CALLS}"


def meet(peers: Peers, call: str) -> None:
    """Raises on all ranks unless all have come for the same thing."""
    Exchange(peers, Note(digest(call)), lambda: [Fact("the call", call)]).check()


class Gate:
    """A communicator that is not used before its exchange is checked."""

    def __init__(self, communicator: Any, exchange: Exchange) -> None:
        self.rank, self._communicator, self._exchange = communicator.rank, communicator, exchange

    def __getattr__(self, name: str) -> Any:
        self._exchange.check()
        return vars(self).setdefault(name, getattr(self._communicator, name))
