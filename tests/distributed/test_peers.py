"""The exchange among all ranks: its results, its number of messages, and the checks that ride on it."""

import math

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.distributed import peers
from autopar.distributed.checksums import checksum, device_checksum
from autopar.frontend import announcement
from tests.ranks import run_ranks
from tests.script import batch, compiled, language


@pytest.mark.parametrize("size", [1, 2, 8, 9, 100, 4096, 131072])
def test_few_messages_bring_every_block_once(size):
    rounds = list(peers.rounds(size))
    assert [0, *(d + i for each in rounds for d, count in each for i in range(count))] == list(range(size))
    assert all(count <= each[0][0] for each in rounds for _, count in each)  # only what the sender has by then
    assert sum(map(len, rounds)) <= 7 * math.ceil(math.log(size, 8) - 1e-9)


def in_several_rounds():
    peers._RADIX, rank = 2, dist.get_rank()
    ranks = peers.peers(30)
    first = ranks.post([rank])
    second = ranks.post([rank, -rank])
    assert second().tolist() == [[each, -each] for each in range(5)] and first().tolist() == [
        [each] for each in range(5)
    ]
    assert ranks.objects("x" * 1000 * rank) == ["x" * 1000 * each for each in range(5)]
    with pytest.raises(autopar.Error, match="are in different calls"):
        ranks.objects(None) if rank == 3 else ranks.post([0])()


def test_five_ranks_in_several_rounds():
    run_ranks(in_several_rounds, 5)


@pytest.mark.parametrize("of", [lambda x: checksum([x]), lambda x: int(device_checksum(x))], ids=["host", "device"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(3, 5), (20_001,), (300, 70), (6, 3, 40, 40)])
def test_a_checksum_sees_values_and_order_but_not_strides(of, dtype, shape):
    x = torch.randint(2, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert of(x) == of(torch.stack([x, x], -1)[..., 0])
    changed = x.clone()
    changed.view(-1)[-1] = x.view(-1)[-1] == 0
    assert len({of(x), of(changed), of(x.flip(0)), of(x.roll(1, -1))}) == 4


def values_on_a_device(folder):
    announcement._on_a_device = lambda tensors: {name: x for name, x in tensors.items() if not x.is_meta}
    rank = dist.get_rank()
    model = compiled(language(), autopar.ProcessMesh(dp=2))
    with pytest.raises(autopar.Error, match=r"the values of 'ids'.*DistributedSampler"):
        model.step(*batch(seed=rank))
    assert model.head.weight.grad is None
    for following in (lambda: model.step(*batch()), lambda: autopar.save(folder, model)):
        model.step(*batch())
        model.step(*batch(seed=rank))
        with pytest.raises(autopar.Error, match="the values of 'ids' in the latest step"):
            following()
    model = compiled(language(), autopar.ProcessMesh(dp=2), inputs="local")
    for step in range(3):
        model.step(*batch(seed=rank + step))


def test_inputs_on_a_device_are_compared_at_once_in_a_first_step_and_then_one_call_late(tmp_path):
    run_ranks(values_on_a_device, 2, tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()
