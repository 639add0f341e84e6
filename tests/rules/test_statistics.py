"""Batch normalisation uses the whole batch's statistics, with the batch cut."""

import copy

import pytest
import torch
from torch import nn

import autopar
from tests.reference import assert_trains_alike, prepared
from tests.rules.shardings import check

NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "cumulative": lambda: nn.BatchNorm2d(4, momentum=None),
    "bare": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "frozen": lambda: nn.BatchNorm2d(4).eval(),
    "synchronised": lambda: nn.SyncBatchNorm(4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
}


def mean_cube(output, target):
    return (output - target).abs().pow(3).mean()


def images(rows):
    torch.manual_seed(0)
    return torch.randn(rows, 3, 6, 6, dtype=torch.float64) + 10 * torch.arange(rows).view(-1, 1, 1, 1)


@pytest.mark.parametrize(("name", "rows"), [*((name, 7) for name in NORMS), ("batch", 2)])
def test_whole_batch_statistics(name, rows):
    x = images(rows)
    model = prepared(nn.Sequential(nn.Conv2d(3, 4, 3), NORMS[name](), nn.ReLU(), nn.Conv2d(4, 2, 3)))
    options = {"loss_fn": mean_cube, "shardings": {"0.weight": ("tp", None, None, None)}}
    target = torch.randn(rows, 2, 2, 2, dtype=torch.float64)
    plan = assert_trains_alike(model, autopar.FakeMesh(dp=3, tp=2), (x,), target=target, steps=2, **options).plan
    assert plan.fallbacks == []
    # No activation is gathered over the batch: the largest thing sent is the gradients.
    gradient_bytes = 8 * sum(parameter.numel() for parameter in model.parameters())
    assert all(each.bytes <= gradient_bytes for each in plan.collectives if each.mesh_dim == "dp")


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [(torch.float32, 1e4, 2e-3), (torch.bfloat16, 0, 2e-2)])
def test_a_large_mean_keeps_the_digits_of_the_variance(dtype, offset, tolerance):
    torch.manual_seed(0)
    x, model = (torch.randn(7, 4, 5) + offset).to(dtype), nn.BatchNorm1d(4, momentum=1.0)
    exact = copy.deepcopy(model).double()
    output = autopar.compile(model, autopar.FakeMesh(dp=3), strategy=autopar.Strategy(search="none"))(x)
    assert output.dtype == dtype
    torch.testing.assert_close(output.double(), exact(x.double()), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(model.running_var.double(), exact.running_var, atol=2e-3, rtol=0)


def test_the_form_that_cuda_takes():
    def run(kernel):
        return lambda x, *rest: kernel(x, *rest, True, 0.1, 1e-5)[0]

    def cudnn_when_traced(*args):
        return run(torch.cudnn_batch_norm if torch.compiler.is_compiling() else torch.native_batch_norm)(*args)

    weight, bias, mean, variance = torch.rand(4, 3, dtype=torch.float64)
    args = images(5).requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), mean, variance
    assert check(cudnn_when_traced, args) == []


def test_a_gradient_penalty_through_batch_norm():
    def penalty(x, weight):
        y = nn.functional.batch_norm(x, None, None, weight, training=True)
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum()

    assert check(penalty, (images(3).requires_grad_(), torch.rand(3, dtype=torch.float64, requires_grad=True))) == []
