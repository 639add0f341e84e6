"""Drops the instructions whose results nothing uses."""

from collections.abc import Iterable

from autopar.ir.instructions import Instruction
from autopar.ir.program import Local
from autopar.passes.lowered import Lowered


def prune(lowered: Lowered) -> None:
    lowered.instructions = pruned(lowered.instructions)


def pruned(instructions: list[Instruction], needed: Iterable[Local] = ()) -> list[Instruction]:
    used, kept = set(needed), []
    for instruction in reversed(instructions):
        if not instruction.results or not used.isdisjoint(instruction.results):
            used.update(instruction.operands)
            kept.append(instruction)
    return kept[::-1]
