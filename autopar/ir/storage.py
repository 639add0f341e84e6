"""Where a parameter is kept between steps. The first plan fixes this for good."""

from dataclasses import dataclass

from autopar.ir.geometry import Coordinates, Grid, Runs
from autopar.ir.layout import REPLICATED, Dims, Layout, axes_of
from autopar.ir.mesh import PIPELINE, Mesh


@dataclass(frozen=True)
class Storage:
    """A layout without partial placements, on the pipeline ranks `holders`. Other ranks hold nothing.

    Several holders (a tied weight) and replicated axes hold equal copies.
    """

    mesh: Mesh
    dims: Dims
    layout: Layout
    holders: tuple[int, ...]

    @property
    def grid(self) -> Grid:
        return Grid(axes_of(self.mesh))

    def holds(self, rank: int) -> bool:
        return self.mesh.coordinates(rank).get(PIPELINE, 0) in self.holders

    def owns(self, rank: int) -> bool:
        """Whether `rank` has the first copy of its elements: over all ranks, each element is owned once."""
        first = all(index == 0 for index, own in zip(locate(self.mesh, rank), self.layout) if own == REPLICATED)
        return first and self.mesh.coordinates(rank).get(PIPELINE, 0) == self.holders[0]

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return self.grid.local_shape(self.dims, self.layout, locate(self.mesh, rank)) if self.holds(rank) else (0,)

    def ranges(self, rank: int) -> tuple[Runs, ...]:
        """Per dimension, the global indices of a holder's local tensor, in its order."""
        return self.grid.ranges(self.dims, self.layout, locate(self.mesh, rank))


def locate(mesh: Mesh, rank: int) -> Coordinates:
    """A rank's index along each axis, at micro-batch 0."""
    coordinates = mesh.coordinates(rank)
    return (*(coordinates[axis.name] for axis in axes_of(mesh)[:-1]), 0)
