"""Both kinds of axis group, on real ranks in an order that is not the group's, against sums and joins written out."""

import itertools

import torch
import torch.distributed as dist

import autopar
from autopar.distributed.axis_groups import AxisGroup, DirectAxisGroup
from tests.ranks import run_ranks
from tests.reference import GPT2_PINS, assert_trains_alike, gpt2, text_batch

ORDER = [2, 0, 1]


DTYPES = [torch.float64, torch.bfloat16, torch.complex64, torch.int16, torch.bool, torch.uint32, torch.float8_e4m3fn]


def table(sender, dtype, width):
    numbers = torch.randint(3, (3, width), generator=torch.Generator().manual_seed(sender))
    return (numbers * (1 + 1j) if dtype.is_complex else numbers).to(dtype)


def same(found, expected):
    return torch.equal(found.view(torch.uint8), expected.to(found.dtype).contiguous().view(torch.uint8))


def collectives():
    member = ORDER.index(dist.get_rank())
    for kind, dtype, width in itertools.product((DirectAxisGroup, AxisGroup), DTYPES, (5, 40_000)):
        group = kind(dist.group.WORLD, ORDER, member, torch.device("cpu"))
        everyones = torch.stack([table(other, dtype, width) for other in range(3)])
        mine, rows = everyones[member], torch.empty(3, width, dtype=dtype)
        wide = everyones.to(torch.complex128 if dtype.is_complex else torch.float64)
        rows[member] = mine[0]
        group.all_gather(rows[member], rows)()
        assert same(rows, everyones[:, 0])
        group.all_to_all(mine, rows)()
        assert same(rows, everyones[:, member])
        parts = [everyones[other, member, :5].expand((other + member) % 3, 5) for other in range(3)]
        sizes, into = [len(part) for part in parts], torch.empty(3, 5, dtype=dtype)
        sent = torch.cat([mine[other, :5].expand(size, 5) for other, size in enumerate(sizes)])
        group.exchange(sent, into, (sizes, sizes))()
        assert same(into, torch.cat(parts))
        group.reduce_scatter(mine, rows[0])()
        assert same(rows[0], wide[:, member].sum(0))
        assert same(group.all_reduce(mine.clone(), "sum")(), wide.sum(0))
        assert dtype.is_complex or same(group.all_reduce(mine.clone(), "max")(), wide.amax(0))
        assert same(group.broadcast(mine.clone(), 1)(), everyones[1])
    for kind, width in itertools.product((DirectAxisGroup, AxisGroup), (5, 40_000)):
        everyones = torch.stack([table(other, torch.float64, width)[0] for other in range(3)])
        everyones.diagonal().fill_(torch.nan)
        group = kind(dist.group.WORLD, ORDER, member, torch.device("cpu"))
        for reduction, expected in (("max", everyones.amax(0)), ("min", everyones.amin(0))):
            found = group.all_reduce(everyones[member].clone(), reduction)()
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    mesh = autopar.ProcessMesh(ORDER, dim_names=("tp",))
    assert_trains_alike(gpt2(1), mesh, kwargs=text_batch(), shardings=GPT2_PINS, tolerance=1e-5, steps=1)

    model = autopar.compile(
        gpt2(3), autopar.ProcessMesh(pp=3), strategy=autopar.Strategy(microbatches=2, schedule="1f1b")
    )
    with torch.profiler.profile() as profile:
        model.step(**text_batch())
    assert f"autopar {dist.get_rank()}B1" in {event.name for event in profile.events()}


def test_three_ranks():
    run_ranks(collectives, 3)


def mixed_precision():
    from torch.distributed.device_mesh import init_device_mesh

    batch, reference = text_batch(), gpt2().float()
    reference(**batch).loss.backward()
    meshes = [init_device_mesh("cpu", (2, 2), mesh_dim_names=names) for names in (("pp", "dp"), ("dp_shard", "tp"))]
    for mesh, reduce_dtype in zip(meshes, (None, torch.bfloat16)):
        strategy = autopar.Strategy(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype, zero=3, microbatches=2)
        model = autopar.compile(gpt2().float(), mesh, strategy=strategy)
        model.step(**batch)
        for found, expected in zip(model.parameters(), reference.parameters()):
            assert found.dtype == found.grad.dtype == torch.float32
            assert 0 < (found.grad.full_tensor() - expected.grad).norm() < 0.1 * expected.grad.norm()


def test_mixed_precision_on_a_device_mesh():
    run_ranks(mixed_precision, 4)
