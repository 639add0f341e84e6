"""Both kinds of line, on real ranks in an order that is not the group's, against the sums and joins written out."""

import torch
import torch.distributed as dist

import autopar
from autopar.runtime.process_groups import DirectLine, NativeLine
from tests.ranks import run_ranks
from tests.reference import GPT2_PINS, assert_trains_alike, gpt2, text_batch

ORDER = [2, 0, 1]


def blocks(sender, receiver):
    """Large, small, strided and empty ones, of sizes that differ by receiver."""
    generator = torch.Generator().manual_seed(3 * sender + receiver)
    shapes = [(40_000 + receiver,), (3, receiver), (2, 5)]
    return [torch.randint(100, shape[::-1], generator=generator).double().t() for shape in shapes]


def empty(like):
    return [torch.empty_like(block) for block in like]


def collectives():
    member, members = ORDER.index(dist.get_rank()), range(3)
    for kind in (DirectLine, NativeLine):
        line = kind(dist.group.WORLD, ORDER, member)
        expected = [blocks(other, other) for other in members]
        into = [empty(each) for each in expected]
        line.all_gather(blocks(member, member), into)()
        torch.testing.assert_close(into, expected)

        sent, expected = [blocks(member, other) for other in members], [blocks(other, member) for other in members]
        into = [empty(each) for each in expected]
        line.all_to_all(sent, into, sent[0][0])()
        torch.testing.assert_close(into, expected)
        line.reduce_scatter(sent, into[0])()
        torch.testing.assert_close(into[0], [sum(column) for column in zip(*expected)])

        for size in (5, 100_000):
            assert line.all_reduce(torch.full((size,), member + 1.0), "sum")().eq(6).all()
            assert line.all_reduce(torch.full((size,), member + 1.0), "max")().eq(3).all()
            assert line.broadcast(torch.full((size,), member), 1)().eq(1).all()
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
