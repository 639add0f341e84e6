"""What tracing `cond`, `while_loop` and `scan` needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def control_flow() -> Iterator[None]:
    yield
