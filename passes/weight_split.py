"""Splits each stage's backward pass for the zero-bubble schedules: what no earlier stage waits for can run later."""

from autopar.ir.program import Local, Section
from autopar.passes.lowered import Lowered


def weight_split(lowered: Lowered) -> None:
    if not lowered.settings.split_backward:
        return
    urgent: set[Local] = set()
    for instruction in reversed(lowered.instructions):
        section, stage = instruction.place
        if section is not Section.BACKWARD:
            continue
        if urgent.isdisjoint(instruction.results):
            instruction.place = instruction.place._replace(section=Section.WEIGHT)
            urgent.update(x for x in instruction.operands if x.producer and x.producer.place.stage != stage)
        else:
            urgent.update(instruction.operands)
