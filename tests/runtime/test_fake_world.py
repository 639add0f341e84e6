"""The fake mesh reports what would hang or go wrong on real ranks."""

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime.fake_world import FakeWorld
from tests.reference import llama, text_batch


def run(work, **sizes):
    world = FakeWorld(autopar.FakeMesh(**sizes))
    return world.run(lambda rank: work(rank, world.communicators[rank]))


def test_deadlock():
    with pytest.raises(autopar.Error, match=r"Deadlock: rank 0 waits .*rank 1 waits"):
        run(lambda rank, ranks: ranks.receive(torch.zeros(1), 1 - rank)(), pp=2)


def test_mismatched_collective():
    with pytest.raises(autopar.Error, match="Mismatched collective along tp"):
        run(lambda rank, ranks: ranks.all_reduce(torch.zeros(rank + 1), "tp", "sum")(), tp=2)


def test_collective_that_nobody_joins():
    with pytest.raises(autopar.Error, match=r"Ranks \[1\] never joined"):
        run(lambda rank, ranks: rank or ranks.all_reduce(torch.zeros(1), "tp", "sum"), tp=2)


def test_too_many_ranks():
    with pytest.raises(autopar.Error, match="at most 512 ranks"):
        FakeWorld(autopar.FakeMesh(dp=1024))


calls = []


@torch.library.custom_op("fake_world_test::count_calls", mutates_args=())
def count_calls(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + len(calls)


count_calls.register_fake(torch.empty_like)


class Unsteady(nn.Linear):
    def forward(self, x):
        return super().forward(count_calls(x)).sum()


def test_replicas_that_disagree():
    model = autopar.compile(Unsteady(3, 3), autopar.FakeMesh(tp=2), strategy=autopar.Strategy(search="none"))
    with pytest.raises(autopar.Error, match="replicas of the loss"):
        model.step(torch.ones(2, 3))


def pipelined():
    return autopar.compile(llama(), autopar.FakeMesh(pp=2), strategy=autopar.Strategy(microbatches=4, schedule="1f1b"))


def test_an_error_names_rank_action_and_microbatch():
    model, batch = pipelined(), text_batch()
    batch["input_ids"][5, 0] = 1000
    with pytest.raises(autopar.Error, match=r"Rank 0 failed in action 0F2 \(micro-batch 2\): IndexError"):
        model.step(**batch)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.step(**text_batch()).isfinite()
