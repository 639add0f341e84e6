"""A branch on data that does nothing but raise is a check, and becomes an op that fails when the step runs.

if labels.max() >= self.vocabulary:
    raise ValueError("...")
"""

import dis
import itertools
import types

import torch

ASSERTIONS = (torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg)


def raised_text(frame: types.FrameType, start: int) -> str:
    """The end of a message: the exception that is raised from offset `start` on, with "..." for what is computed."""
    path = [each for each in dis.get_instructions(frame.f_code) if each.offset >= start]
    path = list(itertools.takewhile(lambda each: each.opname != "RAISE_VARARGS", path))
    names = [each.argval for each in path if each.opname == "LOAD_GLOBAL" and each.argval.endswith("Error")]
    texts = [each.argval for each in path if each.opname == "LOAD_CONST" and isinstance(each.argval, str)]
    return "".join(f": {part}" for part in (*names[:1], "...".join(texts)) if part) or "."


def check_branch(frame: types.FrameType) -> tuple[bool, int] | None:
    """If the truth value that `frame` asks for is a check: the outcome that passes, and the offset of the other."""
    instructions = list(dis.get_instructions(frame.f_code))
    ahead = [each for each in instructions if each.offset >= frame.f_lasti]
    while ahead and ahead[0].opname in ("TO_BOOL", "EXTENDED_ARG"):
        del ahead[0]
    if not ahead or not (ahead[0].opname.startswith("POP_JUMP") and ahead[0].opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = ahead[0].opname.endswith("TRUE")
    raising = raising_offsets(instructions)
    paths = (jumps_if, ahead[1].offset), (not jumps_if, ahead[0].argval)
    return next((path for path in paths if path[1] in raising), None)


def raising_offsets(instructions: list[dis.Instruction]) -> set[int]:
    """The offsets from which every path goes forward to a `raise`."""
    found: set[int] = set()
    following = -1
    for each in reversed(instructions):
        targets = [each.argval] if each.opcode in dis.hasjrel else []
        targets += [] if each.opname.startswith("JUMP") and "IF" not in each.opname else [following]
        leaves = each.opname.startswith(("RETURN", "YIELD", "RERAISE"))
        if each.opname == "RAISE_VARARGS" or (not leaves and found.issuperset(targets)):
            found.add(each.offset)
        following = each.offset
    return found
