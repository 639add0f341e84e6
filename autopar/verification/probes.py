"""Records what every op of a step gives, on every rank of a fake mesh and in every micro-batch."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autopar.distributed.communicator import REDUCERS
from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.graph import Value
from autopar.ir.instructions import Compute
from autopar.ir.layout import PARTIAL, REDUCTIONS, Dims, Layout
from autopar.ir.program import Query
from autopar.passes.lowered import Lowered


def _position(grid: Grid, dims: Dims, layout: Layout, at: Coordinates) -> Any:
    return grid, dims, layout, at


def _take(grid: Grid, dims: Dims, layout: Layout, at: Coordinates, full: Tensor) -> Tensor:
    if max(layout) >= 0:
        for dim, runs in enumerate(grid.ranges(dims, layout, at)):
            pieces = [full.narrow(dim, start, stop - start) for start, stop in runs]
            full = torch.cat(pieces, dim) if pieces else full.narrow(dim, 0, 0)
    return full


class Probes:
    def __init__(self) -> None:
        self._grid: Any = None
        self._seen: dict[int, dict[tuple[Dims, Layout, Coordinates], Tensor]] = defaultdict(dict)

    def insert(self, lowered: Lowered) -> None:
        """Adds an instruction that records each result of each op. Call it straight after the partitioner."""

        @torch.compiler.disable
        def probe(index: int, tensor: Tensor, position: Any) -> None:
            self._grid = position[0]
            self._seen[index].setdefault(position[1:], tensor.clone())

        instructions = []
        for each in lowered.instructions:
            instructions.append(each)
            for local in each.results:
                if each.op and local.dtype and local.value in each.op.results and local.dtype == local.value.dtype:
                    position = Query(_position, (local.dims, local.layout), positional=True)
                    made = local.layout == lowered.context.layout(local.value)
                    if made and local.dims == lowered.context.dims(local.value):
                        instructions.append(Compute(probe, (local.value.index, local, position), {}, place=each.place))
        lowered.instructions = instructions

    def value(self, value: Value) -> Tensor | None:
        """The full value, from a run on one device."""
        return next(iter(self._seen[value.index].values()), None)

    def pieces(self, value: Value) -> Iterator[tuple[Tensor, Callable[[Tensor], Tensor]]]:
        """Each rank's shard, with partial results reduced, and a function that takes that shard from the full value."""
        groups = defaultdict(list)
        for (dims, layout, at), tensor in self._seen[value.index].items():
            shared = tuple(0 if placement <= PARTIAL else index for placement, index in zip(layout, at))
            groups[dims, layout, shared].append(tensor)
        for (dims, layout, at), tensors in groups.items():
            members = [axis.size for axis, placement in zip(self._grid.axes, layout) if placement <= PARTIAL]
            if len(tensors) == torch.Size(members).numel():
                combine: Any = REDUCERS[REDUCTIONS.get(min(layout), "sum")]
                reduced = functools.reduce(combine, tensors)
                yield reduced, functools.partial(_take, self._grid, dims, layout, at)
