"""The time and the peak memory of a list of instructions. The search and the finalists are both priced here.

costs = InstructionCosts(graph, flops, op_costs, axis_sizes=(8, 4), microbatches=4)
costs.work(Programs(forward, backward, weight, {})).activations
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from autopar.ir.context import DistributedContext
from autopar.ir.graph import Graph
from autopar.ir.instructions import (
    Accumulate,
    AccumulateMatmul,
    AccumulateRows,
    AccumulateTensor,
    Aliasing,
    Compute,
    Handover,
    Instruction,
    Nested,
    Restore,
    Send,
    Stash,
)
from autopar.ir.layout import Dims, Layout, factors_of
from autopar.ir.program import Local
from autopar.planner.cost.cluster import Cluster
from autopar.planner.cost.fusion import fusion
from autopar.planner.cost.ops import OpCostModel, accumulated, flops
from autopar.planner.cost.step import Work
from autopar.planner.strategy import Strategy

aten = torch.ops.aten
_LOOK_UPS = frozenset({aten.embedding.default, aten.gather.default, aten.index.Tensor, aten.index_select.default})
_MATMULS = frozenset({aten.mm.default, aten.addmm.default})
# The host's time, in launches of one op: for a view; a compiled kernel; and a call that makes many.
_VIEW_CALL, _KERNEL_CALL, _LONG_CALL = 0.15, 2.0, 3.0


class Programs:
    """A stage's or a block's instructions, analysed once for any mesh: which cost the same, and how long tensors live.

    `known` holds one of each kind of instruction and tensor seen so far; a repeated one is then priced only once.
    """

    def __init__(
        self, forward: list[Instruction], backward: list[Instruction], weight: list[Instruction], known: dict[Any, Any]
    ):
        def alike(local: Local) -> Local:
            return known.setdefault((local.dims, local.layout, local.dtype), local)

        distinct, tensors, order = dict[Instruction, int](), dict[Local, int](), []
        owners: dict[Local | str, list[int]] = {}  # of each tensor or stash, the lifetime of the memory that it uses
        lifetimes, views = list[list[int]](), list[int]()
        for index, each in enumerate([*forward, *backward, *weight]):
            for operand in each.operands:
                if operand in owners:
                    owners[operand][1] = 2 * index + 2
            if each.aliasing is Aliasing.FRESH:
                for result in each.results:
                    owners[result] = [2 * index + 1, 2 * index + 2, tensors.setdefault(alike(result), len(tensors))]
                    lifetimes.append(owners[result])
                work = (each.op.signature, each.arithmetic) if each.op and each.arithmetic else None
                touched = *each.operands, *each.results, *([each.gradient] if isinstance(each, Accumulate) else ())
                key = type(each), getattr(each, "kernel", getattr(each, "mesh_dim", None)), work, *map(alike, touched)
                first = each if isinstance(each, Nested) else known.setdefault(key, each)
                order.append(distinct.setdefault(first, len(distinct)))
                continue
            order.append(-1)  # it is free
            views += [index] * isinstance(each, Compute)
            if (source := each.key if isinstance(each, Restore) else next(iter(each.operands), "")) in owners:
                owners.update(dict.fromkeys([each.key] if isinstance(each, Stash) else each.results, owners[source]))
        self.distinct, self.tensors, self.order = list(distinct), list(tensors), np.array(order, int)
        self.lifetimes = np.array(lifetimes, int).reshape(-1, 3).T
        self.bounds = len(forward), len(forward) + len(backward)
        self.sent = [local for each in forward if isinstance(each, Send) for local in each.tensors]
        self._instructions, self._known, self.views = [*forward, *backward, *weight], known, views

    @cached_property
    def kernels(self) -> tuple[list[int], list[int], np.ndarray, list[Local], np.ndarray]:
        """The fields of a `Fusion`. What is moved is split into positions, distinct tensors, and which of those."""
        (members, calls, moved), tensors = fusion(self._instructions), dict[Local, int]()
        alike = (self._known.setdefault((x.dims, x.layout, x.dtype), x) for _, x in moved)
        which = np.array([tensors.setdefault(local, len(tensors)) for local in alike], int)
        return members, calls, np.array([index for index, _ in moved], int), list(tensors), which


class InstructionCosts:
    """Prices instructions on the rank with the largest shards. `flops` has an entry for each op, unsharded.

    Where the last axis shards anything but the batch, as in the search's instructions, it has `expert_ranks` ranks.
    """

    def __init__(
        self,
        graph: Graph,
        flops: Sequence[float],
        op_costs: OpCostModel,
        axis_sizes: Sequence[int],
        microbatches: int,
        expert_ranks: int = 1,
    ):
        self._without_batch = [*axis_sizes[:-1], expert_ranks]
        self.graph, self.flops, self.op_costs = graph, flops, op_costs
        self.sizes, self.microbatches = axis_sizes, microbatches
        self._elements: dict[tuple[Dims, Layout], int] = {}
        self._bytes: dict[Local, int] = {}
        self._priced: dict[Instruction, tuple[float, float, int]] = {}

    def elements(self, dims: Dims, layout: Layout) -> int:
        if (found := self._elements.get((dims, layout))) is None:
            found = 1
            for index, (_, factor) in enumerate(factors_of(dims)):
                sizes = self.sizes if factor.batch else self._without_batch
                parts = math.prod([size for size, placement in zip(sizes, layout) if placement == index])
                found *= -(-self.graph.hint(factor.units) // parts) * self.graph.hint(sum(factor.widths))
            self._elements[dims, layout] = found
        return found

    def nbytes(self, local: Local) -> int:
        if (found := self._bytes.get(local)) is None:
            itemsize = local.dtype.itemsize if local.dtype else 0
            found = self._bytes[local] = itemsize and itemsize * self.elements(local.dims, local.layout)
        return found

    def seconds(self, instructions: Sequence[Instruction]) -> float:
        return sum([computing + waiting for computing, waiting, _ in map(self._price, instructions)])

    def moving_pays(self, mesh_dim: str, moved: Sequence[int], weight: int) -> bool:
        """Whether a collective for each of some tensors is quicker than a gather of a weight. All are given in bytes.

        The gather shares its launch with others, and starts early. The device waits for each of the others' launches,
        and then for that of the op after it.
        """
        launching, collective = 2 * _LONG_CALL * self.op_costs.cluster.launch_seconds, self.op_costs.collective
        moving = sum(launching + collective("all_gather", size / self.microbatches, mesh_dim) for size in moved)
        return moving < collective("all_gather", weight, mesh_dim)

    def levels(self, programs: Programs) -> np.ndarray:
        """The bytes alive before the first instruction, and then during and after each."""
        staging = np.array([*(self._price(each)[2] for each in programs.distinct), 0])
        sizes = np.array([*map(self.nbytes, programs.tensors)])
        starts, stops, tensors = programs.lifetimes
        changes = np.bincount(np.r_[starts, stops], np.r_[sizes[tensors], -sizes[tensors]], 2 * len(programs.order) + 1)
        levels = changes.cumsum().astype(float)
        levels[1::2] += staging[programs.order]
        return levels

    def work(self, programs: Programs) -> Work:
        """One micro-batch through these programs."""
        (computing, waiting, launching), (first, second) = self.times(programs), programs.bounds
        seconds, levels = computing + waiting, self.levels(programs)
        if not self.op_costs.replays and launching.sum() > seconds.sum():
            seconds = launching
        phases = seconds[:first].sum(), seconds[first:second].sum(), seconds[second:].sum()
        memory = levels[2 * first], levels[2 * second], levels.max() - levels[2 * first]
        message = sum(map(self.nbytes, programs.sent))
        return Work._make(map(float, (*phases, waiting.sum(), *memory, message)))

    def times(self, programs: Programs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By instruction: the device's seconds in computing and in collectives, and a GPU's host's in launching."""
        computing, waiting, _ = np.array([*map(self._price, programs.distinct), (0.0, 0.0, 0)])[programs.order].T
        cluster, calls = self.op_costs.cluster, np.array([*map(_calls, programs.distinct), 0.0])[programs.order]
        calls[programs.views] = _VIEW_CALL
        if self.op_costs.fuses and len(calls):
            members, kernels, positions, tensors, which = programs.kernels
            computing[members], calls[members] = 0.0, 0.0
            computing[kernels], calls[kernels] = cluster.op_overhead_seconds, _KERNEL_CALL
            seconds = np.array([self.op_costs.traffic(self.nbytes(x)) for x in tensors], float)
            computing = computing + np.bincount(positions, seconds[which], len(calls))
        return computing, waiting, calls * cluster.launch_seconds

    def _price(self, instruction: Instruction) -> tuple[float, float, int]:
        """The seconds in computing and in collectives, and the bytes of staging."""
        if (found := self._priced.get(instruction)) is None:
            found = self._priced[instruction] = self._measure(instruction)
        return found

    def _measure(self, instruction: Instruction) -> tuple[float, float, int]:
        if isinstance(instruction, Nested):
            prices = list(map(self._price, instruction.body))
            return sum(each[0] for each in prices), sum(each[1] for each in prices), 0
        if (usage := instruction.usage(self.nbytes)) is None:
            return 0.0, 0.0, 0
        if usage.collective:
            kind, mesh_dim, size = usage.collective
            seconds = self.op_costs.collective(kind, size, mesh_dim) * (self.op_costs.mesh.size(mesh_dim) > 1)
            return 0.0, seconds, usage.staging
        (read, written, _, _), kernel, op = usage, getattr(instruction, "kernel", None), instruction.op
        widening = 0.0
        if kernel in _LOOK_UPS:
            read = written
        elif isinstance(instruction, AccumulateRows):
            written /= self.microbatches
        elif isinstance(instruction, Accumulate):
            written = accumulated(written, read, self.microbatches)
            if usage.staging:  # the matmul's result is widened by an op of its own
                widening, written = self.op_costs.kernel(None, None, 0.0, usage.staging + written, 0.0), usage.staging
        tensors = [*instruction.operands, *instruction.results]
        if operations := instruction.arithmetic * self.flops[op.index] if op else 0.0:
            operations *= self._share(tensors) * self.op_costs.redundancy(self.graph, op)
            if kernel in _MATMULS or isinstance(instruction, AccumulateMatmul):
                operations *= self.op_costs.misalignment(tensors[0].dtype, self._widths(instruction.operands))
        dtype = tensors[0 if operations else -1].dtype if tensors else None
        return self.op_costs.kernel(kernel, dtype, operations, read + written, written) + widening, 0.0, usage.staging

    def _widths(self, matrices: Sequence[Local]) -> Iterator[int]:
        """A rank's sizes of the dimensions that hold no samples."""
        for local in matrices:
            first = 0
            for factors in local.dims:
                if factors and not any(factor.batch for factor in factors):
                    yield self.elements((factors,), tuple(max(each - first, -1) for each in local.layout))
                first += len(factors)

    def _share(self, tensors: Sequence[Local]) -> float:
        """The part of an op's arithmetic that falls to a rank."""
        parts: dict[tuple[Local, int], int] = defaultdict(lambda: 1)
        for axis, size in enumerate(self.sizes):
            if local := next((local for local in tensors if local.layout[axis] >= 0), None):
                factor = factors_of(local.dims)[local.layout[axis]][1]
                parts[local, local.layout[axis]] *= size if factor.batch else self._without_batch[axis]
        units = ((self.graph.hint(factors_of(x.dims)[i][1].units), count) for (x, i), count in parts.items())
        return math.prod(-(-total // count) / max(total, 1) for total, count in units)


def _calls(instruction: Instruction) -> float:
    """The host's time for it, in launches of one op."""
    if isinstance(instruction, Nested):
        return sum(map(_calls, instruction.body))
    if isinstance(instruction, Handover):
        return 0.0
    plain = isinstance(instruction, Compute) and getattr(instruction.kernel, "namespace", "") == "aten"
    return 1.0 if plain or isinstance(instruction, AccumulateTensor) else _LONG_CALL


def instruction_costs(
    context: DistributedContext, cluster: Cluster, strategy: Strategy | None = None
) -> InstructionCosts:
    """The cost model for the programs of a completed context."""
    operations = [flops(context.graph, op, rule) for op, rule in zip(context.graph.ops, context.rules)]
    op_costs, sizes = OpCostModel(cluster, context.mesh, strategy), [axis.size for axis in context.axes]
    return InstructionCosts(context.graph, operations, op_costs, sizes, context.state.microbatches)
