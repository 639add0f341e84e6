"""The fake mesh reports what would hang or go wrong on real ranks."""

import random
import signal

import pytest
import torch
from torch import nn

import autopar
from autopar.distributed.fake_world import FakeWorld
from tests.ranks import run_ranks
from tests.reference import llama, text_batch
from tests.schedules.reference import with_early_receives


def run(work, **sizes):
    world = FakeWorld(autopar.FakeMesh(**sizes))
    return world.run(lambda rank: work(rank, world.communicators[rank]))


def test_deadlock():
    with pytest.raises(autopar.Error, match=r"Deadlock: rank 0 waits .*rank 1 waits"):
        run(lambda rank, ranks: ranks.receive(torch.zeros(1), 1 - rank)(), pp=2)


def test_a_message_blocks_even_if_nobody_waits_for_it():
    def crossing(rank, ranks):
        waits = [ranks.receive(torch.zeros(1), 1 - rank), ranks.send(torch.zeros(1), 1 - rank)]
        return [wait() for wait in waits]

    with pytest.raises(autopar.Error, match="Deadlock"):
        run(crossing, pp=2)


def test_receives_posted_too_early_hang_here_as_on_gpus(monkeypatch):
    monkeypatch.setattr(autopar.schedules, "lower", lambda table, *_: with_early_receives(table))
    monkeypatch.setattr(autopar.schedules, "check", lambda table: None)
    with pytest.raises(autopar.Error, match=r"Deadlock: rank 0 waits for .*a message"):
        pipelined().step(**text_batch())


def interrupted_steps():
    def interrupt(*_):
        raise KeyboardInterrupt

    layers, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), torch.randn(8, 4)
    strategy = autopar.Strategy(microbatches=4, zero=3, schedule="1f1b")
    model = autopar.compile(layers, autopar.FakeMesh(pp=2, dp=2), loss_fn=lambda y, _: y.sum(), strategy=strategy)
    model.step(x)
    expected, generator = layers[0].weight.grad.clone(), random.Random(0)
    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(150):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-4, 1e-2))
            for _ in range(1000):  # Python drops an exception that is raised in a finalizer
                model.step(x)
        torch.set_grad_enabled(True)
        model.zero_grad()
        model.step(x)
        assert torch.equal(layers[0].weight.grad, expected)


def test_ctrl_c_stops_a_step_and_the_next_one_is_right():
    run_ranks(interrupted_steps, 1)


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


def test_a_users_table_that_could_hang_is_refused_but_a_plan_that_has_one_opens(tmp_path):
    table = autopar.schedules.build("1f1b", 2, 1, 4)
    early, mesh = with_early_receives(table), autopar.FakeMesh(pp=2)
    with pytest.raises(autopar.Error, match="would deadlock on GPUs"):
        autopar.compile(llama(), mesh, strategy=autopar.Strategy(schedule=early)).step(**text_batch())
    plan = autopar.compile(llama(), mesh, strategy=autopar.Strategy(schedule=table)).prepare(**text_batch())
    plan.model_copy(update={"strategy": plan.strategy.model_copy(update={"schedule": early})}).save(tmp_path / "plan")
    model = autopar.compile(llama(), mesh, plan=tmp_path / "plan")
    torch.testing.assert_close(model.step(**text_batch()), llama()(**text_batch()).loss)
    assert model.plan.table() == table
