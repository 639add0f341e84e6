"""How a call's tensors are split over the data ranks, with `inputs="local"`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch

from autopar.completion import batch_dims
from autopar.distributed.peers import Peers
from autopar.distributed.process_world import own_group
from autopar.errors import ExecutionError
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
    ids = ids.reshape(math.prod(map(mesh.size, dims)), -1)  # a row for each data rank
    return (ids.flatten().argsort() // ids.shape[1]).tolist()


@cache
def data_group(mesh: Mesh, ranks: Peers) -> Any:
    """The process group of this rank and its counterparts on the other data ranks. All ranks call it."""
    with ranks.waiting():
        return own_group(mesh, data_dims(mesh), ranks.timeout)


@dataclass(frozen=True, eq=False)
class BatchSplit:
    """The shapes that each data rank passed. A global batch counts as that of a single data rank."""

    shapes: tuple[Mapping[str, Shape], ...]  # by data rank: its own lengths, with the global batch size
    dims: Mapping[str, int]  # of the inputs that hold samples
    counts: tuple[int, ...] | None = None  # of each data rank's samples, with local inputs
    strides: Mapping[str, StridePattern] = field(default_factory=dict)  # of the inputs that are not contiguous

    @cached_property
    def longest(self) -> dict[str, Shape]:
        return {name: tuple(map(max, zip(*(each[name] for each in self.shapes)))) for name in self.shapes[0]}

    @property
    def samples(self) -> int:
        """Of the global batch."""
        return max((self.longest[name][dim] for name, dim in self.dims.items()), default=1)

    @cached_property
    def variable_length(self) -> list[tuple[str, int]]:
        """The dimensions whose lengths differ between data ranks."""
        return [
            (name, dim)
            for name, shape in self.longest.items()
            for dim, size in enumerate(shape)
            if any(each[name][dim] != size for each in self.shapes)
        ]


def split_batch(passed: Sequence[Mapping[str, Shape]], given: Mapping[str, int | None]) -> BatchSplit:
    """The split for each data rank's shapes. Two dimensions are equally long only if they are so on every rank."""
    batch_dims(passed[0], given)  # reports a wrong dimension with a shape that the user knows
    lengths = {name: list(zip(*(each[name] for each in passed))) for name in passed[0]}
    if not (dims := batch_dims(lengths, given)):
        raise ExecutionError('With inputs="local" some tensor argument must hold samples. Name it in batch_dims.')
    counts = Counter(lengths[name][dim] for name, dim in dims.items()).most_common(1)[0][0]
    for name in lengths:
        found = [each[name] for each in passed]
        if lengths[name][dims[name]] != counts if name in dims else len(set(found)) > 1:
            raise ExecutionError(
                f"The data ranks passed {counts} samples, but {name!r} has the shapes {found}. "
                "An argument must have one entry a sample, or be the same on all ranks. Say which in batch_dims."
            )
    fullest = passed[counts.index(max(counts))]  # A rank without samples has no lengths of its own.
    shapes = [
        {
            name: tuple(sum(counts) if dim == dims.get(name) else size for dim, size in enumerate(shape))
            for name, shape in (each if count else fullest).items()
        }
        for each, count in zip(passed, counts)
    ]
    return BatchSplit(tuple(shapes), dims, counts)
