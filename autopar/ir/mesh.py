"""Meshes: named grids of ranks.

>>> mesh = FakeMesh(pp=2, tp=2)
>>> mesh.select(pp=1).process_ids
(2, 3)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.errors import PlanError, nearest

PIPELINE = "pp"
UNSHAPED = "devices"
MAX_RANKS = 1 << 17


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """Process ids, row-major over named dimensions. A bare count is the one dimension `devices`, yet to be shaped."""

    dim_names: tuple[str, ...]
    shape: tuple[int, ...]
    process_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.dim_names) != len(self.shape) or len(set(self.dim_names)) != len(self.dim_names):
            raise PlanError(f"A mesh of shape {self.shape} needs one distinct name a dimension, not {self.dim_names}.")
        ids = self.process_ids
        if not ids or len(set(ids)) != len(ids) or len(ids) != math.prod(self.shape) or min(ids) < 0:
            raise PlanError(f"A mesh of shape {self.shape} needs that many distinct process ids, each 0 or more.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.dim_names, self.shape, self.process_ids

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in zip(self.dim_names, self.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def unshaped(self) -> bool:
        return self.dim_names == (UNSHAPED,)

    def size(self, name: str | None = None) -> int:
        """The number of ranks along a dimension (1 if there is none of that name), or in all."""
        return len(self.process_ids) if name is None else dict(zip(self.dim_names, self.shape)).get(name, 1)

    def coordinates(self, rank: int) -> dict[str, int]:
        if rank not in self.process_ids:
            raise PlanError(f"Rank {rank} is not one of the {self.size()} ranks of the mesh ({self}).")
        return dict(zip(self.dim_names, map(int, np.unravel_index(self.process_ids.index(rank), self.shape))))

    def select(self, **indices: int) -> "Mesh":
        """The sub-mesh at the given indices, without those dimensions."""
        for name, index in indices.items():
            if name not in self.dim_names:
                raise PlanError(f"The mesh has no dimension {name!r}. Nearest: {nearest(name, self.dim_names)}.")
            if not 0 <= index < self.size(name):
                raise PlanError(f"{name}={index} is outside the mesh ({self}). Indices start at 0.")
        ids = np.reshape(self.process_ids, self.shape)[tuple(indices.get(n, slice(None)) for n in self.dim_names)]
        return Mesh(tuple(n for n in self.dim_names if n not in indices), ids.shape, tuple(ids.ravel().tolist()))

    def axis_group(self, rank: int, name: str) -> tuple[int, ...]:
        """The ranks that differ from `rank` along one dimension alone, in order."""
        return self.select(**{n: index for n, index in self.coordinates(rank).items() if n != name}).process_ids

    def reshaped(self, **sizes: int) -> "Mesh":
        return Mesh(tuple(sizes), tuple(sizes.values()), self.process_ids)


def describe_mesh(ids: Any, dim_names: Sequence[str] | None, sizes: dict[str, int]) -> tuple[Any, Any, Any]:
    if isinstance(ids, int) and not sizes:
        ids, sizes = None, {dim_names[0] if dim_names else UNSHAPED: ids}
    if (ids is None) == (not sizes):
        raise PlanError("Write a mesh as sizes, (dp=2, tp=4), or as ids, ([[0, 1], [2, 3]], dim_names=('dp', 'tp')).")
    if sizes:
        for name, size in sizes.items():
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise PlanError(f"The mesh dimension {name}={size!r} must be a whole number, 1 or more.")
        if math.prod(sizes.values()) > MAX_RANKS:
            raise PlanError(f"A mesh has at most {MAX_RANKS} ranks, not {math.prod(sizes.values())}.")
        return tuple(sizes), tuple(sizes.values()), tuple(range(math.prod(sizes.values())))
    try:
        grid = np.array(ids).astype(int, casting="safe")
    except (TypeError, ValueError) as error:
        raise PlanError(f"Process ids must be a rectangular grid of whole numbers, not {ids!r}.") from error
    names = tuple(dim_names) if dim_names else tuple(f"dim{index}" for index in range(grid.ndim))
    return names, grid.shape, tuple(grid.ravel().tolist())


class FakeMesh(Mesh):
    """A mesh whose ranks all run in this process, with real arithmetic."""

    def __init__(self, process_ids: Any = None, dim_names: Sequence[str] | None = None, **sizes: int) -> None:
        super().__init__(*describe_mesh(process_ids, dim_names, sizes))
