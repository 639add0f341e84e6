"""Averages of sharded weights, in each way that scripts keep them, against the same script on one device."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import autopar
from autopar.errors import ExecutionError
from tests.ranks import run_ranks
from tests.reference import whole

MESHES = [({"dp": 2}, 3), ({"dp": 2}, 0), ({"pp": 2}, 0)]
UPDATES = [
    lambda mine, theirs: setattr(mine, "data", 0.7 * mine.data + 0.3 * theirs.data),
    lambda mine, theirs: setattr(mine, "data", theirs.data.lerp(mine.data, 0.7)),
    lambda mine, theirs: setattr(mine, "data", theirs.data.clone()),
    lambda mine, theirs: setattr(mine, "data", (2 * theirs).flatten().view(mine.shape)),
    lambda mine, theirs: setattr(mine, "data", theirs.clone().t()),
    lambda mine, theirs: mine.data.lerp_(theirs.data, 0.3),
    lambda mine, theirs: mine.mul_(0.7).add_(theirs, alpha=0.3),
    lambda mine, theirs: mine.copy_(0.7 * mine + 0.3 * theirs),
    lambda mine, theirs: torch._foreach_lerp_([mine], [theirs], 0.3),
]


class Shadow:
    """As diffusers' `EMAModel`: no module, with a list of tensors in its state, which it replaces when it loads."""

    def __init__(self, parameters):
        self.tensors, self.steps = [parameter.clone().detach() for parameter in parameters], 0

    @torch.no_grad()
    def step(self, parameters):
        self.steps += 1
        for tensor, parameter in zip(self.tensors, parameters):
            tensor.sub_(0.3 * (tensor - parameter))

    def state_dict(self):
        return {"steps": self.steps, "tensors": self.tensors}

    def load_state_dict(self, state):
        state = copy.deepcopy(state)
        self.steps, self.tensors = state["steps"], state["tensors"]


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def compiled(model, sizes, zero):
    strategy = autopar.Strategy(zero=zero)
    return autopar.compile(model, autopar.ProcessMesh(**sizes), loss_fn=nn.functional.mse_loss, strategy=strategy)


def train(model, steps):
    x, optimizer = torch.arange(16.0).double().view(4, 4).sin(), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(steps):
        model.step(x, target=x) if hasattr(model, "step") else nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def averages(*mesh):
    model = build()
    copies = [copy.deepcopy(model) for _ in UPDATES]
    stock = [AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))]
    model = compiled(model, *mesh) if mesh else model
    stock.append(AveragedModel(model))
    for _ in train(model, 3):
        for average in stock:
            average.update_parameters(model)
        with torch.no_grad():
            for average, update in zip(copies, UPDATES):
                for mine, theirs in zip(average.parameters(), model.parameters()):
                    update(mine, theirs)
    return [[whole(each).detach().clone() for each in average.parameters()] for average in (*copies, *stock)]


def aliases():
    model, plain = compiled(build(), {"dp": 2}, 3), build(1)
    list(train(model, 1))
    weight, before = model.get_parameter("0.weight"), plain[0].weight.detach().clone()
    for parameter in (weight, copy.deepcopy(model).get_parameter("0.weight")):
        with pytest.raises(ExecutionError, match=r"\.clone\(\)"):
            plain[0].weight.data = parameter.data
    with pytest.raises(ExecutionError, match="another parameter's"):
        weight.data = model.get_parameter("2.weight").data.t()
    trained = whole(weight).detach()
    for expected in (before, trained):  # a script swaps the average in to evaluate, and out again
        weight.data, plain[0].weight.data = plain[0].weight.data, weight.data
        assert_close(whole(weight).detach(), expected)
    with torch.inference_mode():
        average = torch.zeros(6, 4, dtype=torch.float64)
        average.data = kept = weight.data.clone()
        kept.add_(1)
    assert_close(average, trained + 1)


def second_derivatives():
    model = compiled(build(), {"dp": 2}, 3)
    list(train(model, 1))
    weight = model.get_parameter("0.weight")
    for penalty in (lambda w: w.to_local().pow(3).sum(), lambda w: w.full_tensor().pow(3).sum()):
        (slope,) = torch.autograd.grad(penalty(weight), weight, create_graph=True)
        (found,) = torch.autograd.grad(slope.square().sum() + weight.sum(), weight)
        assert_close(whole(found), 36 * whole(weight).detach() ** 3 + 1)


def on_each_mesh():
    aliases()
    second_derivatives()
    return [averages(*mesh) for mesh in MESHES]


def test_averages_aliases_and_second_derivatives_match_one_device():
    for results in run_ranks(on_each_mesh, 2):
        assert_close(results, [averages()] * len(MESHES))


def shadowed(model, steps, load=None, save=None):
    shadow = Shadow(model.parameters())
    if load:
        autopar.load(load, model, extra={"average": shadow})
    for _ in train(model, steps):
        shadow.step(model.parameters())
    if save:
        assert all(tensor.local.numel() < tensor.numel() for tensor in shadow.tensors[::2])
        autopar.save(save, model, extra={"average": shadow})
    return shadow.steps, [whole(tensor) for tensor in shadow.tensors]


def save_and_resume(folder):
    shadowed(compiled(build(), {"dp": 2}, 3), 2, save=folder)
    with autopar.deferred_init():
        empty = build(1)
    late = compiled(empty, {"dp": 2}, 3)
    late.prepare(torch.ones(4, 4).double(), target=torch.ones(4, 4).double())
    return [shadowed(model, 2, load=folder) for model in (compiled(build(1), {"pp": 2}, 0), late)]


def test_a_sharded_average_in_extra_resumes_on_any_mesh(tmp_path):
    results = run_ranks(save_and_resume, 2, tmp_path)
    assert_close(results, [[shadowed(build(), 4)] * 2] * 2)
    assert_close(shadowed(build(1), 2, load=tmp_path), shadowed(build(), 4))
    assert_close(autopar.load(tmp_path, build(1))["average"]["tensors"], shadowed(build(), 2)[1])
