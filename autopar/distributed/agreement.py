"""Checks that all ranks make the same call, with one small message that travels while they compute.

Each rank posts a `CallHeader` of checksums as it starts. The `CheckedCommunicator` holds back the call's first other
message until the headers are compared, since ranks that disagree would send each other tensors of the wrong size.

Reading a checksum from a GPU would wait for the device. So the values of inputs that are there are compared one call
late: their `LateValues` go with the next header, whatever that is for, a checkpoint included.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.distributed.checksums import device_checksum
from autopar.distributed.peers import WORDS, Peers
from autopar.errors import ExecutionError

Leaders = Sequence[int] | None  # for each rank, the rank that it must agree with; by default, rank 0


class CallHeader(NamedTuple):
    call: int  # what is asked for, with which arguments
    programs: int = 0  # what this rank has compiled for such calls
    shared: int = 0  # the values that must be equal on all ranks
    own: int = 0  # the values that must be equal within one data rank
    seed: int = 0  # ranks that share a call use the first one's


class CallDetail(NamedTuple):
    """One thing that a header's checksums cover, in words. These are sent only if the headers differ."""

    subject: str
    value: str
    advice: str = ""
    leaders: Leaders = None


SAME_CALLS = "All ranks must make the same calls in the same order, with the same flags and settings."
# The words of a message: the count of failures, the two late checksums, the header, and then sizes.
_FAILURES, _LATE_SHARED, _LATE_OWN, _CALL, _PROGRAMS, _SHARED, _OWN, _SEED, _SIZES = range(9)


def digest(*parts: Any) -> int:
    """A checksum of values that print alike on every rank."""
    return zlib.crc32(repr(parts).encode())


class LateValues:
    """Checksums of inputs, on their way from the device. Those named in `shared` must be equal on all ranks."""

    def __init__(self, tensors: Mapping[str, Tensor], leaders: Leaders, advice: str) -> None:
        self.names, self.leaders, self.advice, self.shared = list(tensors), leaders, advice, dict[str, str]()
        device = next(iter(tensors.values())).device
        sums = torch.stack([device_checksum(tensor).to(device) for tensor in tensors.values()])
        self._sums, module = sums.to("cpu", non_blocking=True), torch.get_device_module(device)
        self._copied = module.Event()
        self._copied.record(module.current_stream(device))

    def details(self) -> list[CallDetail]:
        if not self._copied.query():  # only if the host is a whole step ahead, and then the device has work enough
            self._copied.synchronize()
        return [
            CallDetail(f"the values of {name!r} in the latest step", f"checksum {total & 0xFFFFFFFF:08x}", *checked)
            for name, total in zip(self.names, (each ^ each >> 32 for each in self._sums.tolist()))
            for checked in [(self.shared[name], None) if name in self.shared else (self.advice, self.leaders)]
        ]


class Exchange:
    """One round of headers. `leaders` has the first rank of each rank's data rank; `sizes` go unchecked."""

    def __init__(
        self,
        peers: Peers,
        header: CallHeader,
        details: Callable[[], Iterable[CallDetail]],
        leaders: Leaders = None,
        sizes: Sequence[int] = (),
    ) -> None:
        self.peers, self._details, self._sizes, self._leaders = peers, details, sizes, leaders
        late, peers.late = peers.late, None
        self._late: list[CallDetail] = late.details() if late else []
        self._late_leaders = late.leaders if late else leaders
        sums = [[each.value for each in self._late if (each.leaders is None) is shared] for shared in (True, False)]
        self._pending: Any = peers.post([peers.failures, *map(digest, sums), *header, *sizes[: WORDS - _SIZES]])
        self._error: ExecutionError | None = None
        self._everyones: list[list[int]] = []

    def check(self) -> None:
        """Waits for the others' headers. If they differ, all ranks raise."""
        if self._pending:
            pending, self._pending = self._pending, None
            try:
                self._rows = rows = pending()
                if (rows[:, :_SEED] != rows[0, :_SEED]).any() and (rows[:, :_SEED] != self._expected(rows)).any():
                    failures = rows[:, _FAILURES].tolist()
                    self.peers.failures = max(failures) + (len(set(failures)) > 1)
                    raise ExecutionError(self._explain(failures))
            except ExecutionError as error:
                self._error = error
        if self._error:
            raise self._error

    def _expected(self, rows: np.ndarray) -> np.ndarray:
        expected = np.tile(rows[0, :_SEED], (len(rows), 1))
        for word, leaders in ((_OWN, self._leaders), (_LATE_OWN, self._late_leaders)):
            expected[:, word] = rows[leaders or 0, word]
        return expected

    def seed(self, rank: int = 0) -> int:
        self.check()
        return int(self._rows[rank, _SEED])

    def sizes(self) -> list[list[int]]:
        """Every rank's sizes. Ranks that agree on the call have equally many."""
        self.check()
        if not self._everyones:
            starts = range(WORDS - _SIZES, len(self._sizes), WORDS)
            pages = [self.peers.post(self._sizes[start : start + WORDS])() for start in starts]
            self._everyones = np.hstack([self._rows[:, _SIZES:], *pages]).tolist()
        return self._everyones

    def _explain(self, failures: list[int]) -> str:
        if len(set(failures)) > 1:
            return f"Rank {failures.index(max(failures))} failed in the call before this one. See its output."
        mine = {detail.subject: detail for detail in (*self._late, *self._details())}
        everyones = self.peers.objects(mine)
        for subject, (_, _, advice, leaders) in {s: said for each in everyones for s, said in each.items()}.items():
            values = [each[subject].value if subject in each else "absent" for each in everyones]
            for rank, value in enumerate(values):
                if value != values[first := leaders[rank] if leaders else 0]:
                    return (
                        f"The ranks disagree on {subject}: {values[first]} on rank {first}, {value} on rank {rank}. "
                        f"{advice or SAME_CALLS}"
                    )
        return f"The ranks disagree. {SAME_CALLS}"


def meet(peers: Peers, call: str) -> None:
    """Raises on all ranks unless all have come for the same thing."""
    Exchange(peers, CallHeader(digest(call)), lambda: [CallDetail("the call", call)]).check()


class CheckedCommunicator:
    """A communicator that is not used before its exchange is checked."""

    def __init__(self, communicator: Any, exchange: Exchange) -> None:
        self.rank, self._communicator, self._exchange = communicator.rank, communicator, exchange

    def __getattr__(self, name: str) -> Any:
        self._exchange.check()
        return vars(self).setdefault(name, getattr(self._communicator, name))
