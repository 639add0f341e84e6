"""Drops the instructions whose results nothing uses."""

from autopar.ir.program import Local
from autopar.passes.lowered import Lowered


def prune(lowered: Lowered) -> None:
    used: set[Local] = set()
    kept = []
    for instruction in reversed(lowered.instructions):
        if not instruction.results or not used.isdisjoint(instruction.results):
            used.update(instruction.operands)
            kept.append(instruction)
    lowered.instructions = kept[::-1]
