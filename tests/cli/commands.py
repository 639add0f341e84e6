"""Runs a command line in this process."""

import contextlib
import io
import shlex
from pathlib import Path
from typing import NamedTuple

from autopar.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = shlex.quote(f"{EXAMPLES}/transformer.py:build") + " --batch 4 --seq 6 --set width=16 --set vocabulary=32"
TOYS = shlex.quote(str(Path(__file__).with_name("toys.py")))
MEGATRON = "--search none --shard *.qkv.weight=tp,- --shard *.out.weight=-,tp --shard *.up.weight=tp,- "
MEGATRON += "--shard *.down.weight=-,tp"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def attempt(line):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def autopar(line):
    """The output of a command that must succeed."""
    status, out, err = attempt(line)
    assert status == 0, err
    return out


def refusal(line):
    """The one message of a command that must fail."""
    status, _, err = attempt(line)
    assert status == 1 and err.count("error: ") == 1 and "Traceback" not in err, err
    return err[err.index("error: ") :]
