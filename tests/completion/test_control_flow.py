"""`cond`, `while_loop` and `scan` equal the same control flow written in Python, and are cut inside."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan

import autopar
from autopar.ir.context import Reason
from tests.ranks import run_ranks
from tests.reference import assert_close, prepared


class Python:
    @staticmethod
    def cond(predicate, if_true, if_false, operands):
        return (if_true if predicate else if_false)(*operands)

    @staticmethod
    def while_loop(test, body, values):
        while test(*values):
            values = body(*values)
        return values

    @staticmethod
    def scan(step, value, sequence, reverse=False):
        outputs = []
        for x in sequence.unbind()[:: -1 if reverse else 1]:
            value, output = step(value, x)
            outputs.append(output)
        return value, torch.stack(outputs[:: -1 if reverse else 1])


class Torch:
    cond, while_loop, scan = map(staticmethod, (torch.cond, torch.while_loop, scan))


class Net(nn.Module):
    """`middle(self, hidden, count)` is the control flow under test."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 10), nn.Linear(10, 6)
        self.other, self.last = nn.Linear(6, 6), nn.Linear(6, 3)
        self.middle, self.flow = middle, Torch

    def block(self, h):
        return self.down(self.up(h).tanh_())

    def forward(self, x, count):
        return self.last(self.middle(self, self.first(x), count)).square().mean()


def branch(net, h, count):
    return net.flow.cond(count > 1, lambda h: net.block(h) + h, lambda h: net.other(h).sin(), (h,))


def branch_on_activations(net, h, count):
    return net.flow.cond(h.mean().abs() < count, net.block, net.other, (h,)) + net.other(h)


def branch_that_would_fail(net, h, count):
    """The branch not taken has an infinite gradient, or an index out of range."""
    return net.flow.cond(
        count > 0, lambda: (net.block(h).square() * count).sqrt(), lambda: h * h[:, (10 * count)[None]], ()
    )


def nested_branches(net, h, count):
    return net.flow.cond(count > 0, lambda h: branch(net, h * 2, count).cos(), lambda h: h.clone(), (h,))


def loop(net, h, count):
    start = torch.zeros((), dtype=torch.int64)
    return net.flow.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, h + net.block(h)), (start, h))[1]


def loop_from_constants(net, h, count):
    def body(i, state, previous):
        return i + 1, net.block(state + h * previous).tanh(), state.clone()

    _, state, _ = net.flow.while_loop(lambda i, *_: i < count + 1, body, (0, torch.zeros_like(h), torch.ones_like(h)))
    return state + net.block(h)


def loop_until_small(net, h, count):
    def body(h):
        return (h * net.block(h).sigmoid() * 0.7,)

    return net.flow.while_loop(lambda h: h.square().mean() > 0.3 / (1 + 9 * count), body, (h,))[0]


def recurrence(net, h, count, reverse=False):
    def step(state, x):
        state = net.block(state + x).tanh()
        return state, net.other(state)

    state, outputs = net.flow.scan(step, torch.zeros_like(h[:, 0]), h.transpose(0, 1), reverse=reverse)
    return (outputs + state).transpose(0, 1)


def reversed_recurrence(net, h, count):
    return recurrence(net, h, count, reverse=True)


def branch_in_loop(net, h, count):
    def body(i, h):
        return i + 1, branch(net, h, i + 1)

    return net.flow.while_loop(lambda i, h: i < count, body, (torch.zeros_like(count), h))[1]


def loop_in_branch(net, h, count):
    return net.flow.cond(count > 1, lambda h: loop(net, net.other(h), count).sin() + h, net.block, (h,))


def scan_in_loop(net, h, count):
    def body(i, h):
        return i + 1, recurrence(net, net.other(h), count)

    return net.flow.while_loop(lambda i, h: i < count, body, (torch.zeros_like(count), h))[1]


def gradient_through_branch(net, h, count):
    (slope,) = torch.autograd.grad(branch_that_would_fail(net, h, count).sum(), h, create_graph=True)
    return slope.tanh() + h


def gradient_in_loop(net, h, count):
    def body(i, h):
        return i + 1, h - 0.1 * torch.autograd.grad(net.block(h).square().sum(), h, create_graph=True)[0]

    return net.flow.while_loop(lambda i, h: i < count, body, (torch.zeros_like(count), h))[1]


def stale_view(net, h, count):
    """Autograd and the trace both bring `view` up to date inside the first branch that uses it."""
    h = h.clone()
    view = h[:, 1]
    h.mul_(2)
    return net.flow.cond(count > 1, lambda: net.block(view), lambda: net.other(view), ()) + view


def scan_over_layers(net, h, count):
    weights = torch.stack([net.other.weight, 2 * net.other.weight.T])
    return net.flow.scan(lambda h, weight: (net.block(h @ weight), weight.sum()), h, weights)[0]


def indexed_by_the_counter(net, h, count):
    def body(i, state):
        return i + 1, net.block(state + h[:, i] * h[..., -1 - i, i, None]) * h[h > 0].mean()

    return net.flow.while_loop(lambda i, _: i < count, body, (0, h[:, 0].clone()))[1]


PER_ROW = [branch, branch_that_would_fail, nested_branches, loop, loop_from_constants, recurrence, reversed_recurrence]
PER_ROW += [branch_in_loop, loop_in_branch, scan_in_loop, gradient_through_branch, gradient_in_loop]
PER_ROW += [stale_view, scan_over_layers]
INTERACTING = [branch_on_activations, loop_until_small, indexed_by_the_counter]
PINS = {"up.weight": ("tp", None), "down.weight": (None, "tp")}


def compiled(middle, mesh, stages=None, **strategy):
    pins = PINS if "tp" in mesh.dim_names else None
    strategy = autopar.Strategy(**{"search": "none"} | strategy)
    return autopar.compile(prepared(Net(middle)), mesh, shardings=pins, stages=stages, strategy=strategy)


def assert_alike(middle, mesh, rows=(7, 7, 7), **options):
    reference = prepared(Net(middle))
    reference.flow, model = Python, compiled(middle, mesh, **options)
    for count, size in zip((3, 0, 1), rows):
        x, count = torch.randn(size, 5, 4, dtype=torch.float64), torch.tensor(count)
        expected = reference(x, count)
        expected.backward()
        assert_close(model.step(x, count), expected.detach(), "loss", 1e-9)
        for name, parameter in reference.named_parameters():
            found = model.get_parameter(name).grad
            if found is not None or parameter.grad is not None:
                wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                assert_close(found, wanted, f"gradient of {name}", 1e-9)
    return model


@pytest.mark.parametrize("middle", PER_ROW + INTERACTING)
def test_equal_to_python(middle):
    mesh = autopar.FakeMesh(pp=2, dp=2, tp=2)
    model = assert_alike(middle, mesh, microbatches=2 if middle in PER_ROW else None)
    assert model.plan.fallbacks == [] or middle is indexed_by_the_counter
    assert model.plan.strategy.microbatches == (2 if middle in PER_ROW else 1) or model.plan.statistics


@pytest.mark.parametrize("middle", [branch, scan_in_loop])
def test_with_zero_recomputation_empty_shards_and_new_sizes(middle):
    assert_alike(middle, autopar.FakeMesh(dp=3), rows=(2, 7, 5), zero=3, recompute=True)
    assert_alike(middle, autopar.FakeMesh(pp=2, tp=2), schedule="zb-h1", microbatches=2, zero=3, recompute=True)


@pytest.mark.parametrize("seed", range(6))
def test_any_layout_inside_a_body(seed):
    chance = random.Random(seed)

    def at_random(context, axis, fixed=None):
        for value in context.graph.parameters.values():
            context.state.placements[axis][value.index] = chance.randrange(-1, len(context.factoring.factors(value)))
        for op, choices in zip(context.graph.ops, context.factoring.choices):
            context.choose(axis, op, chance.choice(choices), Reason("planner"))

    middle = [branch_in_loop, loop_in_branch, scan_in_loop][seed % 3]
    with mock.patch("autopar.completion.complete_axis", at_random):
        model = assert_alike(middle, autopar.FakeMesh(x=2, dp=2), rows=(3, 3), microbatches=1 + seed % 2)
    assert len(model.plan.collectives) > 20


def on_real_ranks():
    for middle in (loop_in_branch, scan_in_loop, loop_until_small):
        for sizes in ({"dp": 2}, {"tp": 2}):
            assert_alike(middle, autopar.ProcessMesh(**sizes))


def test_two_real_ranks():
    run_ranks(on_real_ranks, 2)


@pytest.mark.parametrize("middle", [branch, loop, recurrence])
def test_batch_and_weights_stay_cut_inside(middle):
    model = compiled(middle, autopar.FakeMesh(dp=2, tp=2))
    plan = model.prepare(torch.randn(8, 5, 4).double(), torch.tensor(2))
    assert {collective.kind for collective in plan.collectives} == {autopar.CollectiveKind.ALL_REDUCE}
    assert {c.phase for c in plan.collectives if c.mesh_dim == "dp"} == {"collect", "gradients"}
    assert [c.phase for c in plan.collectives if c.mesh_dim == "tp"] == ["forward", "backward"]


def test_a_loop_that_tests_the_whole_batch_refuses_micro_batches():
    with pytest.raises(autopar.Error, match="microbatches=2 would change the result"):
        assert_alike(loop_until_small, autopar.FakeMesh(pp=2), microbatches=2)


def test_stage_pins_may_cut_a_branch_but_not_a_loop():
    assert_alike(branch, autopar.FakeMesh(pp=2), stages={"up": 0, "down": 1})
    with pytest.raises(autopar.Error, match="cut the loop"):
        assert_alike(loop, autopar.FakeMesh(pp=2), stages={"up": 0, "down": 1})


def test_each_trip_draws_new_masks_on_any_mesh():
    class Masks(nn.Module):
        def forward(self, x):
            return scan(lambda state, x: (state.clone(), F.dropout(x, 0.5)), x[:, 0], x, dim=1)[1]

    outputs = []
    for ranks in (1, 2):
        torch.manual_seed(0)
        outputs.append(autopar.compile(Masks(), autopar.FakeMesh(dp=ranks))(torch.ones(4, 3, 32)))
    assert torch.equal(*outputs)
    assert len(outputs[0].flatten(0, 1).unique(dim=0)) == 12


def gradient_through_loop(net, h, count):
    return torch.autograd.grad(loop(net, h, count).sum(), h, create_graph=True)[0]


def unlike_branches(net, h, count):
    return torch.cond(count > 0, net.up, net.other, (h,))


def buffer_in_branch(net, h, count):
    def count_it(h):
        net.seen = net.seen + 1
        return h + 1

    return torch.cond(count > 0, count_it, net.other, (h,))


def write_in_branch(net, h, count):
    return torch.cond(count > 0, lambda: h[:].add_(1), lambda: net.other(h), ()) + h


@pytest.mark.filterwarnings("ignore:autopar..carr")
@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (gradient_through_loop, "gradient through a while_loop"),
        (unlike_branches, "must return alike"),
        (write_in_branch, "writes to a tensor from outside"),
        (buffer_in_branch, "changes the buffer 'seen'"),
    ],
)
def test_refusals_name_the_line(middle, message):
    net = Net(middle)
    net.register_buffer("seen", torch.zeros(()))
    with pytest.raises(autopar.Error, match=rf"(?s)test_control_flow.py:\d+.*{message}"):
        autopar.compile(net, autopar.FakeMesh(dp=2)).step(torch.randn(4, 5, 4), torch.tensor(1))
