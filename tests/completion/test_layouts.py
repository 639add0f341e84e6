"""How cuts spread from the pins."""

import sys

import pytest
import torch
from torch import nn

import autopar
from autopar import FakeMesh
from autopar.completion import Guidance, Pins, complete, make_context
from autopar.completion.microbatches import interaction
from tests.completion.contexts import MEGATRON, blocks, completed, context_of, result, spec
from tests.rules.test_arithmetic import Model, centre, randn


@pytest.fixture(scope="module")
def graph():
    return context_of(blocks(2), FakeMesh(dp=1)).graph


@pytest.mark.parametrize("name", ["dp", "anything"])
def test_with_no_pins_the_batch_is_cut(graph, name):
    context = completed(graph, FakeMesh(**{name: 2}), {})
    assert spec(context, "arg0") == result(context, "aten.tanh").spec == (name, None, None)
    assert {entry for parameter in graph.parameters for entry in spec(context, parameter)} == {None}


@pytest.mark.parametrize("pin", MEGATRON)
def test_one_pin_a_block_completes_it_forward_and_backward(graph, pin):
    context = completed(graph, FakeMesh(dp=2, tp=2), {pin: MEGATRON[pin]})
    names = ["up.weight", "up.bias", "down.weight", "down.bias"]
    assert [spec(context, f"blocks.1.{name}") for name in names] == [("tp", None), ("tp",), (None, "tp"), (None,)]
    assert result(context, "aten.tanh").spec == ("dp", None, "tp")
    assert result(context, "aten.add.Tensor", -1).spec == ("dp", None, None)


@pytest.mark.parametrize("large_first", [False, True])
@pytest.mark.parametrize("large_left", [False, True])
def test_a_conflict_moves_the_smaller_tensor(large_first, large_left):
    def forward(m, x):
        makers = {
            "large": lambda: autopar.reshard(m.a(x), (None, "tp", None)),
            "small": lambda: autopar.reshard(m.b(x[0]), (None, "tp")),
        }
        made = {name: makers[name]() for name in sorted(makers, reverse=not large_first)}
        return torch.atan2(*(made[name] for name in sorted(made, reverse=not large_left))).sum()

    context = context_of(Model(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), FakeMesh(tp=2))
    assert result(context, "aten.atan2").spec == (None, "tp", None)


@pytest.mark.parametrize(("pin", "upstream"), [(autopar.shard_tensor, "tp"), (autopar.reshard, None)])
def test_reshard_stops_the_backward_flow(pin, upstream):
    model = Model(lambda m, x: pin(m.a(x).tanh(), (None, None, "tp")).sin().sum(), a=nn.Linear(4, 10))
    context = context_of(model, FakeMesh(tp=2))
    assert spec(context, "a.weight") == (upstream, None)
    assert result(context, "aten.tanh").spec == (None, None, upstream)
    assert result(context, "aten.sin").spec == (None, None, "tp")


def test_partial_gradients_are_summed_before_they_are_reduced():
    def forward(m, x):
        x = m.first(x)
        return (m.q(x) * m.k(x) * m.v(x)).square().sum()

    model = Model(forward, **{name: nn.Linear(4, 4) for name in ("first", "q", "k", "v")})
    strategy = autopar.Strategy(search="none")
    model = autopar.compile(model, FakeMesh(tp=2), shardings={"q.weight": ("tp", None)}, strategy=strategy)
    assert [c.kind for c in model.prepare(randn(8, 4)).collectives if c.phase == "backward"] == ["all_reduce"]


@torch.library.custom_op("completion::product", mutates_args=())
def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * y


product.register_fake(lambda x, y: x * y)


def test_micro_batches_are_not_chosen_where_each_would_repeat_all_the_work():
    model = Model(lambda m, x: m.b(product(x, m.a.bias.detach())).sum(), **layers())
    context = context_of(model, FakeMesh(pp=2))
    assert context.rules[interaction(context)[0].index] is None and context.state.microbatches == 1


def test_a_reduction_of_the_inputs_alone_leaves_micro_batches_possible():
    context = context_of(Model(lambda m, x: m.b(m.a(x * centre(x))).sum(), **layers()), FakeMesh(pp=2))
    assert interaction(context)[0] is None and context.state.microbatches > 1


def layers():
    return {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}


def calls(graph, mesh):
    """How many functions are called, or resumed, from the graph to its instructions."""
    count = 0

    def tick(*_):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        context = make_context(graph, mesh, Pins(MEGATRON))
        complete(context, Pins(MEGATRON), Guidance((0, 1), microbatches=2, zero=1))
    finally:
        sys.setprofile(None)
    return count


def test_work_is_linear_in_the_graph_and_does_not_grow_with_the_mesh():
    small, large = (context_of(blocks(count), FakeMesh(dp=1)).graph for count in (6, 48))
    few, many = FakeMesh(pp=2, dp=2, tp=2), FakeMesh(pp=2, dp=256, tp=2)
    for mesh in (few, many):
        calls(small, mesh)  # fills the caches
    assert calls(large, few) / len(large.ops) <= calls(small, few) / len(small.ops)
    assert calls(large, many) <= 1.05 * calls(large, few)
