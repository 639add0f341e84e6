"""Recomputation: the backward pass makes a region's values again, from those that cross its boundary.

A region is a module that `Strategy.recompute` names, each block if that is True, or a call of torch's `checkpoint`.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from functools import cache, partial

from autopar.completion.pins import enclosing, matching
from autopar.completion.stages import block_of
from autopar.ir.graph import Op
from autopar.ir.instructions import Compute, Instruction
from autopar.ir.program import Local, Section
from autopar.passes.lowered import CHEAP_OPS, Lowered
from autopar.rules.registry import is_opaque

Regions = Callable[[Op], Hashable | None]


def recompute(lowered: Lowered) -> None:
    context = lowered.context

    def is_read(local: Local) -> bool:
        return local.value in context.weights and local.layout == context.layout(local.value)

    regions = regions_of(lowered.settings.recompute, context.graph.modules)
    lowered.instructions = recomputed(lowered.instructions, regions, is_read)


def regions_of(wanted: bool | tuple[str, ...] | None, modules: Sequence[str]) -> Regions:
    """For `Strategy.recompute`, a function from an op to its region, or to None."""
    globs = wanted if isinstance(wanted, tuple) else ()
    named = {name for glob in globs if glob != CHEAP_OPS for name in matching(glob, modules, "module")}

    @cache
    def region(module: str) -> str | None:
        return block_of(module) if wanted is True else next((name for name in enclosing(module) if name in named), None)

    return lambda op: op.checkpoint or None if (found := region(op.module)) is None else found


def recomputed(
    instructions: list[Instruction], region_of: Regions, is_read: Callable[[Local], bool]
) -> list[Instruction]:
    """`is_read` says which tensors are parameters, which the backward pass reads again instead of saving them."""
    forward = [each for each in instructions if each.place.section is Section.FORWARD]
    regions: dict[Instruction | None, Hashable] = {
        each: region
        for each in forward
        if each.op and each.results and (region := region_of(each.op)) is not None and _repeats(each)
    }
    if not regions:
        return instructions
    order = {instruction: index for index, instruction in enumerate(instructions)}
    saved = {
        x for each in forward for x in each.operands if regions.get(x.producer) != regions.get(each) and not is_read(x)
    }

    def is_repeated(stage: int, local: Local) -> bool:
        made = local.producer
        if made is None or made.place != (Section.FORWARD, stage) or local in saved:
            return False
        return made in regions or is_read(local)

    copies: dict[int, dict[Local, Local]] = defaultdict(dict)  # by stage
    result = []
    for instruction in instructions:
        if (place := instruction.place).section is Section.BACKWARD:
            again = copies[place.stage]
            missing = lacking(instruction, again, partial(is_repeated, place.stage))
            result += [made.copied(place, again) for made in sorted(missing, key=order.__getitem__)]
            instruction.rewire(lambda local: again.get(local, local))  # noqa: B023
        result.append(instruction)
    return result


def lacking(reader: Instruction, again: Container[Local], is_repeated: Callable[[Local], bool]) -> set[Instruction]:
    """The forward instructions to repeat for a backward one. `again` has the tensors that are recomputed already."""
    missing, pending = set[Instruction](), list(reader.operands)
    while pending:
        local = pending.pop()
        if (made := local.producer) and made not in missing and local not in again and is_repeated(local):
            missing.add(made)
            pending += made.operands
    return missing


def _repeats(instruction: Instruction) -> bool:
    """Nothing says that a second call of a custom op without a rule would give the same result."""
    if not isinstance(instruction, Compute):
        return True
    return not (instruction.inner or (instruction.rule is None and is_opaque(instruction.target)))
