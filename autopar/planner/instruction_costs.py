"""The time and the peak memory of a list of instructions. The search and the finalists are both priced here.

costs = InstructionCosts(graph, flops, prices, axis_sizes=(8, 4), microbatches=4)
costs.work(forward, backward, weight).activations
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch

from autopar.ir.context import DistributedContext
from autopar.ir.graph import Graph
from autopar.ir.instructions import Accumulate, AccumulateRows, Aliasing, Instruction, Nested, Restore, Send, Stash
from autopar.ir.layout import Dims, Layout, factors_of
from autopar.ir.program import Local
from autopar.planner.cluster import Cluster
from autopar.planner.cost import Work
from autopar.planner.prices import Prices, accumulated, flops

aten = torch.ops.aten
_LOOK_UPS = frozenset({aten.embedding.default, aten.gather.default, aten.index.Tensor, aten.index_select.default})


class InstructionCosts:
    """For the rank with the largest shards. `flops` are the whole ops', and `axis_sizes` go with the layouts."""

    def __init__(
        self, graph: Graph, flops: Sequence[float], prices: Prices, axis_sizes: Sequence[int], microbatches: int
    ):
        self.graph, self.flops, self.prices, self.sizes, self.microbatches = (
            graph,
            flops,
            prices,
            axis_sizes,
            microbatches,
        )
        self._elements: dict[tuple[Dims, Layout], int] = {}
        self._bytes: dict[Local, int] = {}
        self._priced: dict[Instruction, tuple[float, float, int]] = {}

    def elements(self, dims: Dims, layout: Layout) -> int:
        if (found := self._elements.get((dims, layout))) is None:
            found = 1
            for index, (_, factor) in enumerate(factors_of(dims)):
                parts = math.prod([size for size, placement in zip(self.sizes, layout) if placement == index])
                found *= -(-self.graph.hint(factor.units) // parts) * self.graph.hint(sum(factor.widths))
            self._elements[dims, layout] = found
        return found

    def nbytes(self, local: Local) -> int:
        if (found := self._bytes.get(local)) is None:
            found = self._bytes[local] = (
                self.elements(local.dims, local.layout) * local.dtype.itemsize if local.dtype else 0
            )
        return found

    def seconds(self, instructions: Sequence[Instruction]) -> float:
        return sum([computing + waiting for computing, waiting, _ in map(self._price, instructions)])

    def work(self, forward: list[Instruction], backward: list[Instruction], weight: list[Instruction]) -> Work:
        """One micro-batch through these programs."""
        instructions = [*forward, *backward, *weight]
        levels, first, second = self._levels(instructions), 2 * len(forward), 2 * (len(forward) + len(backward))
        return Work(
            *map(self.seconds, (forward, backward, weight)),  # type: ignore[call-arg]
            communication=sum([self._price(each)[1] for each in instructions]),
            activations=levels[first],
            deferred=levels[second],
            working=max(levels) - levels[first],
            message=sum(self.nbytes(x) for each in forward if isinstance(each, Send) for x in each.tensors),
        )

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
            return (
                0.0,
                self.prices.collective(kind, size, mesh_dim) * (self.prices.mesh.size(mesh_dim) > 1),
                usage.staging,
            )
        (read, written, _, _), kernel, op = usage, getattr(instruction, "kernel", None), instruction.op
        if kernel in _LOOK_UPS:
            read = written
        elif isinstance(instruction, AccumulateRows):
            written /= self.microbatches
        elif isinstance(instruction, Accumulate):
            written = accumulated(written, read, self.microbatches)
        tensors = [*instruction.operands, *instruction.results]
        if operations := instruction.arithmetic * self.flops[op.index] if op else 0.0:
            operations *= self._share(tensors)
        dtype = tensors[0 if operations else -1].dtype if tensors else None
        return self.prices.kernel(kernel, dtype, operations, read + written, written), 0.0, 0

    def _share(self, tensors: Sequence[Local]) -> float:
        """The part of an op's arithmetic that falls to a rank."""
        parts: dict[tuple[Local, int], int] = defaultdict(lambda: 1)
        for axis, size in enumerate(self.sizes):
            if local := next((local for local in tensors if local.layout[axis] >= 0), None):
                parts[local, local.layout[axis]] *= size
        units = ((self.graph.hint(factors_of(x.dims)[i][1].units), count) for (x, i), count in parts.items())
        return math.prod(-(-total // count) / max(total, 1) for total, count in units)

    def _levels(self, instructions: list[Instruction]) -> list[int]:
        """The bytes alive before the first instruction, and then during and after each."""
        owners: dict[Local | str, Local | None] = {}  # whose memory each tensor or stash uses; None if that lives on
        changes, last = [0] * (2 * len(instructions) + 1), dict[Local | None, int]()
        for index, instruction in enumerate(instructions):
            for operand in instruction.operands:
                last[owners.get(operand)] = index
            if instruction.aliasing is Aliasing.FRESH:
                staging = self._price(instruction)[2]
                changes[2 * index + 1] += staging
                changes[2 * index + 2] -= staging
                for result in instruction.results:
                    owners[result], last[result] = result, index
                    changes[2 * index + 1] += self.nbytes(result)
            elif instruction.aliasing is Aliasing.OPERAND:
                owners.update(dict.fromkeys(instruction.results, owners.get(instruction.operands[0])))
            elif isinstance(instruction, Stash):
                owners[instruction.key] = owners.get(instruction.tensor)
            elif isinstance(instruction, Restore):
                owners[instruction.results[0]] = owners.get(instruction.key)
        for owner, index in last.items():
            if owner is not None:
                changes[2 * index + 2] -= self.nbytes(owner)
        return list(accumulate(changes))


def instruction_costs(context: DistributedContext, cluster: Cluster) -> InstructionCosts:
    """For the programs of a completed context."""
    operations = [flops(context.graph, op, rule) for op, rule in zip(context.graph.ops, context.rules)]
    sizes = [axis.size for axis in context.axes]
    return InstructionCosts(context.graph, operations, Prices(cluster, context.mesh), sizes, context.state.microbatches)
