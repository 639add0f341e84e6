"""Keeps a CPU rank's freed memory for its next step, as CUDA's caching allocator does on a GPU.

By default glibc hands a step's activations back to the system, and the next step takes them again one page fault at a
time. The setting is the process's. Either of glibc's own environment variables for it takes precedence.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_MOST_KEPT = 1 << 30
_LARGEST_KEPT = 1 << 25  # glibc's own limit


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc" and not {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & set(os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
        mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
