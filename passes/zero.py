"""Groups the parameters for gathering, and under ZeRO-3 gives each gathered copy its lifetime.

A group is gathered while the one before it is in use, and dropped after its last read. The forward pass keeps its
last groups if the backward pass begins with them, where nothing could hide a second gather.
"""

import itertools
from collections import defaultdict
from typing import Any

from autopar.ir.instructions import Instruction, ReadParameter, Reshard, Unshard
from autopar.ir.program import Place, Section
from autopar.passes.lowered import GATHERS_IN_FLIGHT, Group, Lowered, batched

FORWARD, BACKWARD = Place(Section.FORWARD, 0), Place(Section.BACKWARD, 0)


def zero(lowered: Lowered) -> None:
    context, programs = lowered.context, lowered.programs()
    kinds: dict[int, dict[Any, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    seen = set()
    for instruction in lowered.instructions:
        if isinstance(instruction, ReadParameter):
            name, stage = instruction.name, instruction.place.stage
            rank, (local,) = context.state.stage_ranks[stage], instruction.results
            if (rank, name) not in seen:
                seen.add((rank, name))
                stored = context.state.storage[name].layout
                gathered = tuple(axis for axis in reversed(range(len(stored))) if stored[axis] != local.layout[axis])
                kinds[rank][local.dtype, gathered, stage][name] = lowered.nbytes(local)
    for rank, found in kinds.items():
        total = sum(size for sizes in found.values() for size in sizes.values())
        lowered.groups[rank] = [Group(run, *kind) for kind, sizes in found.items() for run in batched(sizes, total)]
    if lowered.gathers_in_programs:
        groups = {name: index for index, group in enumerate(lowered.groups.get(0, [])) for name in group.names}
        bracketed = {place: _bracketed(programs[place], groups) for place in sorted(programs)}
        if lowered.settings.alternates and FORWARD in bracketed and BACKWARD in bracketed:
            _keep_over_the_turn(bracketed[FORWARD], bracketed[BACKWARD])
        lowered.instructions = [each for program in bracketed.values() for each in program]


def _keep_over_the_turn(forward: list[Instruction], backward: list[Instruction]) -> None:
    last = [each for each in forward if isinstance(each, Reshard)][-GATHERS_IN_FLIGHT:]
    first = [each for each in backward if isinstance(each, Unshard)][:GATHERS_IN_FLIGHT]
    for drop, gather in itertools.product(last, first):
        if drop.group == gather.group:
            forward.remove(drop)
            backward.remove(gather)


def _bracketed(program: list[Instruction], groups: dict[str, int]) -> list[Instruction]:
    reads: dict[Instruction, int] = {each: groups[each.name] for each in program if isinstance(each, ReadParameter)}
    last = {group: instruction for instruction, group in reads.items()}
    upcoming, started, result = list(last), set[int](), list[Instruction]()
    for instruction in program:
        group = reads.get(instruction)
        if group is not None and group not in started:
            started.add(group)
            ahead = upcoming[len(started) - 1 if len(started) == 1 else len(started) : len(started) + 1]
            result += [Unshard(each).at(instruction.place, instruction.op) for each in ahead]
        result.append(instruction)
        if group is not None and last[group] is instruction:
            result.append(Reshard(group).at(instruction.place, instruction.op))
    return result
