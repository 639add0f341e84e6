"""Gives each gradient a place in a bucket, and lets the op that makes a term add it there itself.

g = mm(a, b); accumulate("w", g)     ->      accumulate_product("w", a, b)
"""

from collections import Counter, defaultdict
from typing import Any

import torch
from autopar.passes.lowered import Bucket, Lowered, batched

from autopar.ir.program import LOOP, Instruction, Local

aten = torch.ops.aten


def gradient_buckets(lowered: Lowered) -> None:
    context, users = lowered.context, lowered.users()
    state = context.state
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    stages: dict[int, dict[str, int]] = defaultdict(dict)  # in the order in which the gradients are complete
    for instruction in lowered.instructions:
        if instruction.target == "accumulate":
            (section, stage), name = instruction.place, instruction.args[0]
            rank = state.stage_ranks[stage] if section in LOOP else stage
            counts[rank][name] += state.microbatches if section in LOOP else 1
            stages[rank].pop(name, None)
            stages[rank][name] = stage if section in LOOP else state.stage_ranks.index(rank)
            if instruction.args[1].dtype == _dtype(lowered, name):
                _fuse(instruction, users)
    for rank, names in stages.items():
        kinds: dict[Any, dict[str, int]] = defaultdict(dict)
        for name, stage in names.items():
            stored, dtype = state.storage[name].layout, _dtype(lowered, name)
            scattered = tuple(axis for axis in lowered.partial[name] if stored[axis] >= 0)
            reduced = tuple(axis for axis in lowered.partial[name] if stored[axis] < 0)
            kinds[dtype, scattered, reduced, stage][name] = lowered.parameter_elements(name) * dtype.itemsize
        total = sum(size for sizes in kinds.values() for size in sizes.values())
        lowered.buckets[rank] = [
            Bucket(run, dtype, scattered, reduced, sum(counts[rank][name] for name in run), stage)
            for (dtype, scattered, reduced, stage), sizes in kinds.items()
            for run in batched(sizes, total)
        ]


def _dtype(lowered: Lowered, name: str) -> torch.dtype:
    own = lowered.context.graph.parameters[name].dtype
    return lowered.settings.reduce_dtype or own if own.is_floating_point else own


def _fuse(instruction: Instruction, users: dict[Local, list[Instruction]]) -> None:
    def sole(local: Local) -> Any:
        made = local.producer
        return made if made and made.place == instruction.place and len(users[local]) == 1 else None

    name, made = instruction.args[0], sole(instruction.args[1])
    transposed = made is not None and made.target is aten.permute.default and made.args[1] == [1, 0]
    if transposed:
        made = sole(made.args[0])
    if made is not None and made.target is aten.mm.default:
        instruction.target, instruction.args = "accumulate_product", (name, *made.args, transposed)
    elif made is not None and made.target is aten.embedding_dense_backward.default and not (transposed or made.args[4]):
        instruction.target, instruction.args = "accumulate_rows", (name, *made.args[:2], made.args[3])
    instruction.__post_init__()
