"""Lists a step's communication: one entry a call, for one rank of each stage."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from autopar.ir.graph import Op
from autopar.ir.instructions import Compute, Instruction, Nested, Send, Unshard
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import EVERYWHERE, LOOP, Local, Section
from autopar.passes.lowered import Lowered


class CollectiveKind(enum.StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BROADCAST = "broadcast"
    SEND = "send"


class Transfer(NamedTuple):
    kind: CollectiveKind
    mesh_dim: str
    bytes: int  # of the largest buffer on one rank
    stage: int
    phase: str  # a section's name, "preview", "parameters" or "gradients"
    op: Op | None = None
    calls: int = 1
    weights: tuple[str, ...] = ()  # of a bucket, which serves no one op
    tensors: tuple[Local, ...] = ()  # of any other call: its tensor before and after


def transfers(lowered: Lowered) -> Iterator[Transfer]:
    context = lowered.context
    if lowered.preview:
        yield from (each._replace(phase="preview") for each in transfers(lowered.preview))
    for rank, groups in lowered.groups.items():
        for index in range(0 if lowered.gathers_in_programs else len(groups)):
            calls = lowered.settings.gathers[groups[index].stage] if lowered.gathers_by_stage else 1
            yield from _gathers(lowered, rank, index, "parameters", calls)
    for instruction in lowered.instructions:
        if not isinstance(instruction, Compute):
            yield from _transfers(lowered, instruction)
    for rank, buckets in lowered.buckets.items():
        for bucket in buckets:
            elements, stage = sum(map(lowered.parameter_elements, bucket.names)), bucket.stage
            size = elements * bucket.dtype.itemsize
            for axis in (*bucket.scattered, *bucket.reduced):
                kind = CollectiveKind.REDUCE_SCATTER if axis in bucket.scattered else CollectiveKind.ALL_REDUCE
                calls = bucket.rounds if axis in bucket.scattered else 1
                yield Transfer(kind, context.axes[axis].name, size, stage, "gradients", None, calls, bucket.names)
                size //= context.axes[axis].size if axis in bucket.scattered else 1
            for name in bucket.names:
                if others := len(set(context.state.storage[name].holders) - {rank}):
                    share = size * lowered.parameter_elements(name) // max(elements, 1)
                    yield Transfer(CollectiveKind.SEND, PIPELINE, share, stage, "gradients", None, others, (name,))


def _transfers(lowered: Lowered, instruction: Instruction) -> Iterator[Transfer]:
    (section, stage), state = instruction.place, lowered.context.state
    calls, phase = state.microbatches if section in LOOP else 1, section.name.lower()
    if section not in LOOP:
        stage = len(state.stage_ranks) - 1 if stage == EVERYWHERE else state.stage_ranks.index(stage)
    if isinstance(instruction, Nested):
        yield from (transfer for inner in instruction.body for transfer in _transfers(lowered, inner))
    elif isinstance(instruction, Unshard):
        yield from _gathers(lowered, 0, instruction.group, phase, calls)
    elif (usage := instruction.usage(lowered.nbytes)) and usage.collective:
        kind, mesh_dim, size = usage.collective
        if lowered.context.mesh.size(mesh_dim) > 1:
            ends = (*instruction.operands[:1], *instruction.results[:1])
            tensors = ends if len(ends) == 2 else ends * 2
            yield Transfer(CollectiveKind(kind), mesh_dim, size, stage, phase, instruction.op, calls, (), tensors)
    elif isinstance(instruction, Send):
        receiver = state.stage_ranks[stage + (1 if section is Section.FORWARD else -1)]
        if receiver != state.stage_ranks[stage]:
            for local in instruction.operands:
                size, op = lowered.nbytes(local), local.value.producer
                yield Transfer(CollectiveKind.SEND, PIPELINE, size, stage, phase, op, calls, (), (local, local))


def _gathers(lowered: Lowered, rank: int, index: int, phase: str, calls: int) -> Iterator[Transfer]:
    group, axes = lowered.groups[rank][index], lowered.context.axes
    size = sum(map(lowered.parameter_elements, group.names)) * group.dtype.itemsize
    for axis in (axes[each] for each in reversed(group.gathered)):
        yield Transfer(CollectiveKind.ALL_GATHER, axis.name, size, group.stage, phase, None, calls, group.names)
        size //= axis.size
