"""How a tensor lies on a mesh.

A tensor dimension is a list of *factors*, outermost first. A layout says, for each *axis*, which factor that axis
shards, or that the tensor is replicated or partial along it. The axes are the mesh's dimensions, less `pp` and those
of size 1, and then the micro-batches: a mesh dimension in time.

    x: [batch * sequence, 3 * heads * width]
    dims   = ((Factor(7, batch=True), Factor(5)), (Factor(heads, widths=(width, width, width)),))
    layout = (0, 2, 0)      # dp shards the batch, tp the heads of all three sections, the micro-batches the batch again
"""

import enum
import math
from functools import cache
from typing import Any, NamedTuple

from autopar.ir.mesh import PIPELINE, Mesh

Size = Any  # an int, or a sympy expression over the symbolic input sizes

# A placement is one of these, or the index of the sharded factor among all of the tensor's factors.
REPLICATED = -1
PARTIAL = -2
PARTIAL_MAX = -3
PARTIAL_MIN = -4
REDUCTIONS = {PARTIAL: "sum", PARTIAL_MAX: "max", PARTIAL_MIN: "min"}

Layout = tuple[int, ...]


class Factor(NamedTuple):
    """Part of a dimension, sharded by its `units`. A fused one has sections, with `widths` elements a unit in each."""

    units: Size
    widths: tuple[Size, ...] = (1,)
    batch: bool = False
    mirrored: bool = False  # a causal sequence, of which `cp` gives each rank an early part and a late one

    @property
    def size(self) -> Size:
        return self.units * sum(self.widths)


Dims = tuple[tuple[Factor, ...], ...]


class Role(enum.Enum):
    DATA = "data"
    CONTEXT = "context"
    TENSOR = "tensor"
    FREE = "free"
    TIME = "time"


class Axis(NamedTuple):
    name: str
    size: int
    role: Role

    @property
    def may_shard_batch(self) -> bool:
        return self.role not in (Role.TENSOR, Role.CONTEXT)


MICROBATCH, CONTEXT, EXPERTS = "microbatch", "cp", "ep"
# `ep` is a data dimension that also shards the experts.
_ROLES = {
    **dict.fromkeys(("dp", "dp_replicate", "dp_shard", EXPERTS), Role.DATA),
    CONTEXT: Role.CONTEXT,
    "tp": Role.TENSOR,
}


def axes_of(mesh: Mesh, microbatches: int = 1) -> tuple[Axis, ...]:
    return _axes(mesh.dim_names, mesh.shape, microbatches)


@cache
def _axes(names: tuple[str, ...], shape: tuple[int, ...], microbatches: int) -> tuple[Axis, ...]:
    spatial = [(name, size) for name, size in zip(names, shape) if name != PIPELINE and size > 1]
    axes = (Axis(name, size, _ROLES.get(name, Role.FREE)) for name, size in spatial)
    return (*axes, Axis(MICROBATCH, microbatches, Role.TIME))


@cache
def factors_of(dims: Dims) -> tuple[tuple[int, Factor], ...]:
    """Each factor with its tensor dimension, in the order that placements count them."""
    return tuple((dim, factor) for dim, factors in enumerate(dims) for factor in factors)


def shape_of(dims: Dims) -> tuple[Size, ...]:
    return tuple(math.prod(factor.size for factor in factors) for factors in dims)


def placed(layout: Layout, axis: int, placement: int) -> Layout:
    return (*layout[:axis], placement, *layout[axis + 1 :])


def sharding_axes(layout: Layout, factor: int) -> tuple[int, ...]:
    """The axes that shard one factor. Earlier axes make the coarser splits."""
    return tuple(axis for axis, placement in enumerate(layout) if placement == factor)


def spec_of(dims: Dims, layout: Layout, axes: tuple[Axis, ...]) -> tuple[Any, ...]:
    """Per tensor dimension: None, the name of the mesh dimension that shards it, or a tuple of names."""
    names: list[list[str]] = [[] for _ in dims]
    for index, (dim, _) in enumerate(factors_of(dims)):
        names[dim] += [axes[axis].name for axis in sharding_axes(layout, index) if axes[axis].role is not Role.TIME]
    return tuple(None if not own else own[0] if len(own) == 1 else tuple(own) for own in names)
