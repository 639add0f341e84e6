"""Recomputation: the backward pass makes a region's values again, from those that cross its boundary.

A region is a module that `Strategy.recompute` names, each block if that is True, or a call of torch's `checkpoint`.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache

from autopar.passes.lowered import Lowered

from autopar.completion.pins import enclosing, matching
from autopar.completion.stages import block_of
from autopar.ir.program import Instruction, Local, Section
from autopar.rules.registry import is_opaque


def recompute(lowered: Lowered) -> None:
    regions = _regions(lowered)
    if not regions:
        return
    order = {instruction: index for index, instruction in enumerate(lowered.instructions)}
    saved = {
        operand
        for instruction in lowered.instructions
        if instruction.place.section is Section.FORWARD
        for operand in instruction.operands
        if regions.get(operand.producer) != regions.get(instruction) and not _is_read(lowered, operand)  # type: ignore[arg-type]
    }
    again: dict[tuple[Local, int], Local] = {}
    instructions: list[Instruction] = []
    for instruction in lowered.instructions:
        place = instruction.place
        if place.section is Section.BACKWARD:
            missing, pending = set(), list(instruction.operands)
            while pending:
                local = pending.pop()
                made = local.producer
                if made is None or made in missing or local in saved or (local, place.stage) in again:
                    continue
                if made.place == (Section.FORWARD, place.stage) and (made in regions or _is_read(lowered, local)):
                    missing.add(made)
                    pending += made.operands
            for made in sorted(missing, key=order.__getitem__):
                copy = replace(made, results=[replace(result) for result in made.results], place=place)
                again.update({(old, place.stage): new for old, new in zip(made.results, copy.results)})
                copy.rewire(lambda local: again.get((local, place.stage), local))  # noqa: B023
                instructions.append(copy)
            instruction.rewire(lambda local: again.get((local, place.stage), local))  # noqa: B023
        instructions.append(instruction)
    lowered.instructions = instructions


def _is_read(lowered: Lowered, local: Local) -> bool:
    return local.value in lowered.context.weights and local.layout == lowered.context.layout(local.value)


def _regions(lowered: Lowered) -> dict[Instruction, Hashable]:
    wanted, modules = lowered.settings.recompute, lowered.context.graph.modules
    named = (
        set() if isinstance(wanted, bool) else {name for glob in wanted for name in matching(glob, modules, "module")}
    )

    @cache
    def region(module: str) -> str | None:
        if wanted is True:
            return block_of(module)
        return next((name for name in enclosing(module) if name in named), None)

    regions: dict[Instruction, Hashable] = {}
    for instruction in lowered.instructions:
        if instruction.place.section is Section.FORWARD and (op := instruction.op) and instruction.results:
            if instruction.rule is None and is_opaque(instruction.target):
                continue  # Nothing says that a second call would give the same result.
            found = region(op.module)
            if found is not None or op.checkpoint:
                regions[instruction] = op.checkpoint if found is None else found
    return regions
