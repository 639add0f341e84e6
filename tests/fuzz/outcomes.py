"""Runs a program's source and says how it ended; shrinks one that failed."""

import re
import runpy
import signal
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import autopar
from tests.fuzz.compare import UnfitProgram, WrongResult

MATCH, REFUSED, UNFIT, WRONG, INTERNAL = "match", "refused", "unfit", "wrong result", "internal error"
_MOST_SECONDS = 120
_KEPT = ("def ", "super", "return", "torch.manual_seed", "Model", "train", "autopar.")  # by shrinking


class Outcome(NamedTuple):
    kind: str
    reason: str = ""  # alike for programs that end alike
    detail: str = ""

    @property
    def failed(self):
        return self.kind in (WRONG, INTERNAL)


def run(source, on_match=lambda: None):
    """From a file, as autopar quotes the user's lines. `on_match` is called while the compiled model is alive."""
    with tempfile.TemporaryDirectory() as folder, _time_limit():
        path = Path(folder, "program.py")
        path.write_text(source)
        try:
            variables = runpy.run_path(str(path), run_name="program")
        except Exception as error:
            return _classify(error)
        on_match()
        del variables
    return Outcome(MATCH)


def _classify(error):
    if isinstance(error, UnfitProgram):
        return Outcome(UNFIT, str(error), repr(error.__cause__))
    if isinstance(error, WrongResult):
        return Outcome(WRONG, "", str(error))
    root = error
    while isinstance(root, autopar.Error) and root.__cause__:
        root = root.__cause__
    # These programs are the same on all ranks and check nothing, so a step that fails is never their fault.
    if isinstance(root, autopar.Error) and not isinstance(error, autopar.errors.ExecutionError):
        return Outcome(REFUSED, _reason(root), str(error))
    return Outcome(INTERNAL, _reason(root), f"{error}\n{''.join(traceback.format_tb(root.__traceback__, -8))}")


def _reason(error):
    """The place that raised, since a message has names and sizes in it."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" in {x.name} ({Path(x.filename).name})" for x in frames if re.search("/(autopar|passes)/", x.filename)]
    return type(error).__name__ + "".join(places[-1:])


@contextmanager
def _time_limit():
    def expire(*_):
        raise TimeoutError(f"The program did not end in {_MOST_SECONDS} s.")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(_MOST_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def shrink(source, outcome):
    """Drops lines, and replaces statements by one of their operands, as long as the program fails alike."""
    lines, shrunk = source.splitlines(), True
    while shrunk:
        shrunk = False
        for index in reversed(range(len(lines))):
            for simpler in _simpler(lines[index]):
                trial = [*lines[:index], *simpler, *lines[index + 1 :]]
                if (found := run("\n".join(trial)))[:2] == outcome[:2]:
                    lines, outcome, shrunk = trial, found, True
                    break
    return "\n".join(lines) + "\n", outcome


def _simpler(line):
    if not line.startswith(" ") or line.strip().startswith(_KEPT):
        return
    yield []
    if assignment := re.fullmatch(r"( +[vt]\d+ = )(.*\W.*)", line):
        yield from ([assignment[1] + name] for name in dict.fromkeys(re.findall(r"\b(?:v\d+|x)\b", assignment[2])))
