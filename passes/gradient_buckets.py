"""Gives each gradient a place in a bucket, and lets the op that makes a term add it there itself.

g = mm(a, b); accumulate("w", g)     ->      accumulate_matmul("w", a, b)
"""

from collections import Counter, defaultdict
from typing import Any

import torch

from autopar.ir.instructions import Accumulate, AccumulateMatmul, AccumulateRows, AccumulateTensor, Compute, Instruction
from autopar.ir.program import LOOP, Local
from autopar.passes.lowered import Bucket, Lowered, batched

aten = torch.ops.aten


def gradient_buckets(lowered: Lowered) -> None:
    context, users = lowered.context, lowered.users()
    state = context.state
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    stages: dict[int, dict[str, int]] = defaultdict(dict)  # in the order in which the gradients are complete
    sources: dict[tuple[int, str], set[int | None]] = defaultdict(set)  # the stages of its terms; None after the loop
    for index, instruction in enumerate(lowered.instructions):
        if isinstance(instruction, AccumulateTensor):
            (section, stage), name = instruction.place, instruction.name
            rank = state.stage_ranks[stage] if section in LOOP else stage
            counts[rank][name] += state.microbatches if section in LOOP else 1
            sources[rank, name].add(stage if section in LOOP else None)
            stages[rank].pop(name, None)
            stages[rank][name] = stage if section in LOOP else state.stage_ranks.index(rank)
            if instruction.term.dtype == _dtype(lowered, name):
                lowered.instructions[index] = _fused(instruction, users)
    for rank, names in stages.items():
        kinds: dict[Any, dict[str, int]] = defaultdict(dict)
        for name, stage in names.items():
            stored, dtype = state.storage[name].layout, _dtype(lowered, name)
            scattered = tuple(axis for axis in lowered.partial[name] if stored[axis] >= 0)
            reduced = tuple(axis for axis in lowered.partial[name] if stored[axis] < 0)
            # Terms from two stages arrive mixed with other micro-batches', so such a gradient waits for them all.
            often = lowered.settings.reduce_every == "microbatch" and scattered and sources[rank, name] == {stage}
            rounds = state.microbatches if often else 1
            kinds[dtype, scattered, reduced, stage, rounds][name] = lowered.parameter_elements(name) * dtype.itemsize
        total = sum(size for sizes in kinds.values() for size in sizes.values())
        lowered.buckets[rank] = [
            Bucket(run, dtype, scattered, reduced, sum(counts[rank][name] for name in run), stage, rounds)
            for (dtype, scattered, reduced, stage, rounds), sizes in kinds.items()
            for run in batched(sizes, total)
        ]


def _dtype(lowered: Lowered, name: str) -> torch.dtype:
    own = lowered.context.graph.parameters[name].dtype
    return lowered.settings.reduce_dtype or own if own.is_floating_point else own


def _fused(instruction: AccumulateTensor, users: dict[Local, list[Instruction]]) -> Accumulate:
    def sole(local: Local, target: Any) -> Compute | None:
        made = local.producer
        alone = isinstance(made, Compute) and made.place == instruction.place and len(users[local]) == 1
        return made if alone and made.target is target else None  # type: ignore[return-value, union-attr]

    name, term, turn = instruction.name, instruction.term, sole(instruction.term, aten.permute.default)
    transposed = turn is not None and turn.args[1] == [1, 0]
    if made := sole(turn.args[0] if turn and transposed else term, aten.mm.default):
        left, right = made.args
        return AccumulateMatmul(name, left, right, transposed, gradient=term, arithmetic=1.0).at(made.place, made.op)
    if (made := sole(term, aten.embedding_dense_backward.default)) and not made.args[4]:
        return AccumulateRows(name, made.args[0], made.args[1], made.args[3], gradient=term).at(made.place, made.op)
    return instruction
