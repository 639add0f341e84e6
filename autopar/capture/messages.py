"""Tells text that is only a message from text that the model goes on to use. A trace has no data to put in either.

print(f"loss {loss.item():.3f}")        # a message: no result depends on what it says
self.heads[str(task.item())]            # used
"""

import builtins
import dis
import inspect
import itertools
import logging
import os
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from autopar.capture import patches
from autopar.capture.control_flow.assertions import raising_offsets
from autopar.capture.guards.tables import is_standard, is_users

_PASSING_ON = (patches.__file__, torch.__file__, os.path.join(os.path.dirname(__file__), "stand_ins.py"))
_FORMATS = ("FORMAT_", "CONVERT_VALUE")
_HANDS_BACK = ("RETURN", "YIELD", "LIST_APPEND", "SET_ADD", "MAP_ADD")


def is_used_by_model(frame: types.FrameType | None) -> bool:
    """Whether the text that `frame` is making reaches the user's code, other than to be printed, logged or raised."""
    reached = False
    while frame and (file := frame.f_code.co_filename) != logging.__file__:
        if is_users(file):
            reached, instructions = True, list(dis.get_instructions(frame.f_code))
            now = max(index for index, each in enumerate(instructions) if each.offset <= frame.f_lasti)
            if instructions[now].offset in raising_offsets(instructions):
                return False
            if any(map(_takes_messages, _bare_call(frame, instructions, now))):
                return False
            ends = (
                each.opname for each in instructions[now:] if each.opname.startswith(("STORE", "POP", *_HANDS_BACK))
            )
            if not next(ends, "").startswith(_HANDS_BACK):
                return True
        elif not is_standard(file) and file not in _PASSING_ON:
            return reached
        frame = frame.f_back
    return False


def goes_straight_to_message(frame: types.FrameType) -> bool:
    """Whether `frame` is in an f-string that is itself an argument of a print, a logger's call or a check."""
    instructions = list(dis.get_instructions(frame.f_code))
    now = max(index for index, each in enumerate(instructions) if each.offset <= frame.f_lasti)
    if not instructions[now].opname.startswith(_FORMATS):
        return False
    statement = list(itertools.takewhile(lambda each: each.opname != "POP_TOP", instructions[now:]))
    built = next((index for index, each in enumerate(statement) if each.opname == "BUILD_STRING"), 0)
    # Whatever else begins no later than the string, as `table[f"..."]` does, takes it as an operand.
    around = [each for each in statement[built + 1 : -1] if _start(each) <= _start(statement[built])]
    is_argument = all(
        each.opname in ("PRECALL", "KW_NAMES") and _start(each) == _start(statement[-1]) for each in around
    )
    return is_argument and any(map(_takes_messages, _bare_call(frame, instructions, now)))


def _bare_call(frame: types.FrameType, instructions: list[Any], now: int) -> Iterator[Any]:
    """If instruction `now` is part of a statement `a.b.c(...)`, the objects `a`, `a.b` and `a.b.c`."""
    end = next((index for index in range(now, len(instructions)) if instructions[index].opname == "POP_TOP"), 0)
    call = instructions[end - 1]
    if not end or not call.opname.startswith("CALL") or not _start(call) <= _start(instructions[now]):
        return
    value = None
    for each in instructions[:now]:
        if _start(each) == _start(call) and each.opname.startswith("LOAD") and isinstance(each.argval, str):
            if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                value = inspect.getattr_static(value, each.argval, None)
            else:
                value = {**vars(builtins), **frame.f_globals, **frame.f_locals}.get(each.argval)
            yield value


def _start(instruction: Any) -> tuple[int, int]:
    return instruction.positions.lineno or 0, instruction.positions.col_offset or 0


def _takes_messages(value: Any) -> bool:
    if isinstance(value, types.FunctionType):  # logging.info, or torch's checks and the wrappers around them
        checks = (name for name in value.__code__.co_names if name.startswith(("_check", "_assert")))
        return value.__module__ == "logging" or any(name in vars(torch) for name in checks)
    loggers = logging.Logger, logging.LoggerAdapter
    return value is print or value is warnings.warn or issubclass(type(value), loggers)
