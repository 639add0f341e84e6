"""Keeps saves and loads of one folder from harming each other, across threads, processes and jobs.

Savers take turns. A loader makes nobody wait: it marks the checkpoint that it reads, and saves then leave that one's
files in place. Both are the operating system's file locks, which end with the process that holds them.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from autopar.checkpoint.ranks import Ranks
from autopar.errors import CheckpointError

LONGEST_WAIT = 600.0  # seconds, for another save to end
_POLL = 0.1


@contextmanager
def sole_writer(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Creates the folder, and has rank 0 hold its lock. All ranks enter together."""
    # A singleton lets the thread that holds it in again, as when a signal handler saves in the middle of a save.
    lock = ranks.each(lambda: FileLock(folder.resolve() / ".lock", is_singleton=True))
    deadline, held = time.monotonic() + LONGEST_WAIT, False

    def acquire() -> bool:
        nonlocal held
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire(_POLL)
            held = True
        if not held and time.monotonic() > deadline:
            raise CheckpointError(
                f"another save has kept the folder locked for {LONGEST_WAIT:g} s. End that job, or use another folder."
            )
        return held

    try:
        while not ranks.first(acquire):  # in short rounds, so that the other ranks do not give up on rank 0
            pass
        yield
    finally:
        if held:
            lock.release()


def mark_in_use(file: BinaryIO) -> None:
    """Until the file is closed, `remove_unless_in_use` leaves it."""
    with suppress(OSError):  # Without file locks, a load beside a save may find a file missing, and raises.
        fcntl.flock(file, fcntl.LOCK_SH)


def remove_unless_in_use(path: Path) -> bool:
    """Says whether the file is gone."""
    # NFS gives an exclusive lock only on a file that is open for writing.
    with suppress(FileNotFoundError), path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                return False
        path.unlink()
    return True
