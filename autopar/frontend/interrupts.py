"""Holds back a first Ctrl-C until a call ends, so that real ranks finish their step and can still save together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

_caught: list[None] = []


def _hold(*_: Any) -> None:
    _caught.append(None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a second one is raised at once


@contextmanager
def _handled(before: Any, meanwhile: Any) -> Iterator[None]:
    """Swaps the handler `before` for `meanwhile`. A handler of the user's own is left alone."""
    several = dist.is_initialized() and dist.get_world_size() > 1
    main = threading.current_thread() is threading.main_thread()
    ours = several and main and signal.getsignal(signal.SIGINT) is before
    if ours:
        signal.signal(signal.SIGINT, meanwhile)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, before)
            if _caught:
                _caught.clear()
                raise KeyboardInterrupt


uninterrupted = _handled(signal.default_int_handler, _hold)  # a decorator
interruptible = _handled(_hold, signal.default_int_handler)  # for a compile within such a call, which may take long
