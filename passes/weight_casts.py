"""Autocast's copy of a weight is made once a step, and not once a micro-batch. Under ZeRO it is what gets gathered.

w = parameter("w"); half = _to_copy(w, bfloat16)       ->      half = parameter("w"), in bfloat16
"""

from collections import defaultdict
from typing import Any

import torch

from autopar.ir.instructions import Compute, Instruction, ReadParameter
from autopar.passes.lowered import CHEAP_OPS, Lowered


def weight_casts(lowered: Lowered) -> None:
    context, users = lowered.context, lowered.users()
    casts: dict[str, list[Instruction]] = defaultdict(list)
    for each in lowered.instructions:
        if isinstance(each, ReadParameter):
            casts[each.name] += users[each.results[0]]
    # The copy is then held through the step, as a saved one is. Without a backward pass, or where modules are
    # recomputed, none is saved, so that would cost memory unless the weight is gathered anyway.
    saved = bool(context.graph.gradients) and lowered.settings.recompute in (False, (CHEAP_OPS,))
    replaced: dict[Instruction, Instruction] = {}
    for name, readers in casts.items():
        dtypes = set(map(_narrowed_to, readers))
        gathered = context.state.storage[name].layout != context.layout(context.graph.parameters[name])
        if len(dtypes) == 1 and None not in dtypes and (saved or gathered):
            replaced |= {cast: ReadParameter(name).at(cast.place, cast.op, cast.results) for cast in readers}
    unread = {cast.operands[0].producer for cast in replaced}
    lowered.instructions = [replaced.get(each, each) for each in lowered.instructions if each not in unread]


def _narrowed_to(instruction: Instruction) -> Any:
    """The type, if the instruction does nothing but cast a weight to a narrower one, on the stage that read it."""
    if not isinstance(instruction, Compute) or instruction.target is not torch.ops.aten._to_copy.default:
        return None
    (weight,), (cast,) = instruction.operands, instruction.results
    plain = instruction.kwargs.keys() == {"dtype"} and cast.layout == weight.layout and cast.dims == weight.dims
    plain &= weight.producer is not None and weight.producer.place == instruction.place
    floating = weight.dtype.is_floating_point and cast.dtype.is_floating_point
    return cast.dtype if plain and floating and cast.dtype.itemsize < weight.dtype.itemsize else None
