"""Flat buffers against plain slicing, and the work that packing them takes."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.distributed.fake_world import FakeWorld
from autopar.distributed.resharding import Packing, exchange, gather, scatter
from autopar.ir.geometry import Grid, Split
from autopar.ir.layout import Axis, Factor, Role


def random_split(generator, dim, members):
    """Sections that are each chunked, or dealt at random; some members get nothing."""
    runs, extent = [[] for _ in range(members)], 0
    for _ in range(generator.randint(1, 3)):
        step, units = generator.randint(1, 3), generator.randint(1, 3 * members)
        bounds = [min(step * m, units) for m in range(members)] + [min(step * members, units)]
        if generator.random() < 0.3:
            bounds = [0, *sorted(generator.choices(range(units + 1), k=members - 1)), units]
        for member in range(members):
            runs[member] += [(extent + bounds[member], extent + bounds[member + 1])] * (
                bounds[member] < bounds[member + 1]
            )
        extent += bounds[-1]
    return Split(dim, generator.randint(1, 2), extent, generator.randint(1, 2), tuple(map(tuple, runs)))


@pytest.mark.parametrize("members", [2, 3, 5])
def test_collectives_equal_slicing(members):
    generator, world = random.Random(members), FakeWorld(autopar.FakeMesh(dp=members))
    for _ in range(60):
        splits = [random_split(generator, generator.randrange(3), members) for _ in range(generator.randint(1, 3))]
        fulls = [torch.randn(split.shape([generator.randint(1, 2) for _ in range(3)])).double() for split in splits]
        before, after = (random_split(generator, dim, members) for dim in generator.sample(range(3), 2))
        both = torch.randn(before.shape(after.shape((2, 2, 2))))

        def work(member, splits=splits, fulls=fulls, before=before, after=after, both=both):
            communicator, packing = world.communicators[member], Packing(splits, [x.shape for x in fulls], member)
            shards = [split.take(full, member) for split, full in zip(splits, fulls)]
            torch.testing.assert_close(
                gather(communicator, "dp", packing, shards, torch.float32)(), [x.float() for x in fulls]
            )
            terms, row = [(x * (member + 1)).mT.contiguous().mT for x in fulls], fulls[0].new_empty(packing.width)
            sums = [shard * members * (members + 1) / 2 for shard in shards]
            torch.testing.assert_close(scatter(communicator, "dp", packing, terms, row)(), sums)
            moved = exchange(communicator, "dp", member, before, after, before.take(both, member))()
            assert torch.equal(moved, after.take(both, member))

        world.run(work)


class Counting(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return op(*args, **kwargs or {})


class Silent:
    def __getattr__(self, name):
        return lambda *_: lambda: None


def test_the_number_of_ops_does_not_grow_with_the_group():
    def ops(members):
        grid = Grid((Axis("dp", members, Role.DATA),))
        factors = [Factor(4096), Factor(4096, (1, 1, 2)), Factor(2 * members + 3)]
        splits = [grid.split(((factor,), (Factor(2),)), (0,), 0, (0,)) for factor in factors]
        packing = Packing(splits, [(0, 2)] * 3, 0)
        shards = [torch.zeros(shape) for shape in packing.shard_shapes]
        with Counting() as counting:
            fulls = gather(Silent(), "dp", packing, shards, torch.bfloat16)()
            scatter(Silent(), "dp", packing, fulls, torch.empty(packing.width))()
        return counting.ops

    assert ops(1024) == ops(8)
