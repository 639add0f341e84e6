"""Kinds of fault that users of pipelines report, each against one device with the whole batch."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import autopar
from autopar import FakeMesh, Strategy
from tests.ranks import run_ranks
from tests.reference import assert_close, assert_trains_alike, whole
from tests.rules.test_arithmetic import Model, labelled, randn, tagger


def chain(count, forward=None):
    def plain(m, x):
        for layer in m.layers:
            x = x + layer(x).tanh()
        return x.square().mean()

    torch.manual_seed(0)
    return Model(forward or plain, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(count)))


def pair(reference, mesh, **strategy):
    return reference, autopar.compile(copy.deepcopy(reference), mesh, strategy=Strategy(search="none", **strategy))


def assert_same_gradients(model, reference):
    for name, parameter in reference.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad, f"gradient of {name}", 1e-9)


def one_a_stage(count):
    return {f"layers.{index}": index for index in range(count)}


@pytest.mark.parametrize("zero", [0, 2])
def test_three_steps_accumulate_the_plain_sum(zero):
    reference, model = pair(tagger(), FakeMesh(pp=2, dp=2), microbatches=2, zero=zero)
    for length in (12, 5, 9):
        ids, labels = (x[:, :length] for x in labelled([3, 12, 1, 7]))
        reference(ids, labels).backward()
        model.step(ids, labels)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("sizes", [(10, 10, 3, 1), (1, 3, 10)])
def test_a_batch_that_does_not_divide(sizes):
    reference, model = pair(chain(2), FakeMesh(pp=2, dp=2), microbatches=4)
    for rows in sizes:
        x, losses = randn(rows, 4), []
        (expected := reference(x)).backward()
        assert_close(model.step(x, losses=losses), expected.detach(), "loss", 1e-9)
        assert_close(sum(losses), expected.detach(), "losses", 1e-9)
        assert_same_gradients(model, reference)
    assert len(losses) == 4 or rows == 1


def test_layers_that_do_not_divide():
    plan = assert_trains_alike(chain(10), FakeMesh(pp=4), (randn(8, 4),), search="none").plan
    ranks = [plan.tensors[f"layers.{index}.weight"].process_mesh.process_ids[0] for index in range(10)]
    assert ranks == sorted(ranks) and sorted(map(ranks.count, range(4))) == [2, 2, 3, 3]


@pytest.mark.parametrize(("layers", "schedule"), [(1, "1f1b"), (2, "zb-v"), (1, "vpp")])
def test_more_stages_than_layers(layers, schedule):
    assert_trains_alike(chain(layers), FakeMesh(pp=4), (randn(8, 4),), schedule=schedule, microbatches=3)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_skips(schedule):
    def forward(m, x):
        first = m.layers[0](x).tanh()
        return m.layers[3](m.layers[2](m.layers[1](first).sin())).mul(first).mean()

    options = {"stages": one_a_stage(4), "schedule": schedule, "microbatches": 3}
    assert_trains_alike(chain(4, forward), FakeMesh(pp=4), (randn(7, 4),), **options)


def odd_values(mesh):
    def forward(m, x):
        hidden = m.layers[0](x)
        mask, positions, scale, turned = hidden > 0, hidden.argmax(-1), hidden.detach().abs(), hidden.transpose(1, 2)
        hidden = autopar.shard_tensor(m.layers[1](x), (..., ..., ...), mesh.select(pp=1))
        picked = hidden.gather(-1, positions[..., None])
        return (hidden.masked_fill(mask, 0.5) * scale + picked + (hidden.transpose(1, 2) * turned).mT).sin().mean()

    model = chain(2, forward)
    plan = assert_trains_alike(model, mesh, (randn(6, 3, 4),), stages={"layers.0": 0}, microbatches=2).plan
    assert len([c for c in plan.collectives if c.kind == "send" and c.phase == "forward"]) >= 2 * 4


def test_odd_values_at_a_cut():
    odd_values(FakeMesh(pp=2, dp=2))


@dataclass
class Result:
    loss: torch.Tensor
    hidden: list
    extras: dict
    note: str


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(2))

    def forward(self, batch, mask=None, flip=False):
        first = self.layers[0](batch["x"] + batch["parts"][0] * batch["parts"][1])
        second = self.layers[1](first.flip(-1) if flip else first.tanh())
        second = second if mask is None else second * mask
        extras = {"mean": second.mean(0), "columns": second.T, "given": batch["x"], "nothing": None}
        return Result(second.square().mean(), [first, (second,)], extras, f"flip={flip}")


def test_non_tensor_arguments_and_nested_outputs():
    reference, model = pair(Flexible(), FakeMesh(pp=2, dp=2), microbatches=3)
    for mask, flip in ((None, False), (None, True), (randn(7, 4), True), (None, False)):
        batch = {"x": randn(7, 4), "parts": [randn(7, 1), 0.5]}
        (expected := reference(batch, mask, flip=flip)).loss.backward()
        loss, output = model.step(batch, mask, flip=flip, return_output=True)
        assert type(output) is Result and output.note == expected.note
        wanted = [expected.loss, expected.loss, expected.hidden, expected.extras]
        torch.testing.assert_close([loss, output.loss, output.hidden, output.extras], wanted)
        assert_same_gradients(model, reference)


def clipping(mesh, **strategy):
    def forward(m, x):
        return m.layers[1](m.layers[0](x).tanh() * 0.01 + x).square().mean()

    reference, model = pair(chain(2, forward), mesh, **strategy)
    x = randn(6, 4)
    reference(x).backward()
    model.step(x)
    assert reference.layers[1].weight.grad.norm() > 100 * reference.layers[0].weight.grad.norm()
    found, expected = (torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference))
    assert expected > 0.1
    torch.testing.assert_close(whole(found), expected, rtol=1e-12, atol=0)
    assert_same_gradients(model, reference)


def test_clipping():
    clipping(FakeMesh(pp=2, dp=2))


def on_real_ranks():
    odd_values(autopar.ProcessMesh(pp=2))
    for sizes, zero in (({"pp": 2}, 0), ({"dp": 2}, 0), ({"dp": 2}, 3)):
        clipping(autopar.ProcessMesh(**sizes), zero=zero)


def test_odd_values_and_clipping_on_real_ranks():
    run_ranks(on_real_ranks, 2)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_a_weight_tied_on_three_stages(schedule):
    model = chain(4)
    model.layers[2].weight = model.layers[3].weight = model.layers[0].weight
    options = {"stages": one_a_stage(4), "schedule": schedule, "zero": 1}
    assert_trains_alike(model, FakeMesh(pp=4, dp=2), (randn(8, 4),), **options)


def test_losses_are_each_micro_batchs_share():
    reference, model = pair(chain(2), FakeMesh(pp=2), microbatches=3)
    x, losses = randn(7, 4), ["stale"]
    model.step(x, losses=losses)
    torch.testing.assert_close(losses, [reference(rows) * len(rows) / 7 for rows in x.split([3, 2, 2])])


@pytest.mark.parametrize(
    ("loss_fn", "divisible"),
    [
        (lambda y, t: (y - t).square().mean().sqrt(), True),
        (lambda y, t: (y * t).sum() / y.square().sum(), True),
        (lambda y, t: (y - t).abs().max(), False),  # its gradient counts the ties with the maximum
        (lambda y, t: y.flatten().logsumexp(0), False),
    ],
    ids=["root", "ratio", "max", "logsumexp"],
)
def test_a_loss_that_is_not_linear_in_the_batch_mean(loss_fn, divisible):
    def train(**options):
        model = chain(2, lambda m, x: m.layers[1](m.layers[0](x).tanh()))
        return assert_trains_alike(model, FakeMesh(pp=2, dp=2), (randn(8, 4),), target=randn(8, 4), **options)

    if divisible:
        assert train(loss_fn=loss_fn, microbatches=2).plan.statistics
        return
    assert train(loss_fn=loss_fn).plan.strategy.microbatches == 1
    with pytest.raises(autopar.Error, match="microbatches=2 would change the result"):
        train(loss_fn=loss_fn, microbatches=2)


def test_a_penalty_on_the_weights_counts_once():
    def forward(m, x):
        return m.layers[1](m.layers[0](x)).square().mean() + 3 + sum(p.square().sum() for p in m.parameters()).sqrt()

    assert_trains_alike(chain(2, forward), FakeMesh(pp=2, dp=2), (randn(8, 4),), microbatches=3)
