"""The stage cut: makes each program stand alone.

A value needed by a later program of its own stage is stashed. One needed on another stage travels in the messages
between neighbours, forward and then back, through any stages in between:

    F0 -> F1 -> F2
    |     |     |       stashed
    B0 <- B1 <- B2
"""

from collections import defaultdict
from dataclasses import replace

from autopar.errors import PlanError
from autopar.ir.instructions import Instruction, Received, Restore, Send, Stash
from autopar.ir.program import EVERYWHERE, LOOP, Local, Place, Section
from autopar.passes.lowered import Lowered

F, B = Section.FORWARD, Section.BACKWARD


def stage_cut(lowered: Lowered) -> None:
    programs, stages = defaultdict(list, lowered.programs()), len(lowered.context.state.stage_ranks)
    received: dict[Place, dict[Local, None]] = defaultdict(dict)
    stashed: dict[Place, dict[Local, None]] = defaultdict(dict)
    restored: dict[Place, dict[Local, None]] = defaultdict(dict)
    for instruction in lowered.instructions:
        for local in instruction.operands:
            assert local.producer is not None
            here, there = local.producer.place, instruction.place
            if here == there or (here.section == there.section and here.stage == EVERYWHERE):
                continue
            while here != there:
                step = _towards(here, there)
                if step.stage == here.stage or step.section not in LOOP:
                    stashed[here][local] = restored[step][local] = None
                elif lowered.context.graph.data_sized(local.value):
                    raise PlanError(
                        f"A value of {instruction.op.where if instruction.op else 'the model'} has a size that depends "
                        "on data, and cannot cross a pipeline cut. Pin what makes it and what uses it to one stage."
                    )
                else:
                    received[step][local] = None
                here = step
    for stage in range(stages):
        lowered.messages |= {Place(section, stage): list(received[Place(section, stage)]) for section in (F, B)}
    keys = {local: f"{local.value.name}#{n}" for n, local in enumerate(x for xs in stashed.values() for x in xs)}
    lowered.instructions = []
    for place in sorted({*programs, *received, *stashed, *restored}):
        following = Place(place.section, place.stage + (1 if place.section is F else -1))
        sent = lowered.messages.get(following, [])
        program = programs[place] + ([Send(sent, place=place)] if sent else [])
        later = restored[Place(Section.WEIGHT, place.stage)] if place.section is B else {}
        arrivals: dict[Local, Instruction] = {x: Restore(keys[x], x not in later) for x in restored[place]}
        arrivals |= {local: Received(index) for index, local in enumerate(lowered.messages.get(place, []))}
        program += [Stash(keys[local], local, place=place) for local in stashed[place]]
        lowered.instructions += _standing_alone(program, arrivals)


def _towards(here: Place, there: Place) -> Place:
    if here.section not in LOOP or here.stage == there.stage:
        return there
    if here.section is F:
        return Place(F, here.stage + 1) if here.stage < there.stage else Place(B, here.stage)
    return Place(B, here.stage - 1)


def _standing_alone(program: list[Instruction], arrivals: dict[Local, Instruction]) -> list[Instruction]:
    """Takes each value from outside just before its first use, so that nothing else holds it after its last."""
    own: dict[Local, Local] = {}
    result = []
    for instruction in program:
        outside = [local for local in instruction.operands if local in arrivals]
        for local in outside:
            if local not in own:
                own[local] = replace(local)
                result.append(arrivals[local].at(instruction.place, instruction.op, [own[local]]))
        if outside:
            instruction.rewire(lambda local: own.get(local, local))
        result.append(instruction)
    return result
