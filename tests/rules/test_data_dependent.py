"""Ops whose output size depends on data are right on any mesh, with new data at each step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh
from tests.reference import assert_close, assert_trains_alike, prepared, text_batch
from tests.rules.test_arithmetic import MEGATRON, Model, randn


def masked_rows(m, h, keys):
    return m.down(h[keys > 1]).square().sum()


def masked_mean(m, h, keys):
    return m.down(h).sum() * 0.01 + h[h > -5].mean()


def nonzero(m, h, keys):
    rows = (keys > 1).nonzero()[:, 0]
    return torch.zeros(len(h), 4, dtype=h.dtype).index_add(0, rows, m.down(h[rows])).sin().mean()


def assignment(m, h, keys):
    h = h.clone()
    h[keys > 1] = h[keys > 1].sin() * 2
    h[h < -0.5] = 0.25
    return m.down(h).square().mean()


def unique(m, h, keys):
    values, inverse = keys.unique(return_inverse=True)
    groups = h.new_zeros(values.shape[0], 10).index_add(0, inverse, h)
    return m.down(groups).square().mean()


def item_as_number(m, h, keys):
    return m.down(h * h.max().item() + keys.sum().item() / 10).square().mean()


def item_as_size(m, h, keys):
    count = keys.max().item() + 1
    return (m.down(h)[:, :count] * torch.arange(count)).sum() + torch.ones(count, 2).sum() * h.mean()


def repeats(m, h, keys):
    return m.down(h.repeat_interleave(keys, 0).reshape(-1, 2, 5).transpose(1, 2).flatten(1)).sin().sum()


def selected_loss(m, h, keys):
    keep = keys >= keys.max()
    return F.cross_entropy(m.down(h)[keep], keys[keep])


def count_of_inputs(m, h, keys):
    return m.down(h).square().sum() / (1 + keys[keys > 1].shape[0])


CASES = [masked_rows, masked_mean, nonzero, assignment, unique, item_as_number, item_as_size, repeats, selected_loss]


def model_of(tail):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(4, 4), "up": nn.Linear(4, 10), "down": nn.Linear(10, 4)}
    return Model(lambda m, x, keys: tail(m, m.up(m.first(x)).tanh(), keys), **layers)


@pytest.mark.parametrize("tail", [*CASES, count_of_inputs])
def test_right_on_three_dimensions(tail):
    reference, strategy = model_of(tail), autopar.Strategy(search="none")
    model = autopar.compile(copy.deepcopy(reference), FakeMesh(pp=2, dp=2, tp=2), shardings=MEGATRON, strategy=strategy)
    for keys in ([0, 3, 2, 2, 1, 0, 3], [1, 1, 0, 0, 1, 0, 0], [2, 0, 2, 1, 2]):
        args = randn(len(keys), 4), torch.tensor(keys)
        expected = reference(*args)
        expected.backward()
        assert_close(model.step(*args), expected.detach(), "loss", 1e-9)
        for name, parameter in reference.named_parameters():
            assert_close(model.get_parameter(name).grad, parameter.grad, name, 1e-9)


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"pp": 2, "tp": 2}], ids=str)
def test_an_output_whose_size_depends_on_data(sizes):
    reference = model_of(lambda m, h, keys: m.down(h)[keys > 1])
    model = autopar.compile(copy.deepcopy(reference), FakeMesh(**sizes), loss_fn=lambda output, _: output.sin().sum())
    for keys in ([0, 3, 2, 2], [1, 1, 0, 0]):
        args = randn(4, 4), torch.tensor(keys)
        with torch.no_grad():
            torch.testing.assert_close(model(*args), reference(*args))
        torch.testing.assert_close(model.step(*args, return_output=True)[1], reference(*args))


@pytest.mark.parametrize(
    "tail",
    [
        lambda m, h, keys: (h[keys > 1] * torch.ones(3, 10)).sum(),
        lambda m, h, keys: torch._assert_async(keys.sum() < 8) or h.sum(),
        lambda m, h, keys: torch.linalg.cholesky(torch.eye(2) * (8 - keys.sum())).sum() * h.sum(),
    ],
    ids=["size", "assertion", "cholesky"],
)
def test_what_fails_on_one_device_fails_on_a_mesh(tail):
    model = autopar.compile(model_of(tail), FakeMesh(dp=2, pp=2))
    model.step(randn(4, 4), torch.tensor([0, 3, 2, 2]))
    for each in (model_of(tail), model.step):
        with pytest.raises((RuntimeError, autopar.Error)):
            each(randn(4, 4), torch.tensor([2, 3, 2, 2]))


@pytest.mark.parametrize("sizes", [{"dp": 3}, {"pp": 2, "dp": 2, "tp": 2}], ids=str)
def test_stock_mixtral(sizes):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    widths = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 131, "num_local_experts": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(num_hidden_layers=2, output_router_logits="pp" not in sizes, **widths, **heads)
    pins = {"*.[qkv]_proj.weight": ("tp", None), "*.o_proj.weight": (None, "tp")}
    pins |= {"*.gate_up_proj": (None, "tp", None), "*.down_proj": (None, None, "tp")}
    options = {"shardings": pins if "tp" in sizes else None, "tolerance": 1e-4, "steps": 2}
    assert_trains_alike(
        prepared(MixtralForCausalLM(config)).float(), FakeMesh(**sizes), kwargs=text_batch(4), **options
    )
