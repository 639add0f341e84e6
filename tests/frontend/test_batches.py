"""Faults in how ranks are fed: different batches taken for one, and `inputs="local"` with any rows and lengths."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import autopar
from autopar import ProcessMesh
from tests.reference import assert_close, prepared
from tests.script import Launch, assert_alike, batch, compiled, language, step_both

on_two_ranks, on_four_ranks = Launch(2), Launch(4)


def padded(parts, value=0):
    longest = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (0, longest - x.shape[1]), value=value) for x in parts])


def step_locally(model, reference, shapes):
    parts = [batch(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    expected = reference(padded([ids for ids, _ in parts]), padded([labels for _, labels in parts], -100))
    expected.backward()
    assert_close(model.step(*parts[model.data_rank]), expected.detach(), f"loss at {shapes}", 1e-9)
    assert_alike(model, reference)


class Regression(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        torch.manual_seed(0)
        self.reduce, self.linear = reduce, prepared(nn.Linear(3, 3))

    def forward(self, x, weights=None):
        return self.reduce(self.linear(x) if weights is None else self.linear(x) * weights)


def sequences(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, 3, dtype=torch.float64, generator=generator) for shape in shapes]


@on_two_ranks
def a_distributed_sampler_needs_local_inputs():
    data = TensorDataset(*batch(14))
    loader = DataLoader(data, 3, sampler=DistributedSampler(data, shuffle=False))
    with pytest.raises(autopar.Error, match='inputs="local"'):
        compiled(language(), ProcessMesh(dp=2)).step(*next(iter(loader)))
    model, reference = compiled(language(), ProcessMesh(dp=2), inputs="local", microbatches=2), language()
    assert (model.data_rank, model.data_size) == (dist.get_rank(), 2)
    for own, whole in zip(loader, DataLoader(data, 6), strict=True):
        reference(*whole).backward()
        assert_close(model.step(*own), reference(*whole).detach(), "loss", 1e-9)
        assert_alike(model, reference)


@on_two_ranks
def ranks_that_part_ways_are_caught_before_anything_changes():
    rank = dist.get_rank()
    for mesh in (ProcessMesh(dp=2), ProcessMesh(tp=2), ProcessMesh(pp=2)):
        model, reference = compiled(language(), mesh), language()
        for shape in [(4, 5), (4, 7)]:
            step_both(model, reference, *batch(*shape))
        calls = {
            "the values of 'ids'": lambda model: model.step(*batch(seed=rank)),
            "the shape of 'ids'": lambda model: model.step(*batch(4, 5 + 30 * rank)),
            r"\(4, 5\) on rank 0, \(1, 5\) on rank 1": lambda model: model.step(*batch(4 - 3 * rank)),
            "step on rank 0, evaluate on rank 1": lambda model: (model.evaluate if rank else model.step)(*batch()),
            "loss_scale": lambda model: model.step(*batch(), loss_scale=1 + rank),
            "full_state_dict on rank 1": lambda m: autopar.full_state_dict(m) if rank else m.step(*batch()),
            "the program": lambda model: model.requires_grad_(not rank).step(*batch()),
            r"model\.training": lambda model: model.train(not rank).step(*batch()),
        }
        for message, call in calls.items():
            with pytest.raises(autopar.Error, match=message):
                call(model)
        step_both(model.train().requires_grad_(), reference, *batch())
        assert_alike(model, reference)


@on_two_ranks
def buffers_stay_as_they_were_when_ranks_are_fed_apart():
    model = compiled(nn.BatchNorm1d(3).double(), ProcessMesh(dp=2), loss_fn=lambda output, _: output.square().sum())
    large = sequences((4096,))[0]
    model.step(large)
    before = model.running_mean.clone()
    large[1234, 1] += dist.get_rank()
    with pytest.raises(autopar.Error, match="the values of 'input'"):
        model.step(large)
    assert torch.equal(model.running_mean, before)


@on_two_ranks
def ranks_that_trace_different_programs_are_caught():
    model = compiled(language(), ProcessMesh(dp=2))
    model.blocks[0].gain = 2.0 + dist.get_rank()
    with pytest.raises(autopar.Error, match="made different"):
        model.step(*batch())
    model.blocks[0].gain = 1.0
    step_both(model, language(), *batch())


@on_two_ranks
def ranks_padded_apart_give_the_mean_over_all_labels():
    model, reference = compiled(language(), ProcessMesh(dp=2), inputs="local", zero=3, microbatches=2), language()
    for shapes in [[(3, 5), (2, 9)], [(1, 12), (6, 3)], [(2, 4), (2, 4)], [(0, 0), (3, 4)]]:
        step_locally(model, reference, shapes)
    assert model.compiles == 1
    step_locally(model, reference, [(0, 4), (1, 4)])


@on_two_ranks
def a_mean_over_ragged_rows_counts_every_element_once():
    parts, rank = sequences((3, 5), (2, 9)), dist.get_rank()
    means = [torch.mean, lambda y: F.mse_loss(y, y.detach() / 2), lambda y: y.square().sum() / (y.numel() - 1)]
    for mean in means:
        model, reference = compiled(Regression(mean), ProcessMesh(dp=2), inputs="local"), Regression(mean)
        everyones = [part.clone().requires_grad_() for part in parts]
        expected = reference(torch.cat([part.flatten(0, 1) for part in everyones]))
        expected.backward()
        own = parts[rank].clone().requires_grad_()
        assert_close(model.step(own), expected.detach(), "loss", 1e-9)
        assert_close(own.grad, everyones[rank].grad, "the input's gradient", 1e-9)
        assert_alike(model, reference)


@on_two_ranks
def ragged_outputs_are_whole_and_padded_with_zeros():
    model, reference = compiled(language(), ProcessMesh(dp=2), inputs="local"), language()
    parts = [batch(3, 5)[0], batch(2, 9)[0]]
    found, expected = model(parts[dist.get_rank()]), padded([reference(ids) for ids in parts])
    assert_close(found.detach(), expected.detach(), "logits", 1e-9)
    for logits in (found, expected):
        logits.sin().sum().backward()
    assert_alike(model, reference)


@on_two_ranks
def what_cannot_be_right_on_ragged_rows_is_refused():
    own = sequences((3, 5), (2, 9))[dist.get_rank()]
    for reduce, message in [
        (lambda y: y.mean(0).square().sum(), r"test_batches\.py:\d+.* position by position"),
        (lambda y: y.sum().square() + torch.arange(y.shape[1]).sum(), "one rank's length"),
        (lambda y: y.sum() / len(y), "len"),
        (lambda y: y.sum() * (2 if y.shape[1] > 6 else 3), r"\[5, 9\]"),
    ]:
        with pytest.raises(autopar.Error, match=message):
            compiled(Regression(reduce), ProcessMesh(dp=2), inputs="local").step(own)


@on_two_ranks
def an_argument_without_rows_is_the_same_on_all_ranks():
    rank, (x, weights) = dist.get_rank(), sequences((3,), ())
    model = compiled(Regression(torch.mean), ProcessMesh(dp=2), inputs="local")
    # The weights are as long as the whole batch, which must not pass for rows.
    assert_close(model.step(x.split(2)[rank], weights), Regression(torch.mean)(x, weights).detach(), "loss", 1e-9)
    with pytest.raises(autopar.Error, match="'weights' holds no samples"):
        model.step(x.split(2)[rank], weights + rank)


@on_four_ranks
def local_inputs_work_beside_other_mesh_dimensions():
    for sizes in ({"tp": 2, "dp": 2}, {"dp": 2, "pp": 2}, {"dp_replicate": 2, "dp_shard": 2}):
        model, reference = compiled(language(), ProcessMesh(**sizes), inputs="local", microbatches=2), language()
        ranks = torch.tensor(model.data_rank)
        dist.all_reduce(ranks, group=model.data_group)
        assert ranks == sum(range(model.data_size))
        shapes = [(3, 5), (2, 9), (1, 2), (4, 7)][: model.data_size]
        step_locally(model, reference, shapes)
        parts = [batch(*shape)[0] for shape in shapes]
        with torch.no_grad():
            assert_close(model(parts[model.data_rank]), padded(list(map(reference, parts))), "logits", 1e-9)


@on_four_ranks
def ranks_of_one_data_rank_need_the_same_rows():
    model = compiled(language(), ProcessMesh(dp=2, tp=2), inputs="local")
    with pytest.raises(autopar.Error, match=r"model\.data_rank"):
        model.step(*batch(seed=dist.get_rank()))


@pytest.mark.parametrize("case", on_two_ranks)
def test_on_two_ranks(case):
    on_two_ranks.check(case)


@pytest.mark.parametrize("case", on_four_ranks)
def test_on_four_ranks(case):
    on_four_ranks.check(case)


def test_on_a_fake_mesh_this_process_brings_all_rows():
    model, reference = compiled(language(), autopar.FakeMesh(dp=3), inputs="local"), language()
    assert (model.data_rank, model.data_size) == (0, 1)
    step_both(model, reference, *batch(7))
    assert_alike(model, reference)
