"""One order for the collectives over data ranks that run different programs, as under `inputs="per_rank"`.

Such programs share nothing but their parameters, so those collectives are ZeRO's gathers and the gradients' reductions.
Each program states its `Agenda`, and all ranks merge the agendas of a call alike:

    with images     gather text, gather vision, gather head, terms of head, ..., terms of vision, terms of text
    without         gather text,                gather head, terms of head, ...,                  terms of text
    joint order     gather text, gather vision, gather head, reduce head,   ..., reduce vision,   reduce text

A rank takes part in every step of the joint order. It drops a gather that it does not need, and adds zeros to a
gradient that it does not make. A parameter that no rank uses is not sent, and gets no gradient.

Under `ep` the tokens' all-to-alls are steps of the order too. No rank can sit one out, so all must have the same.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeVar

from autopar.errors import ExecutionError
from autopar.ir.instructions import Accumulate, Instruction, PlanDispatch, ReadParameter, Reshard, SendTokens
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import Place, Section
from autopar.passes.lowered import Bucket, Group
from autopar.runtime.executable import Executable
from autopar.runtime.executor import COMPUTE


class Exchange(NamedTuple):
    """One all-to-all along `ep`."""

    place: str


Names = tuple[str, ...]
Event = Names | str | Exchange  # parameters that are needed from here on, or the one whose gradient has got a term
Packed = TypeVar("Packed", Group, Bucket)


class Agenda(NamedTuple):
    """What one program needs of the other data ranks."""

    groups: tuple[tuple[Group, ...], ...]  # by pipeline rank
    buckets: tuple[tuple[Bucket, ...], ...]
    events: tuple[Event, ...]  # none in a pipeline
    pairs: tuple[tuple[int, int], ...]  # the pipeline ranks that send each other messages
    exchanges: tuple[str, ...] = ()  # where each is made; in a pipeline, they are followed by the schedule

    @property
    def size(self) -> int:
        read = sum(len(group.names) for groups in self.groups for group in groups)
        return read + sum(len(bucket.names) for buckets in self.buckets for bucket in buckets)

    @staticmethod
    def idle(pipeline_ranks: int) -> "Agenda":
        return Agenda(((),) * pipeline_ranks, ((),) * pipeline_ranks, (), ())


def agenda_of(executable: Executable, forward: bool, backward: bool) -> Agenda:
    """The agenda of a program's forward pass, of its backward pass, or of both."""
    lowered, ranks = executable.lowered, range(executable.context.mesh.size(PIPELINE))
    groups = tuple(tuple(lowered.groups.get(rank, ())) for rank in ranks)
    buckets = tuple(tuple(lowered.buckets.get(rank, ()) if backward else ()) for rank in ranks)
    events = tuple(_events(executable, forward, backward))
    exchanges = tuple(each.place for each in events if isinstance(each, Exchange))
    if len(ranks) > 1:
        events, exchanges = (), exchanges and (*exchanges, str(executable.table))
    return Agenda(groups, buckets, events, tuple(executable.connections[1]), exchanges)


def _events(executable: Executable, forward: bool, backward: bool) -> Iterator[Event]:
    """A program may put a term off until its next `Reshard`, so the term counts from there."""
    held, terms = set[str](), list[str]()
    for part in filter(None, (executable.preview if forward else None, executable)):
        groups = [group.names for each in part.lowered.groups.values() for group in each]
        group_of = {name: names for names in groups for name in names}
        for program in _programs(part, forward, backward):
            for each in program:
                if isinstance(each, ReadParameter) and each.name not in held:
                    yield (needed := tuple(name for name in group_of[each.name] if name not in held))
                    held.update(needed)
                elif isinstance(each, PlanDispatch | SendTokens):
                    yield Exchange(f"{each.op and each.op.where} ({each.method}, {each.operands[0].dtype})")
                elif isinstance(each, Accumulate):
                    terms.append(each.name)
                elif isinstance(each, Reshard):
                    held.difference_update(groups[each.group])
                    yield from terms
                    terms.clear()
            yield from terms
            terms.clear()


def _programs(executable: Executable, forward: bool, backward: bool) -> Iterator[list[Instruction]]:
    programs, actions = executable.lowered.programs(), (action for row in executable.schedule.rows for action in row)
    places = [Place(section, action.stage) for action in actions for section in COMPUTE.get(action.kind, ())]
    for place in (*places, Place(Section.FINISH, 0)):
        if forward if place.section is Section.FORWARD else backward:
            yield programs.get(place, [])


class Gather(NamedTuple):
    group: int
    wanted: tuple[Names, ...]  # by agenda


class Reduce(NamedTuple):
    bucket: int
    terms: tuple[int, ...]  # by agenda, how many the bucket must have had by now
    last: bool


class JointOrder(NamedTuple):
    groups: list[list[Group]]  # by pipeline rank
    buckets: list[list[Bucket]]
    steps: list[Gather | Reduce | Exchange]  # of one pipeline rank


def merge(agendas: Sequence[Agenda], position: int) -> JointOrder:
    """The joint order at one position of the pipeline. The first agenda's groups and buckets stay as they are."""
    _check_exchanges(agendas)
    groups = [_union(each) for each in zip(*(agenda.groups for agenda in agendas))]
    buckets = [_union(each) for each in zip(*(agenda.buckets for agenda in agendas))]
    if len(groups) == 1:
        return JointOrder(groups, buckets, list(_interleaved(agendas, groups[0], buckets[0])))
    # Pipelines with different schedules could wait for each other in a circle, if they did so between their messages.
    needed = [{name for group in agenda.groups[position] for name in group.names} for agenda in agendas]
    gathers = [
        Gather(index, tuple(tuple(name for name in group.names if name in own) for own in needed))
        for index, group in enumerate(groups[position])
    ]
    reductions = [Reduce(index, (0,) * len(agendas), True) for index in range(len(buckets[position]))]
    return JointOrder(groups, buckets, [*gathers, *reductions])


def _check_exchanges(agendas: Sequence[Agenda]) -> None:
    for other in (agenda.exchanges for agenda in agendas if agenda.exchanges != agendas[0].exchanges):
        pairs = zip_longest(agendas[0].exchanges, other, fillvalue="none")
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        raise ExecutionError(
            "Under ep, all data ranks must run the same layers of experts, in equally many micro-batches. But where "
            f"one runs {first}, another runs {second}. Give every rank such a call, with at least two samples; or name "
            "that mesh dimension dp, and shard the experts with Strategy(zero=3)."
        )


def _union(lists: Iterable[Sequence[Packed]]) -> list[Packed]:
    """Each parameter in the first group or bucket that has it."""
    found, seen = [], set[str]()
    for packed in (packed for each in lists for packed in each):
        if names := tuple(name for name in packed.names if name not in seen):
            found.append(packed._replace(names=names))
            seen.update(names)
    return found


class _Need(NamedTuple):
    group: int | Exchange
    names: Names
    terms: Counter[int]  # by bucket, those that the program adds between this need and its next


def _needs(agenda: Agenda, groups: Sequence[Group], buckets: Sequence[Bucket]) -> deque[_Need]:
    """An agenda's events in the joint groups and buckets. The first entry has only the terms that precede all needs."""
    group_of = {name: index for index, group in enumerate(groups) for name in group.names}
    bucket_of = {name: index for index, bucket in enumerate(buckets) for name in bucket.names}
    needs = deque([_Need(-1, (), Counter())])
    for event in agenda.events:
        if isinstance(event, str):
            needs[-1].terms[bucket_of[event]] += 1
            continue
        if isinstance(event, Exchange):
            needs.append(_Need(event, (), Counter()))
            continue
        for group in dict.fromkeys(map(group_of.__getitem__, event)):
            names, before = tuple(name for name in event if group_of[name] == group), needs[-1]
            if before.group == group and set(names).isdisjoint(before.names):
                needs[-1] = before._replace(names=before.names + names)
            else:
                needs.append(_Need(group, names, Counter()))
    return needs


def _interleaved(
    agendas: Sequence[Agenda], groups: Sequence[Group], buckets: Sequence[Bucket]
) -> Iterator[Gather | Reduce | Exchange]:
    """Keeps each agenda's order of gathers, and reduces a bucket as soon as every rank has its terms."""
    queues = [_needs(agenda, groups, buckets) for agenda in agendas]
    totals = [sum((need.terms for need in queue), Counter[int]()) for queue in queues]
    arrived, rounds = [queue.popleft().terms for queue in queues], [0] * len(buckets)
    while True:
        for index, bucket in enumerate(buckets):
            while rounds[index] < bucket.rounds:
                terms = tuple(math.ceil(total[index] * (rounds[index] + 1) / bucket.rounds) for total in totals)
                if any(have[index] < count for have, count in zip(arrived, terms)):
                    break
                rounds[index] += 1
                yield Reduce(index, terms, rounds[index] == bucket.rounds)
        if not any(queues):
            return
        group = _next_group(queues)
        needs = [queue.popleft() if queue and queue[0].group == group else None for queue in queues]
        for have, need in zip(arrived, needs):
            have.update(need.terms if need else ())
        wanted = tuple(need.names if need else () for need in needs)
        yield group if isinstance(group, Exchange) else Gather(group, wanted)


def _next_group(queues: Sequence[deque[_Need]]) -> int | Exchange:
    """Of the groups that are needed now, the one that the other programs need last: the rest can then be shared."""

    def next_use(group: int | Exchange) -> float:
        if isinstance(group, Exchange):  # It waits until all programs have come to it.
            return -1
        others = (queue for queue in queues if queue and queue[0].group != group)
        uses = (next((i for i, need in enumerate(queue) if need.group == group), math.inf) for queue in others)
        return min(uses, default=math.inf)

    return max((queue[0].group for queue in queues if queue), key=next_use)
