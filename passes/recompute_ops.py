"""Op-level recomputation: the backward pass repeats cheap ops, so that fewer and smaller tensors are saved for it.

    hidden = silu(gate) * up                    saves gate and up, but neither silu(gate) nor hidden
    normed = weight * rms(x.float()).to(dtype)  saves x as it is, and one number a token
    full = all_gather(normed)                   saves a shard, and gathers again

Views share their base's memory, so the choice (`min_cut.py`) is among bases. Matmuls, attention, reductions, custom
ops, branches and loops never run twice.
"""

from collections import defaultdict
from functools import cache
from typing import Any

import torch

from autopar.ir.graph import Graph, Source, Value
from autopar.ir.instructions import Aliasing, AllGather, Bytes, Compute, Instruction, Send, Slice
from autopar.ir.program import Local, Place, Section
from autopar.ops.routing import sort_rows
from autopar.passes.codegen.inductor import fusable
from autopar.passes.lowered import Lowered, recomputes_ops
from autopar.passes.min_cut import to_recompute
from autopar.passes.recompute import lacking
from autopar.rules.random import hashed_bits
from autopar.rules.registry import is_opaque

aten = torch.ops.aten

_CHEAP = {"_to_copy", "masked_fill", "rsub", "hardswish", "full", "reshape", "cat", "stack", "constant_pad_nd"}
_CHEAP |= {"native_layer_norm", "_fused_rms_norm", "_softmax", "_safe_softmax", "_log_softmax"}
# Fused another way, an op may round another way, and these would turn that last bit into a jump.
_JUMPS = {"round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "remainder", "fmod", "heaviside", "copysign"}
_EQUALITIES = (aten.eq.Tensor, aten.ne.Tensor)
_BROADCAST = 8  # an operand that is this many times smaller than the result is simply saved


def recompute_ops(lowered: Lowered) -> None:
    settings = lowered.settings
    if recomputes_ops(settings.recompute):
        graph = lowered.context.graph
        lowered.instructions = with_ops_recomputed(lowered.instructions, graph, lowered.nbytes, settings.fuses)


def with_ops_recomputed(instructions: list[Instruction], graph: Graph, nbytes: Bytes, fuses: bool) -> list[Instruction]:
    """Rewires the backward instructions. `fuses` says that Inductor will compile them."""
    programs: dict[Place, list[Instruction]] = defaultdict(list)
    for each in instructions:
        programs[each.place].append(each)
    before: dict[Instruction, list[Instruction]] = {}
    for place, backward in programs.items():
        if place.section is Section.BACKWARD:
            forward = programs.get(Place(Section.FORWARD, place.stage), [])
            before |= _Stage(forward, backward, graph).repeat(nbytes, fuses)
    return [each for instruction in instructions for each in (*before.get(instruction, ()), instruction)]


def read_in_backward(value: Value) -> bool:
    """Whether the model's own backward pass reads the value, or what may be a view of it."""
    return any(op.backward or (len(op.operands) == 1 and any(map(read_in_backward, op.results))) for op in value.users)


class _Stage:
    """One stage's two programs, and what the second may repeat of the first."""

    def __init__(self, forward: list[Instruction], backward: list[Instruction], graph: Graph) -> None:
        self.backward, self.graph = backward, graph
        self.order = {each: index for index, each in enumerate(forward)}
        self.bases: dict[Local, Local] = {}  # of the views
        self.recipes: dict[Local, list[Local]] = {}
        self._elements = cache(lambda value: graph.hint(value.numel))
        depths: dict[Local, int] = {}  # how many ops that are not cheap lie between the sources and a tensor
        small = set[Local]()

        def depth(local: Local) -> int:
            return depths.get(local, 0 if local.value.source else 1)

        for each in forward:
            if _is_view(each):
                self.bases.update(dict.fromkeys(each.results, self.base(each.operands[0])))
                continue
            operands = [self.base(x) for x in each.operands]
            if not _is_cheap(each) or not all(map(self._stays, operands)) or _casts_weight(each, operands):
                depths.update(dict.fromkeys(each.results, max(map(depth, operands), default=-1) + 1))
                continue
            result = each.results[0]
            size = self._elements(result.value)
            small.update(x for x in operands if self._elements(x.value) * _BROADCAST <= size)
            levels = {depth(x) for x in operands if self._elements(x.value) >= size} - {0}
            depths[result] = max(levels or map(depth, (x for x in operands if x not in small)), default=0)
            # Operands of unlike depths make a residual stream. That is one chain of cheap ops through all the layers,
            # which would all be in memory again at once.
            if len(levels) < 2:
                self.recipes[result] = [x for x in operands if not _is_held(x)]
        for local in (*small, *self._pinned()):
            self.recipes.pop(local, None)
        self.recipes = {local: [x for x in operands if x not in small] for local, operands in self.recipes.items()}

    def base(self, local: Local) -> Local:
        return self.bases.get(local, local)

    def _stays(self, local: Local) -> bool:
        """A frozen parameter may be updated between the passes if the backward one has no use for it."""
        value = local.value
        return value.source is not Source.PARAMETER or value.name in self.graph.gradients or read_in_backward(value)

    def _pinned(self) -> list[Local]:
        """The tensors that must be the forward pass's own: `amax` finds its argument by `x == amax(x)`, to the bit."""
        found = [x for each in self.backward if isinstance(each, Send) for x in each.operands]
        pending = [x for each in self.backward if getattr(each, "target", None) in _EQUALITIES for x in each.operands]
        seen = set[Local]()
        while pending:
            if (local := pending.pop()) not in seen:
                seen.add(local)
                pending += local.producer.operands if local.producer and local.producer not in self.order else ()
        return [self.base(x) for x in (*found, *(x for x in seen if x.dtype and x.dtype.is_floating_point))]

    def repeat(self, nbytes: Bytes, fuses: bool) -> dict[Instruction, list[Instruction]]:
        """Rewires the backward program, and returns the copies to run before each of its instructions."""
        needed = {self.base(x): None for each in self.backward for x in each.operands}
        chosen = to_recompute(needed, self.recipes, nbytes)

        def is_repeated(local: Local) -> bool:
            base = self.base(local)  # a parameter is read again, so that ZeRO can drop the gathered copy
            return local.producer in self.order and (base in chosen or _is_parameter(base))

        wanted = chosen.union(view for view, base in self.bases.items() if base in chosen)
        unfused = _unfused(self.backward) if fuses else set()
        again, before, in_kernel = dict[Local, Local](), dict[Instruction, list[Instruction]](), list[Local]()
        for previous, reader in zip([None, *self.backward], self.backward):
            # An unfused op ends a kernel. The next one makes the inner results again, which beats storing them.
            while in_kernel and (reader in unfused or previous in unfused):
                del again[in_kernel.pop()]
            if not wanted.isdisjoint(reader.operands):
                missing = sorted(lacking(reader, again, is_repeated), key=self.order.__getitem__)
                inner = self._inner(missing, [reader] * (reader in unfused)) if fuses else set()
                before[reader] = [self._copy(each, reader.place, again, inner) for each in missing]
                inner.update(in_kernel)
                in_kernel += [x for each in missing for x in each.results if self.base(x) in inner and x in again]
                reader.rewire(lambda local: again.get(local, local))
        return before

    def _inner(self, repeated: list[Instruction], unfused: list[Instruction]) -> set[Local]:
        """The results that stay inside a fused kernel."""
        alone = [each for each in repeated if not _is_view(each) and not fusable(each)]
        stored = {self.base(x) for each in (*alone, *unfused) for x in each.operands}
        return {each.results[0] for each in repeated if not _is_view(each) and each not in alone} - stored

    def _copy(self, original: Instruction, place: Place, again: dict[Local, Local], inner: set[Local]) -> Instruction:
        copy = original.copied(place, again)
        if isinstance(copy, Compute) and original.results[0] in inner:
            copy.aliasing = Aliasing.OPERAND  # like a view, it has no memory or time of its own
        for statistic in () if _is_view(original) else original.results[1:]:  # such as a norm's, which are saved
            del again[statistic]
        return copy


def _is_view(instruction: Instruction) -> bool:
    return (
        isinstance(instruction, Compute)
        and instruction.aliasing is Aliasing.OPERAND
        and not is_opaque(instruction.target)
    )


def _is_cheap(instruction: Instruction) -> bool:
    if not isinstance(instruction, Compute):
        return isinstance(instruction, AllGather | Slice)
    if instruction.target is sort_rows:  # a token's row, copied for each of its experts
        return True
    if instruction.rule is None or not _is_cheap_op(instruction.target) or "rounding_mode" in instruction.kwargs:
        return False
    # A comparison or a cast to integers is a jump too.
    return instruction.results[0].dtype.is_floating_point or not any(
        x.dtype.is_floating_point or x.dtype.is_complex for x in instruction.operands
    )


@cache
def _is_cheap_op(target: Any) -> bool:
    if getattr(target, "namespace", None) != "aten":
        return target is hashed_bits
    name = target.overloadpacket.__name__
    return name in _CHEAP or (torch.Tag.pointwise in target.tags and name not in _JUMPS)


def _is_parameter(local: Local) -> bool:
    return local.value.source is Source.PARAMETER and _is_held(local)


def _is_held(local: Local) -> bool:
    """Whether the tensor outlives the step's programs, so that it costs nothing to keep."""
    return local.producer.aliasing is Aliasing.HELD if local.producer else local.value.source is not None


def _casts_weight(instruction: Instruction, operands: list[Local]) -> bool:
    """Autocast's copy of a weight is made once."""
    return getattr(instruction, "target", None) is aten._to_copy.default and _is_parameter(operands[0])


def _unfused(program: list[Instruction]) -> set[Instruction]:
    """The instructions whose operands must be in memory: matmuls, collectives and the like, and views for them."""
    found, read = set[Instruction](), set[Local]()
    for each in reversed(program):
        is_free = _is_view(each) or each.aliasing is Aliasing.HELD
        if not read.isdisjoint(each.results) if is_free and each.results else not fusable(each):
            found.add(each)
            read.update(each.operands)
    return found
