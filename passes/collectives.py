"""Lists a step's communication: one entry a call, for one rank of each stage."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from autopar.ir.graph import Op
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import EVERYWHERE, LOOP, Instruction, Section
from autopar.passes.lowered import Lowered


class CollectiveKind(enum.StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BROADCAST = "broadcast"
    SEND = "send"


RESHARDS = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all"})


class Transfer(NamedTuple):
    kind: CollectiveKind
    mesh_dim: str
    bytes: int  # of the largest buffer on one rank
    stage: int
    phase: str  # a section's name, "parameters" or "gradients"
    op: Op | None = None
    calls: int = 1
    parameter: str | None = None  # of a bucket, which serves no one op: its first


def transfers(lowered: Lowered) -> Iterator[Transfer]:
    context = lowered.context
    for rank, groups in lowered.groups.items():
        for index in range(0 if lowered.gathers_in_programs else len(groups)):
            calls = lowered.settings.gathers[groups[index].stage] if lowered.gathers_by_stage else 1
            yield from _gathers(lowered, rank, index, "parameters", calls)
    for instruction in lowered.instructions:
        if isinstance(instruction.target, str):
            yield from instruction_transfers(lowered, instruction)
    for rank, buckets in lowered.buckets.items():
        for bucket in buckets:
            size = sum(map(lowered.parameter_elements, bucket.names)) * bucket.dtype.itemsize
            for axis in (*bucket.scattered, *bucket.reduced):
                kind = CollectiveKind.REDUCE_SCATTER if axis in bucket.scattered else CollectiveKind.ALL_REDUCE
                yield Transfer(
                    kind, context.axes[axis].name, size, bucket.stage, "gradients", parameter=bucket.names[0]
                )
                size //= context.axes[axis].size if axis in bucket.scattered else 1
            for name in bucket.names:
                if others := len(set(context.state.storage[name].holders) - {rank}):
                    share = (
                        size
                        * lowered.parameter_elements(name)
                        // max(sum(map(lowered.parameter_elements, bucket.names)), 1)
                    )
                    yield Transfer(CollectiveKind.SEND, PIPELINE, share, bucket.stage, "gradients", None, others, name)


def instruction_transfers(lowered: Lowered, instruction: Instruction) -> Iterator[Transfer]:
    (section, stage), state = instruction.place, lowered.context.state
    calls, phase = state.microbatches if section in LOOP else 1, section.name.lower()
    if section not in LOOP:
        stage = len(state.stage_ranks) - 1 if stage == EVERYWHERE else state.stage_ranks.index(stage)
    if instruction.target in RESHARDS:
        size = max(map(lowered.nbytes, (*instruction.operands, *instruction.results)))
        yield Transfer(
            CollectiveKind(instruction.target), instruction.args[1], size, stage, phase, instruction.op, calls
        )
    elif instruction.target == "nested":
        for inner in instruction.args[0].args[0].instructions:
            yield from instruction_transfers(lowered, inner) if isinstance(inner.target, str) else ()
    elif instruction.target == "unshard":
        yield from _gathers(lowered, 0, instruction.args[0], phase, calls)
    elif instruction.target == "collect" and lowered.context.mesh.size(PIPELINE) > 1:
        size = lowered.nbytes(instruction.results[0])
        yield Transfer(CollectiveKind.BROADCAST, PIPELINE, size, stage, phase, instruction.op)
    elif instruction.target == "send":
        receiver = state.stage_ranks[stage + (1 if section is Section.FORWARD else -1)]
        if receiver != state.stage_ranks[stage]:
            for local in instruction.operands:
                yield Transfer(
                    CollectiveKind.SEND, PIPELINE, lowered.nbytes(local), stage, phase, local.value.producer, calls
                )


def _gathers(lowered: Lowered, rank: int, index: int, phase: str, calls: int) -> Iterator[Transfer]:
    group, axes = lowered.groups[rank][index], lowered.context.axes
    size = sum(map(lowered.parameter_elements, group.names)) * group.dtype.itemsize
    for axis in reversed(group.gathered):
        yield Transfer(
            CollectiveKind.ALL_GATHER, axes[axis].name, size, group.stage, phase, None, calls, group.names[0]
        )
        size //= axes[axis].size
