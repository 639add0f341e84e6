"""Gives each gradient a place in a bucket, and lets the op that makes a term add it there itself.

g = mm(a, b); accumulate("w", g)     ->      accumulate_matmul("w", a, b)
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch

from autopar.ir.instructions import (
    Accumulate,
    AccumulateExperts,
    AccumulateMatmul,
    AccumulateRows,
    AccumulateScaled,
    AccumulateTensor,
    Compute,
    Instruction,
)
from autopar.ir.program import LOOP, Local
from autopar.ops.experts import sorted_outer
from autopar.ops.head import scaled_slope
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
            lowered.instructions[index] = _fused(instruction, users, lowered.gradient_dtype(name))
    for rank, names in stages.items():
        kinds: dict[Any, dict[str, int]] = defaultdict(dict)
        for name, stage in names.items():
            stored, dtype = state.storage[name].layout, lowered.gradient_dtype(name)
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


def _fused(instruction: AccumulateTensor, users: dict[Local, list[Instruction]], dtype: torch.dtype) -> Accumulate:
    """`dtype` is the bucket's. A term is widened as it is added, so a cast that does only that is left out."""

    def fits(local: Local) -> bool:
        return local.dtype.is_floating_point and torch.promote_types(local.dtype, dtype) == dtype

    name, term, transposed, simplest = instruction.name, instruction.term, False, instruction.term
    gradient = replace(term, dtype=dtype)
    while isinstance(made := term.producer, Compute) and made.place == instruction.place and len(users[term]) == 1:
        if term.dtype != dtype and not fits(term):
            break
        target, args = made.target, made.args
        fused: Accumulate | None = None
        if target is aten.mm.default:
            fused = AccumulateMatmul(name, args[0], args[1], transposed, gradient=gradient, arithmetic=1.0)
        elif target is aten.embedding_dense_backward.default and not (args[4] or transposed):
            fused = AccumulateRows(name, args[0], args[1], args[3], gradient=gradient)
        elif target is sorted_outer:
            fused = AccumulateExperts(name, args[0], args[1], args[2], gradient=gradient, arithmetic=1.0)
        elif target is scaled_slope and fits(args[0]) and not transposed:
            fused = AccumulateScaled(name, args[0], args[1], gradient=gradient)
        if fused:
            return fused.at(made.place, made.op)
        if target is aten.permute.default and args[1] == [1, 0]:
            transposed = not transposed
        elif not _keeps_values(made):
            break
        term = args[0]
        simplest = simplest if transposed else term
    return AccumulateTensor(name, simplest, gradient=gradient).at(instruction.place, instruction.op)


def _keeps_values(made: Compute) -> bool:
    """Whether it is a reshape to the same shape, or a cast to a wider floating-point type."""
    if made.target not in (aten.reshape.default, aten._to_copy.default):
        return False
    before, after = made.args[0], made.results[0]
    widens = before.dtype.is_floating_point and torch.promote_types(before.dtype, after.dtype) == after.dtype
    widens &= made.target is aten.reshape.default or before.dtype != after.dtype  # or else it moves between devices
    return widens and (before.dims, before.layout) == (after.dims, after.layout)
