"""Settings of the operating system on which a CPU rank's speed depends."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_MOST_KEPT = 1 << 30
_LARGEST_KEPT = 1 << 25  # glibc's own limit


def keep_freed_memory() -> None:
    """Keeps freed memory for the next step, as CUDA's caching allocator does on a GPU.

    By default glibc hands a step's activations back to the system, and the next step takes them again one page fault
    at a time. The setting is the process's. Either of glibc's own environment variables for it takes precedence.
    """
    if platform.libc_ver()[0] == "glibc" and not {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & set(os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
        mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads started within do not take a core from a running thread when they wake.

    Gloo's socket thread otherwise displaces the rank while that holds a connection's lock, and then spins on the lock
    for a whole time slice. Where ranks fill the cores, that makes a small collective several times slower.
    """
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
