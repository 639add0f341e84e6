"""How a call's tensors are dealt over the data ranks, with `inputs="local"`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from autopar.distributed.peers import Peers, peers
from autopar.distributed.process_world import own_group
from autopar.errors import ExecutionError, PlanError
from autopar.frontend.input_strides import StridePattern
from autopar.ir.layout import Role, axes_of
from autopar.ir.mesh import Mesh

Shape = tuple[int, ...]


def data_dims(mesh: Mesh) -> list[str]:
    return [axis.name for axis in axes_of(mesh) if axis.role is Role.DATA]


def data_ranks(mesh: Mesh) -> list[int]:
    """Each process's data rank."""
    dims = data_dims(mesh)
    positions = [mesh.dim_names.index(dim) for dim in dims]
    ids = torch.tensor(mesh.process_ids).view(mesh.shape).movedim(positions, list(range(len(dims))))
    found = {
        rank: index
        for index, row in enumerate(ids.reshape(math.prod(map(mesh.size, dims)), -1).tolist())
        for rank in row
    }
    return [found[rank] for rank in sorted(found)]


def data_group(mesh: Mesh) -> Any:
    """The process group of this rank and its like on the other data ranks. All ranks call it."""
    return _data_group(mesh, peers())


@cache
def _data_group(mesh: Mesh, ranks: Peers) -> Any:
    with ranks.waiting():
        return own_group(mesh, data_dims(mesh), ranks.timeout)


def sample_dims(tensors: Mapping[str, Tensor], given: Mapping[str, int | None]) -> dict[str, int]:
    """The inputs that may have rows, with the dimension."""
    found = {}
    for name, tensor in tensors.items():
        dim = given.get(name, given.get(name.partition(".")[0], 0 if tensor.ndim else None))
        if dim is not None and not -tensor.ndim <= dim < tensor.ndim:
            raise PlanError(f"batch_dims gives {name!r} dimension {dim}, but its shape is {tuple(tensor.shape)}.")
        if dim is not None:
            found[name] = dim % tensor.ndim
    return found


@dataclass(frozen=True, eq=False)
class BatchSplit:
    """What each data rank brought. A whole batch is the deal of one rank."""

    shapes: tuple[Mapping[str, Shape], ...]  # by data rank: its own lengths, with the rows of all
    dims: Mapping[str, int]  # of the inputs that have rows
    rows: tuple[int, ...] | None = None
    strides: Mapping[str, StridePattern] = field(default_factory=dict)  # of the inputs that are not contiguous

    @cached_property
    def longest(self) -> dict[str, Shape]:
        return {name: tuple(map(max, zip(*(each[name] for each in self.shapes)))) for name in self.shapes[0]}

    @cached_property
    def variable_length(self) -> list[tuple[str, int]]:
        """The dimensions whose lengths differ between data ranks."""
        return [
            (name, dim)
            for name, shape in self.longest.items()
            for dim, size in enumerate(shape)
            if any(each[name][dim] != size for each in self.shapes)
        ]

    def own_samples(self, name: str, whole: Tensor, data_rank: int) -> Tensor:
        assert self.rows is not None
        if name not in self.dims:
            return whole
        return whole.narrow(self.dims[name], sum(self.rows[:data_rank]), self.rows[data_rank])


def split_batch(
    brought: Sequence[Mapping[str, Shape]], dims: Mapping[str, int], given: Mapping[str, int | None]
) -> BatchSplit:
    """From each data rank's shapes. By default an input has rows if its first dimension is as long as most are."""
    counts = {name: tuple(each[name][dim] for each in brought) for name, dim in dims.items()}
    stated = [name for name in dims if name in given or name.partition(".")[0] in given]
    if not counts:
        raise ExecutionError('With inputs="local" some tensor argument must have rows. Name it in batch_dims.')
    rows = Counter(counts[name] for name in stated or counts).most_common(1)[0][0]
    for name in brought[0]:
        if counts.get(name) != rows and (name in stated or len({each[name] for each in brought}) > 1):
            raise ExecutionError(
                f"The data ranks brought {rows} rows, but {name!r} has the shapes {[each[name] for each in brought]}. "
                "An argument must have one entry a row, or be the same on all ranks. Say which in batch_dims."
            )
    dims = {name: dim for name, dim in dims.items() if counts[name] == rows}
    # A rank without rows has no lengths of its own.
    fullest = brought[rows.index(max(rows))]
    shapes = [
        {
            name: tuple(sum(rows) if dim == dims.get(name) else size for dim, size in enumerate(shape))
            for name, shape in (each if count else fullest).items()
        }
        for each, count in zip(brought, rows)
    ]
    return BatchSplit(tuple(shapes), dims, rows)
