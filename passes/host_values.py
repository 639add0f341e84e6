"""On a GPU, has the host compute for itself the small values by which it picks kernels, so that it need not wait.

    counted = ne(read("labels"), -100); sweep(..., counted)
    ->  ...; known = ne(read_on_host("labels"), -100); sweep(..., counted, on_host=known)

That works for what follows from inputs, buffers and constants by exact arithmetic. A training step's checks, which
may follow from anything, become outputs that are read later.
"""

from typing import Any

import torch

from autopar.ir.graph import substitute
from autopar.ir.instructions import (
    Aliasing,
    Compute,
    Instruction,
    Keep,
    Output,
    ReadKept,
    ReadOnHost,
    ReadSource,
    Slice,
)
from autopar.ir.program import Local, Place, Section
from autopar.ops import head, host
from autopar.ops.masks import described_mask
from autopar.ops.sharded_masks import sharded_mask
from autopar.ops.tokens import clear_fillers, dealt, pack, token_slots
from autopar.passes.lowered import Lowered
from autopar.passes.partition.partitioner import raise_if
from autopar.rules.indexing import count_up

_COUNTED = head.Head._fields.index("counted")
_SOURCES = ("input", "buffer", "constant")
_LARGEST = 1 << 23  # bytes of a tensor; a larger one takes the host longer than a wait would
# Beside views and pointwise ops. On integers these give the same on every device.
_EXACT = {"arange", "full", "scalar_tensor", "zeros", "ones", "full_like", "zeros_like", "ones_like", "new_ones"}
_EXACT |= {
    "_to_copy",
    "masked_fill",
    "rsub",
    "floor_divide",
    "cat",
    "stack",
    "constant_pad_nd",
    "flip",
    "roll",
    "repeat",
}
_EXACT |= {"cumsum", "sum", "any", "all", "amax", "amin", "slice_scatter", "select_scatter", "copy", "new_zeros"}
_EXACT |= {"index", "index_select", "gather", "reshape"}


def host_values(lowered: Lowered) -> None:
    # Generation changes its sources on the device between the programs' calls.
    if host.reads_values(lowered.context.graph.device) or lowered.settings.generates:
        return
    twins, result = _Twins(lowered), list[Instruction]()
    late = lowered.settings.late_checks and lowered.context.graph.gradients
    for each in lowered.instructions:
        if isinstance(each, Compute) and each.target is raise_if and late:
            each = Output("check", each.args[1], each.args[0]).at(each.place, each.op)
        elif isinstance(each, Compute) and _uploads_constant(each, lowered):
            each.target = host.to_device
        elif isinstance(each, Compute) and (wanted := _wanted(each)):
            locals_ = list[Local]()
            substitute(wanted, Local, locals_.append)
            if all(map(twins.exists, locals_)):
                known = substitute(wanted, Local, lambda x: twins.of(x, each.place, result))  # noqa: B023
                each.kwargs = each.kwargs | {"on_host": known}
                each.__post_init__()
        result.append(each)
    lowered.instructions = result


def _uploads_constant(instruction: Compute, lowered: Lowered) -> bool:
    """As `torch.tensor(0.5, device=x.device)` is traced."""
    if instruction.target is not torch.ops.aten._to_copy.default or not instruction.kwargs.get("device"):
        return False
    made = instruction.operands[0].producer
    while isinstance(made, Compute) and len(made.operands) == 1 and not made.kwargs.get("device"):
        made = made.operands[0].producer
    is_constant = isinstance(made, ReadSource) and made.source == "constant"
    return is_constant and lowered.context.graph.constants[made.name].is_cpu  # type: ignore[union-attr]


def _wanted(instruction: Compute) -> Any:
    """The operand, or the tuple of them, whose values the instruction's kernel can use on the host."""
    if instruction.target in (described_mask, sharded_mask):
        return instruction.args[1]
    return instruction.args[0][_COUNTED] if instruction.target in head.COMPILABLE else None


class _Twins:
    """The host's copies of tensors. A stage's backward pass uses those of its forward pass."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self._exists: dict[Local, bool] = {}
        self._made: dict[int, dict[Local, Local]] = {}
        keeps = (each for each in lowered.instructions if isinstance(each, Keep))
        self._kept = {each.key: each.tensor for each in keeps if each.place.section is Section.BEFORE}

    def _origin(self, local: Local) -> Local:
        """For what was computed before the loop over micro-batches, that tensor."""
        return self._kept.get(local.producer.key, local) if isinstance(local.producer, ReadKept) else local

    def exists(self, local: Local) -> bool:
        if (local := self._origin(local)) not in self._exists:
            made = local.producer
            small = made is not None and local.dtype is not None and self.lowered.nbytes(local) <= _LARGEST
            self._exists[local] = small and _is_exact(made) and all(map(self.exists, made.operands))  # type: ignore[arg-type, union-attr]
        return self._exists[local]

    def of(self, local: Local, place: Place, instructions: list[Instruction]) -> Local:
        """Appends the instructions that it needs."""
        twins, made = self._made.setdefault(place.stage, {}), local.producer
        assert made is not None
        if (origin := self._origin(local)) is not local:
            twins[local] = self.of(origin, place, instructions)
        twin = twins.get(local)
        if twin is None or twin.producer.place.section > place.section:  # type: ignore[union-attr]
            for operand in made.operands:
                self.of(operand, place, instructions)
            again = made.copied(place, twins)
            if isinstance(again, ReadSource):
                again = ReadOnHost(again.source, again.name).at(place, again.op, again.results)
            elif isinstance(again, Compute):
                again.rewire(lambda _: torch.device("cpu"), torch.device)
                again.on_host = True
            instructions.append(again)
        return twins[local]


def _is_exact(instruction: Instruction) -> bool:
    if isinstance(instruction, ReadSource):
        return instruction.source in _SOURCES
    if not isinstance(instruction, Compute) or instruction.aliasing is Aliasing.OPERAND:
        return isinstance(instruction, Compute | Slice)
    if instruction.target in (count_up, token_slots, pack, clear_fillers, dealt):
        return True
    kernel = instruction.kernel
    if getattr(kernel, "namespace", None) != "aten" or not all(map(_is_integer, instruction.results)):
        return False
    return torch.Tag.pointwise in kernel.tags or kernel.overloadpacket.__name__ in _EXACT


def _is_integer(local: Local) -> bool:
    return local.dtype is not None and not (local.dtype.is_floating_point or local.dtype.is_complex)
