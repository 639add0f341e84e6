"""One line on a terminal, for a search that takes long enough to wonder about."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.0
_CLEAR = "\r\x1b[K"


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    start, shown = time.monotonic(), False
    visible = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0" and os.environ.get("AUTOPAR_PROGRESS") != "0"

    def show(text: str) -> None:
        nonlocal shown
        if visible and time.monotonic() - start >= QUIET_SECONDS:
            shown = True
            print(f"{_CLEAR}autopar: {text}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown:
            print(_CLEAR, end="", file=sys.stderr, flush=True)
