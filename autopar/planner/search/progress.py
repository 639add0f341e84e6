"""One line on a terminal, for a compile or a search that takes long enough to wonder about.

autopar: compiling program 2: capture (4 s)
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 1.0
_TICK_SECONDS = 0.5
_CLEAR = "\r\x1b[K"


class _Line:
    def __init__(self, title: str) -> None:
        self.title, self.text, self.start, self.shown = title, "", time.monotonic(), False
        self.done = threading.Event()

    def show(self, text: str | None = None) -> None:
        self.text = self.text if text is None else text
        if (seconds := time.monotonic() - self.start) >= QUIET_SECONDS:
            self.shown, words = True, ": ".join(filter(None, ("autopar", self.title, self.text)))
            print(f"{_CLEAR}{words} ({seconds:.0f} s)", end="", file=sys.stderr, flush=True)

    def tick(self) -> None:
        while not self.done.wait(_TICK_SECONDS):
            self.show()


_LINE: ContextVar[_Line | None] = ContextVar("progress", default=None)


def show(text: str) -> None:
    """Says what is being done now, within `showing_progress`."""
    if line := _LINE.get():
        line.show(text)


@contextmanager
def showing_progress(title: str = "") -> Iterator[Callable[[str], None]]:
    """Within another such block, it writes to that one's line."""
    wanted = os.environ.get("RANK", "0") == "0" and os.environ.get("AUTOPAR_PROGRESS") != "0"
    if _LINE.get() or not (wanted and sys.stderr and sys.stderr.isatty()):
        yield show
        return
    token = _LINE.set(line := _Line(title))
    (clock := threading.Thread(target=line.tick, name="autopar-progress", daemon=True)).start()
    try:
        yield show
    finally:
        _LINE.reset(token)
        line.done.set()
        clock.join()
        if line.shown:
            print(_CLEAR, end="", file=sys.stderr, flush=True)
