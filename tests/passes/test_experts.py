"""Routed experts against a loop over the experts on one device."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh
from tests.reference import assert_close, assert_trains_alike, prepared


def swiglu(rows):
    gate, up = rows.chunk(2, -1)
    return F.silu(gate) * up


def by_loop(x, experts, weights, up, down, activation, up_bias=None, down_bias=None):
    total = 0
    for e in range(len(up)):
        hidden = activation(F.linear(x, up[e], None if up_bias is None else up_bias[e]).flatten(0, -2))
        result = F.linear(hidden, down[e], None if down_bias is None else down_bias[e]).view(*x.shape[:-1], -1)
        total = total + result * (weights * (experts == e)).sum(-1, keepdim=True)
    return total


class Mixture(nn.Module):
    def __init__(self, count=4, k=2, activation=swiglu, biased=False, favour=(), shared=False):
        super().__init__()
        self.k, self.activation, self.run = k, activation, autopar.routed_experts
        self.first, self.gate = nn.Linear(5, 6), nn.Linear(6, count)
        self.up = nn.Parameter(torch.randn(count, 8, 6) / 3)
        self.down = nn.Parameter(torch.randn(count, 6, activation(torch.zeros(2, 8)).shape[1]) / 3)
        self.biases = nn.ParameterList([torch.randn(count, 8), torch.randn(count, 6)] if biased else [])
        self.shared = nn.Linear(6, 6) if shared else None
        self.register_buffer("favoured", 9.0 * torch.isin(torch.arange(count), torch.tensor(favour)))

    def forward(self, x):
        x = self.first(x)
        scores = self.gate(x).softmax(-1)
        experts = (scores + self.favoured).topk(self.k).indices
        y = self.run(x, experts, scores.gather(-1, experts), self.up, self.down, self.activation, *self.biases)
        return (y if self.shared is None else y + self.shared(x)).sin().mean()


def mixture(**options):
    torch.manual_seed(0)
    return prepared(Mixture(**options))


def samples(count=6, length=3):
    return torch.randn(count, length, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(count))


def check(model, mesh, *batches, **options):
    reference = copy.deepcopy(model)
    reference.run = by_loop
    fields = {name: options.pop(name) for name in list(options) if name in autopar.Strategy.model_fields}
    compiled = autopar.compile(model, mesh, strategy=autopar.Strategy(**fields), **options)
    for x in batches or [samples()]:
        expected = reference(x)
        expected.backward()
        assert_close(compiled.step(x), expected.detach(), "loss", 1e-9)
        for name, parameter in reference.named_parameters():
            assert_close(compiled.get_parameter(name).grad, parameter.grad, name, 1e-9)
    assert compiled.plan.fallbacks == []
    return compiled


def all_to_alls(compiled):
    return [each for each in compiled.plan.collectives if each.kind == "all_to_all" and each.mesh_dim == "ep"]


def test_eager_mode_has_first_and_second_derivatives():
    model, x = mixture(biased=True), samples().requires_grad_()
    found = []
    for model.run in (autopar.routed_experts, by_loop):
        (slope,) = torch.autograd.grad(loss := model(x), x, create_graph=True)
        found.append([loss, slope, *torch.autograd.grad(slope.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 3}, {"microbatches": 2}),
        ({"ep": 2}, {"recompute": True}),
        ({"ep": 3}, {"zero": 3, "recompute": ".ops"}),
        ({"dp": 2, "ep": 2, "tp": 2}, {"zero": 2, "microbatches": 2, "reduce_every": "microbatch"}),
        ({"ep": 2, "dp": 2}, {"zero": 3}),
        ({"pp": 2, "ep": 2}, {"microbatches": 3, "schedule": "zb-v"}),
        ({"ep": 8}, {}),  # ranks with no sample, and ranks with no expert
    ],
    ids=str,
)
def test_meshes(sizes, options):
    compiled = check(mixture(count=5, biased=True, shared=True), FakeMesh(**sizes), **options)
    if "ep" in sizes:
        assert all(compiled.plan.tensors[name].spec[0] == "ep" for name in ("up", "down", "biases.0", "biases.1"))


@pytest.mark.parametrize("options", [{"favour": (0, 1)}, {"favour": (3,), "k": 1}, {"k": 4}], ids=str)
def test_idle_and_overloaded_experts(options):
    check(mixture(**options), FakeMesh(ep=2))


def test_tokens_travel_twice_a_pass_and_the_backward_pass_reuses_the_counts():
    compiled = check(mixture(biased=True), FakeMesh(ep=2))
    phases = [each.phase for each in all_to_alls(compiled)]
    # The counts, the tokens, their weights, the results; and then the gradients of the last three.
    assert (phases.count("forward"), phases.count("backward")) == (4, 3)
    assert "plan_dispatch" not in compiled.program(0)["backward_0"].code


def sliced(rows):
    return F.silu(rows[:, :4]) * rows[:, 4:]


@pytest.mark.parametrize(("activation", "tp"), [(swiglu, 2), (sliced, 3)])
def test_a_gate_whose_width_is_sharded_stays_with_its_expert(activation, tp):
    pins = {"up": ("ep", "tp", None), "down": ("ep", None, "tp")}
    compiled = check(mixture(activation=activation), FakeMesh(ep=2, tp=tp), samples(), samples(5, 4), shardings=pins)
    assert len(all_to_alls(compiled)) == 7


def test_later_batches_of_other_sizes_and_of_one_sample():
    compiled = check(mixture(), FakeMesh(ep=2), samples(), samples(3, 5), samples(1, 4), samples(1, 1), samples(7, 2))
    assert compiled.plan.tensors["up"].spec[0] == "ep"


def test_one_sample_first():
    compiled = check(mixture(biased=True), FakeMesh(ep=3), samples(1), samples())
    assert compiled.plan.tensors["up"].spec[0] == "ep"


def interleaved(rows):
    return rows[:, ::2].clamp(max=0.5) * rows[:, 1::2].sigmoid()


def normalised(rows):
    groups = rows.view(-1, 2, 4)
    return F.layer_norm((groups / groups.abs().amax(-1, keepdim=True).clamp(min=0.1)).flatten(1), (8,))


@pytest.mark.parametrize("activation", [interleaved, normalised, torch.tanh])
@pytest.mark.parametrize("sizes", [{"ep": 2}, {"ep": 2, "tp": 2}], ids=str)
def test_activations(activation, sizes):
    check(mixture(activation=activation), FakeMesh(**sizes))


def by_position(rows):
    return rows.tanh() * torch.arange(len(rows)).unsqueeze(1).cos()


@pytest.mark.parametrize("activation", [lambda rows: rows.cumsum(0), lambda rows: rows - rows.mean(0), by_position])
@pytest.mark.parametrize("count", [1, 6])
def test_an_activation_that_mixes_rows_sees_them_in_token_order(activation, count):
    assert_trains_alike(mixture(activation=activation), FakeMesh(ep=2), (samples(count),), steps=1)


def test_dropout_among_the_experts_is_that_of_any_mesh():
    losses = []
    for sizes in ({"dp": 1}, {"ep": 2}):
        compiled = autopar.compile(mixture(activation=lambda rows: F.dropout(rows, 0.5)), FakeMesh(**sizes))
        losses.append(compiled.step(samples()))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("sizes", [{"ep": 2, "tp": 2}, {"tp": 2, "ep": 2}], ids=str)
@pytest.mark.parametrize("both", [False, True])
def test_a_pin_may_shard_the_experts_by_tp(sizes, both):
    check(mixture(), FakeMesh(**sizes), shardings={"up": (tuple(sizes) if both else "tp", None, None)})


def test_a_pin_may_keep_the_experts_replicated():
    compiled = check(mixture(), FakeMesh(ep=2), shardings={"up": (None,) * 3, "down": (None,) * 3})
    assert not all_to_alls(compiled)
    check(mixture(), FakeMesh(ep=2, tp=2), shardings={"up": (None, "tp", None)})


def test_a_shared_expert_runs_while_tokens_travel():
    compiled = check(mixture(shared=True), FakeMesh(ep=2))
    code = compiled.program(0)["forward_0"].code
    assert code.index("send_tokens") < code.index("shared.weight") < code.index("sorted_matmul")


@pytest.mark.skipif(not os.environ.get("AUTOPAR_SLOW"), reason="compiles for a minute; set AUTOPAR_SLOW=1")
def test_inductor_takes_any_number_of_rows():
    check(mixture(favour=(0,)), FakeMesh(ep=3), samples(), -samples(), backend="inductor", recompute=".ops")


def test_bad_arguments():
    model, x = mixture(), samples()[..., :1].expand(-1, -1, 6)
    experts, weights = torch.zeros(6, 3, 2, dtype=torch.long), x[..., :2]
    with pytest.raises(autopar.Error, match=r"routed_experts got the shapes.*\(count, hidden, width\)"):
        autopar.routed_experts(x, experts, weights, model.up.mT, model.down, swiglu)
    with pytest.raises(RuntimeError, match="index is not in 0 to 3"):
        autopar.routed_experts(x, experts + 4, weights, model.up, model.down, swiglu)
