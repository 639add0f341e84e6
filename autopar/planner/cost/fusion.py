"""What Inductor's kernels move, by the rule of `passes/codegen/inductor.py`: a run of fusable ops is one kernel call.

a = x.float(); b = a * a; c = b.mean(); mm(c, w)        one call, which reads x and writes c
"""

from collections.abc import Sequence
from typing import NamedTuple

from autopar.ir.instructions import Aliasing, Instruction
from autopar.ir.program import Local
from autopar.passes.codegen.inductor import fusable, only_views


class Fusion(NamedTuple):
    """Instructions are given by their positions."""

    members: list[int]  # of any kernel
    calls: list[int]  # each kernel's first
    moved: list[tuple[int, Local]]  # each tensor that a kernel reads or writes, with an instruction that does


def fusion(instructions: Sequence[Instruction]) -> Fusion:
    members, calls, moved = list[int](), dict[int, int](), dict[tuple[int, Local], int]()
    bases: dict[Local, Local] = {}
    made: dict[Local, tuple[int, int]] = {}  # the run and the position
    run, place = 0, None
    for index, each in enumerate(instructions):
        run, place = run + (each.place != place), each.place
        operands = [bases.get(x, x) for x in each.operands]
        fuses = fusable(each)
        if each.aliasing is Aliasing.OPERAND and operands and (not fuses or only_views(each)):
            bases.update(dict.fromkeys(each.results, operands[0]))
            continue
        if not fuses and any(made[x][0] == run for x in operands if x in made):
            run += 1
        for operand in operands:
            maker, position = made.get(operand, (None, 0))
            if maker is not None and maker != run:
                moved[maker, operand] = position
            if fuses and maker != run:
                moved.setdefault((run, operand), index)
        if fuses:
            members.append(index)
            calls.setdefault(run, index)
            made.update(dict.fromkeys(each.results, (run, index)))
    return Fusion(members, list(calls.values()), [(index, local) for (_, local), index in moved.items()])
