"""Shards against index sets found by brute force."""

import itertools
import math
import random

import pytest
import torch

from autopar.ir.geometry import Grid
from autopar.ir.layout import REPLICATED, Axis, Factor, Role, factors_of, placed, shape_of


def held_units(factor, axes, cutting, at):
    units = torch.arange(factor.units)
    if not factor.batch:
        for axis in cutting:
            units = [*units.chunk(axes[axis].size), *[units[:0]] * axes[axis].size][at[axis]]
        return set(units.tolist())
    ranks = itertools.product(range(axes[0].size), range(axes[1].size))
    cells = {
        (*rank, index): cell
        for rank, rows in zip(ranks, units.tensor_split(axes[0].size * axes[1].size))
        for index, cell in enumerate(rows.tensor_split(axes[2].size))
    }
    return {u for place, cell in cells.items() if all(place[a] == at[a] for a in cutting) for u in cell.tolist()}


def held_indices(dims, layout, axes, at):
    kept = [[] for _ in dims]
    for index, (dim, factor) in enumerate(factors_of(dims)):
        units = held_units(factor, axes, [axis for axis, cut in enumerate(layout) if cut == index], at)
        kept[dim].append(
            [unit in units for width in factor.widths for unit in range(factor.units) for _ in range(width)]
        )
    return [[index for index, flags in enumerate(itertools.product(*each)) if all(flags)] for each in kept]


def shard(whole, indices):
    for dim, picked in enumerate(indices):
        whole = whole.index_select(dim, torch.tensor(picked, dtype=torch.int64))
    return whole


@pytest.mark.parametrize("seed", range(40))
def test_shards_splits_and_joins(seed):
    chance = random.Random(seed)
    axes = tuple(Axis(name, chance.randint(1, 3), role) for name, role in zip("abc", (Role.DATA, Role.DATA, Role.TIME)))
    factors = [Factor(chance.randint(2, 9), batch=True), Factor(chance.randint(2, 7)), Factor(3, (2, 1, 1))]
    chance.shuffle(factors)
    boundary = chance.randint(0, 3)
    dims, grid = (tuple(factors[:boundary]), tuple(factors[boundary:])), Grid(axes, (0, 1, 2))
    layout = tuple(chance.randrange(-1, 3) for _ in axes)
    whole = torch.arange(math.prod(shape_of(dims))).view(shape_of(dims))
    copies = torch.zeros(whole.numel(), dtype=torch.int64)
    for at in itertools.product(*(range(axis.size) for axis in axes)):
        indices = held_indices(dims, layout, axes, at)
        assert [[i for run in runs for i in range(*run)] for runs in grid.ranges(dims, layout, at)] == indices
        assert grid.local_shape(dims, layout, at) == tuple(map(len, indices))
        copies[shard(whole, indices).flatten()] += 1
        for axis, cut in enumerate(layout):
            if cut >= 0 and (factors[cut].batch or cut not in layout[axis + 1 :]):
                split = grid.split(dims, layout, axis, at)
                gathered = shard(whole, held_indices(dims, placed(layout, axis, REPLICATED), axes, at))
                members = [placed(at, axis, member) for member in range(axes[axis].size)]
                parts = [shard(whole, held_indices(dims, layout, axes, member)) for member in members]
                assert all(torch.equal(split.take(gathered, member), part) for member, part in enumerate(parts))
                assert torch.equal(split.join(parts), gathered)
    assert set(copies.tolist()) == {math.prod(axis.size for axis, cut in zip(axes, layout) if cut == REPLICATED)}
