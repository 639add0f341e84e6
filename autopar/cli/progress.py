"""What a command shows while it works. Results go to standard output, and progress to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple


class Status(NamedTuple):
    """What is being done now."""

    text: str


class Line(NamedTuple):
    """A result."""

    text: str


Event = Status | Line


@contextlib.contextmanager
def progress(logged: bool = False) -> Iterator[Callable[[Event], None]]:
    """On a terminal the status is a spinner. Elsewhere it is a line if `logged`, and otherwise nothing."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    live = sys.stderr.isatty() and os.environ.get("AUTOPAR_PROGRESS") != "0"
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    spinner = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty())
    task = spinner.add_task("Starting")

    def show(event: Event) -> None:
        nonlocal logged
        if isinstance(event, Line):
            print(event.text, flush=True)
            logged = False  # From here on the results show the progress.
        elif live:
            spinner.update(task, description=event.text)
        elif logged:
            print(f"{event.text}...", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        if live:
            stack.enter_context(spinner)
            # The planner would write its own progress over the spinner's line.
            os.environ["AUTOPAR_PROGRESS"] = "0"
            stack.callback(os.environ.pop, "AUTOPAR_PROGRESS")
        yield show


def follow(events: Generator[Event, None, None]) -> None:
    with contextlib.closing(events), progress(logged=True) as show:
        for event in events:
            show(event)
