"""Makes one instruction, with a nested program, of each branch and each loop. Later passes see only that.

A branch is a run of instructions with one guard. A loop's body is what depends on the values that enter it, so what is
the same on every trip (reading, casting or gathering a weight) stays outside, and a partial sum leaves it unreduced.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from autopar.errors import PlanError
from autopar.ir.graph import Value
from autopar.ir.instructions import Compute, Instruction, Nested
from autopar.ir.layout import REPLICATED
from autopar.ir.program import Local, Query, Section
from autopar.passes.lowered import Lowered
from autopar.passes.partition.bodies import Body, Branch, LoopBody, bound
from autopar.rules.control_flow import ENTRIES, EXITS, MARKS, carried, carry, element, stacked, total


def outline(lowered: Lowered, guards: Mapping[Instruction, Local]) -> None:
    """`guards` gives each instruction of a branch the value that says whether it runs."""
    outliner = _Outliner(lowered)
    for instruction, guard in guards.items():
        outliner.users[guard].append(instruction)
    for run in _branches(lowered.instructions, guards):
        outliner.branch(run, guards[run[0]])
    loops = defaultdict(list)
    for instruction in lowered.instructions:
        if _is_mark(instruction):
            loops[instruction.args[-3]].append(instruction)
    for number in sorted(loops, reverse=True):  # inner loops first
        outliner.loop(loops[number])
    lowered.instructions = outliner.ordered(outliner.order)


def _is_mark(instruction: Instruction) -> TypeGuard[Compute]:
    return isinstance(instruction, Compute) and instruction.target in MARKS


def _branches(instructions: list[Instruction], guards: Mapping[Instruction, Local]) -> list[list[Instruction]]:
    """A run goes on past what does not need its results. It never reaches into or out of a loop."""
    runs: list[list[Instruction]] = []
    current: Any = None
    made: set[Local] = set()
    for instruction in instructions:
        if instruction in guards:
            producer = instruction.results[0].value.producer
            key = (guards[instruction], instruction.place, producer and producer.loops)
            if key != current:
                runs.append([])
                current, made = key, set()
            runs[-1].append(instruction)
            made.update(instruction.results)
        elif _is_mark(instruction) or (instruction.results and not made.isdisjoint(instruction.operands)):
            current = None
    return runs


class _Outliner:
    def __init__(self, lowered: Lowered) -> None:
        self.graph, self.users = lowered.context.graph, lowered.users()
        self.replicated = (REPLICATED,) * len(lowered.context.axes)
        self.order = {instruction: index for index, instruction in enumerate(lowered.instructions)}

    def replace(self, members: list[Instruction], body: Body, operands: list[Any], results: list[Local]) -> None:
        last, program = max(members, key=self.order.__getitem__), Query(bound, (body,), positional=True)
        nested = Nested(program, operands, slots=tuple(range(len(results)))).at(last.place, last.op, results)
        self.order[nested] = self.order[last]
        for member in members:
            del self.order[member]
        for operand in nested.operands:
            self.users[operand].append(nested)

    def branch(self, run: list[Instruction], guard: Local) -> None:
        members, made = set(run), [local for instruction in run for local in instruction.results]
        arguments = _outside(run, made)
        results = [local for local in made if not members.issuperset(self.users[local])]
        self.replace(run, Branch("branch", run, arguments, results, self.graph), [guard, *arguments], results)

    def loop(self, marks: list[Compute]) -> None:
        inside: set[Instruction] = set()
        pending: list[Instruction] = [mark for mark in marks if mark.target in ENTRIES]
        while pending:
            for user in (user for result in pending.pop().results for user in self.users[result]):
                if user in self.order and user not in inside and user not in marks:
                    inside.add(user)
                    pending.append(user)
        ends = [[mark for mark in marks if mark.args[-2] is reverse] for reverse in (False, True)]
        bodies = [
            self.ordered(each for each in inside if each.place.section is section)
            for section in (Section.FORWARD, Section.BACKWARD)
        ]
        made = {x for each in (*(end for end in ends[0] if end.target not in EXITS), *bodies[0]) for x in each.results}
        saved = [local for local in _outside([*bodies[1], *ends[1]], []) if local in made]
        tape = Local(Value("tape", (), None), (), self.replicated, None)
        if ends[0]:
            self.one_way(ends[0], bodies[0], None, saved, tape)
        if ends[1]:
            self.one_way(ends[1], bodies[1], tape if ends[0] else None, saved, tape.laid_out(self.replicated))

    def one_way(
        self, marks: list[Compute], body: list[Instruction], read: Local | None, saved: list[Local], tape: Local
    ) -> None:
        carries, elements, lasts, stacks, totals = (
            [mark for mark in marks if mark.target is kind] for kind in (carry, element, carried, stacked, total)
        )
        carries.sort(key=lambda mark: mark.args[1])
        lasts.sort(key=lambda mark: mark.args[1].producer.args[1])
        number, reverse, trips = marks[0].args[-3:]
        entries, exits = [*carries, *elements], [*lasts, *stacks, *totals]
        arguments = [*(mark.results[0] for mark in entries), *(saved if reverse else [])]
        results = [*(mark.args[0] for mark in exits), *([] if reverse else saved)]
        known = [*arguments, *(local for instruction in body for local in instruction.results)]
        captured = _outside([*body, *exits], known)
        counts = len(carries), len(elements), len(stacks), len(totals)
        loop = LoopBody(f"loop_{number}", body, [*arguments, *captured], results, self.graph, trips, reverse, *counts)
        operands = [*(mark.args[0] for mark in entries), read, *captured]
        self.replace([*marks, *body], loop, operands, [*(mark.results[0] for mark in exits), tape])

    def ordered(self, instructions: Iterable[Instruction]) -> list[Instruction]:
        """In their first order, except that each waits for its operands."""
        at = {self.order[instruction]: instruction for instruction in instructions}
        waits = {each: {x for x in each.operands if x.producer and self._among(x.producer, at)} for each in at.values()}
        ready, result = sorted(index for index, each in at.items() if not waits[each]), []
        while ready:
            result.append(at[heapq.heappop(ready)])
            for local in result[-1].results:
                for user in self.users[local]:
                    if local in waits.get(user, ()):
                        waits[user].remove(local)
                        if not waits[user]:
                            heapq.heappush(ready, self.order[user])
        if stuck := next((each.op for each in at.values() if waits[each] and each.op), None):
            raise PlanError(f"The loop around {stuck.where} needs its own result. Move hooks out of its body.")
        return result

    def _among(self, instruction: Instruction, at: Mapping[int, Instruction]) -> bool:
        return at.get(self.order.get(instruction, -1)) is instruction


def _outside(instructions: list[Instruction], known: list[Local]) -> list[Local]:
    """What the instructions read, other than `known`."""
    inside = set(known)
    return list({x: None for instruction in instructions for x in instruction.operands if x not in inside})
