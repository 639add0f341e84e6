"""What each pass takes and changes: a step's instructions, and the tables that go with them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from autopar.ir.context import DistributedContext
from autopar.ir.instructions import Instruction
from autopar.ir.program import Local, Place

# What the runtime holds, which the cost model must know too.
GATHERS_IN_FLIGHT = 2
SENDS_IN_FLIGHT = 2
REDUCTIONS_IN_FLIGHT = 2  # under ZeRO, where each holds its full gradients until it is done
# Where gradient buckets are kept between steps, since new memory is slow to touch. A GPU's allocator caches it anyway.
KEEPS_BUCKETS = {"cpu"}
# A matmul's operands wait for later micro-batches' while they are this small beside the gradient, each and in all.
THIN_SHARE, HELD_SHARE = 1 / 8, 1 / 4
# In `Strategy.recompute`, op-level recomputation. No module's name begins with a dot, so this clashes with no glob.
CHEAP_OPS = ".ops"

STATISTIC = "statistic"  # the kind of a preview's outputs, and of the sources that they become

_BUCKETS, _SMALLEST, _LARGEST = 8, 1 << 20, 1 << 27


@dataclass(frozen=True)
class Settings:
    price: Callable[[Sequence[Instruction]], float] = len  # by which an op's algorithm is picked
    zero: int = 0
    recompute: bool | tuple[str, ...] = False
    split_backward: bool = False
    reduce_dtype: torch.dtype | None = None
    gathers: tuple[int, ...] = ()  # under ZeRO-3 in a pipeline, how often a step gathers each stage
    fuses: bool = False  # whether Inductor compiles the programs
    reduce_every: str = "step"  # or "microbatch"
    late_checks: bool = True  # whether a GPU's checks on values may be read late, as all ranks have the same
    generates: bool = False  # whether the programs run for token after token, on weights that stay as they are
    alternates: bool = False  # whether each micro-batch's backward pass comes before the next one's forward pass
    moves_tokens: bool = True  # whether data ranks may exchange their tokens, of which each must know the others' count
    # Whether moving tensors of these bytes along a mesh dimension is quicker than gathering one of those bytes.
    moving_pays: Callable[[str, Sequence[int], int], bool] = lambda *_: True
    previews: bool = False  # whether the programs are the forward pass that makes the batch's statistics


def recomputes_ops(recompute: bool | tuple[str, ...] | None) -> bool:
    return isinstance(recompute, tuple) and CHEAP_OPS in recompute


class Bucket(NamedTuple):
    """Gradients that are accumulated side by side in one buffer, and reduced together."""

    names: tuple[str, ...]
    dtype: torch.dtype
    scattered: tuple[int, ...]  # the axes over which it is reduce-scattered, in order
    reduced: tuple[int, ...]  # and then all-reduced
    contributions: int  # how many terms arrive in a step; the last one starts the reduction
    stage: int
    rounds: int = 1  # how often a step reduce-scatters it, each time after an equal share of the terms


class Group(NamedTuple):
    """Parameters that are gathered, and cast, together."""

    names: tuple[str, ...]
    dtype: torch.dtype
    gathered: tuple[int, ...]  # the axes, in order
    stage: int


@dataclass
class Lowered:
    context: DistributedContext
    settings: Settings
    instructions: list[Instruction] = field(default_factory=list)
    partial: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the axes along which each gradient is partial
    buckets: dict[int, list[Bucket]] = field(default_factory=dict)  # by pipeline rank
    groups: dict[int, list[Group]] = field(default_factory=dict)  # likewise
    messages: dict[Place, list[Local]] = field(default_factory=dict)  # what each program receives
    stationary: set[str] = field(default_factory=set)  # the parameters that ZeRO-3 leaves in their shards
    preview: "Lowered | None" = None  # runs first, where the micro-batches need statistics of the whole batch

    @property
    def gathers_in_programs(self) -> bool:
        """ZeRO-3 gathers layer by layer; in a pipeline the schedule gathers stage by stage, for all micro-batches."""
        return self.settings.zero == 3 and len(self.context.state.stage_ranks) == 1

    @property
    def gathers_by_stage(self) -> bool:
        return self.settings.zero == 3 and not self.gathers_in_programs

    def programs(self) -> dict[Place, list[Instruction]]:
        programs = defaultdict(list)
        for instruction in self.instructions:
            programs[instruction.place].append(instruction)
        return dict(programs)

    def users(self) -> dict[Local, list[Instruction]]:
        users = defaultdict(list)
        for instruction in self.instructions:
            for operand in instruction.operands:
                users[operand].append(instruction)
        return users

    def nbytes(self, local: Local) -> int:
        """The size of the largest shard, at the traced shapes."""
        size, axes = self.context.graph.nbytes(local.value), self.context.axes
        for axis, placement in zip(axes, local.layout):
            size = -(-size // axis.size) if placement >= 0 else size
        return size

    def gradient_dtype(self, name: str) -> torch.dtype:
        own = self.context.graph.parameters[name].dtype
        return self.settings.reduce_dtype or own if own.is_floating_point else own

    def parameter_elements(self, name: str) -> int:
        value = self.context.graph.parameters[name]
        return self.nbytes(Local(value, (), self.context.layout(value), value.dtype)) // value.dtype.itemsize


def batched(sizes: dict[str, int], total: int) -> list[tuple[str, ...]]:
    """Splits the names into runs, long enough to hide a call's latency and short enough to overlap with compute."""
    limit = min(max(total // _BUCKETS, _SMALLEST), _LARGEST)
    runs: list[list[str]] = []
    filled = limit
    for name, size in sizes.items():
        if filled >= limit or size >= limit:  # a tensor that travels alone seldom needs packing
            runs.append([])
            filled = 0
        runs[-1].append(name)
        filled += size
    return [tuple(run) for run in runs]
