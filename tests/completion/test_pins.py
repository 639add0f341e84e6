"""Pins hold, and those that cannot are errors that say why."""

import pytest
from torch import nn

import autopar
from autopar import FakeMesh
from autopar.errors import PlanError
from tests.completion.contexts import blocks, completed, context_of, ops, result, spec
from tests.reference import assert_trains_alike
from tests.rules.test_arithmetic import Model, randn

UP, DOWN = "blocks.0.up.weight", "blocks.0.down.weight"


@pytest.fixture(scope="module")
def graph():
    return context_of(blocks(2), FakeMesh(dp=1)).graph


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({UP: ("tp", None), DOWN: ("tp", None)}, {}),
        ({UP: ("tp", None), DOWN: (None, None)}, {}),
        ({UP: ("tp", None), DOWN: (None, ...)}, {DOWN: (None, "tp")}),
        ({UP: ("tp", None), DOWN: (..., None)}, {DOWN: (None, None)}),
        ({UP: (("dp", "tp"), None)}, {}),
        ({UP: ("tp", "dp"), DOWN: ("dp", ...)}, {DOWN: ("dp", "tp")}),
        ({"blocks.0.gain": ("tp",)}, {UP: ("tp", None), DOWN: (None, "tp")}),
        ({"arg0": ("dp", "tp", None)}, {UP: (None, None)}),
        ({"arg0": (None, "dp", "tp")}, {}),
        ({"arg0": (None, None, None)}, {}),
    ],
    ids=str,
)
def test_pins_hold_and_train(pins, expected):
    model = assert_trains_alike(
        blocks(1), FakeMesh(dp=2, tp=2), (randn(5, 6, 4),), steps=1, shardings=pins, search="none"
    )
    context = model.executable.context
    context.validate()
    assert {name: spec(context, name) for name in pins | expected} == pins | expected


def test_a_pinned_weight_beside_dp_leaves_the_batch_cut(graph):
    context = completed(graph, FakeMesh(dp=2), {"*.weight": ("dp", None)})
    assert result(context, "aten.tanh").spec == ("dp", None, None)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"*.up.wieght": ("tp", None)}, r"matches no parameter.*Nearest.*up\.weight"),
        ({UP: ("tp",)}, "one entry a dimension"),
        ({UP: "tp"}, "one entry a dimension"),
        ({UP: ("pt", None)}, "cannot shard by 'pt'. Nearest"),
        ({UP: ("pp", None)}, "cannot shard by 'pp'"),
        ({UP: (0, None)}, "cannot shard by 0"),
        ({UP: ("tp", "tp")}, "uses 'tp' twice"),
        ({UP: (("tp", "dp"), None)}, "in the mesh's order"),
        ({UP: ("tp", None), "*.up.weight": (None, "tp")}, "conflict on 'blocks.0.up.weight'"),
        ({"arg0": ("tp", None, None)}, "shards the batch"),
    ],
    ids=str,
)
def test_sharding_errors(graph, pins, message):
    with pytest.raises(PlanError, match=message):
        completed(graph, FakeMesh(pp=2, dp=2, tp=2), pins)


def stages_of_blocks(context):
    return [context.state.stages[op.index] for op in ops(context, "aten.tanh")]


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({}, [0, 0, 1, 1, 2, 2]),
        ({"blocks.1": 1, "blocks.2": 2}, [0, 1, 2, 2, 2, 2]),
        ({"blocks.3": 0}, [0, 0, 0, 0, 1, 2]),
    ],
    ids=str,
)
def test_stage_pins_are_completed(pins, expected):
    context = context_of(blocks(6), FakeMesh(pp=3), stages=pins)
    assert stages_of_blocks(context) == expected
    assert result(context, "aten.sigmoid").stages == ()
    assert [context.state.storage[f"blocks.{index}.up.bias"].holders for index in range(6)] == [(s,) for s in expected]


def test_a_value_of_the_inputs_alone_is_computed_on_each_stage():
    model = autopar.compile(blocks(2), FakeMesh(pp=2), strategy=autopar.Strategy(search="none", microbatches=1))
    plan = model.prepare(randn(8, 4))
    assert [c.phase for c in plan.collectives if c.kind == "send"] == ["forward", "backward"]
    assert all("sigmoid" in model.program(rank)[f"forward_{rank}"].code for rank in range(2))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"block.1": 1}, r"matches no module.*blocks\.1"),
        ({"blocks.1": 2}, "out of range"),
        ({"blocks.1": "1"}, "out of range"),
        ({"blocks.0": 1, "blocks.1": 0}, "must not decrease"),
        ({"blocks.0": 0, "blocks.0.up": 1}, "conflict"),
        ({"blocks.0.up": 1, "blocks.0": 0}, "conflict"),
        ({"blocks.?": 0, "blocks.1": 1}, "conflict"),
    ],
    ids=str,
)
def test_stage_errors(pins, message):
    with pytest.raises(PlanError, match=message):
        context_of(blocks(2), FakeMesh(pp=2), stages=pins)


def pinned_inside(mesh, sub_mesh, entries=("dp", None, None), **options):
    def forward(m, x):
        return m.c(m.b(autopar.shard_tensor(m.a(x).tanh(), entries, sub_mesh).tanh()).tanh()).sum()

    return context_of(Model(forward, **{name: nn.Linear(4, 4) for name in "abc"}), mesh, **options)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_sub_mesh_pins_the_stage(rank):
    mesh = FakeMesh(pp=3, dp=2)
    attr = result(pinned_inside(mesh, mesh.select(pp=rank)), "autopar.pin")
    assert (attr.process_mesh, attr.spec, attr.stages) == (mesh.select(pp=rank), ("dp", None, None), (rank,))


def test_errors_of_pins_in_the_model_name_their_line():
    mesh = FakeMesh(pp=2, dp=2)
    with pytest.raises(PlanError, match=r"test_pins.py:\d+ is no pipeline stage"):
        pinned_inside(mesh, mesh.select(dp=0))
    with pytest.raises(PlanError, match=r"test_pins.py:\d+ cannot shard by 'tp'"):
        pinned_inside(mesh, None, (None, None, "tp"))
    with pytest.raises(PlanError, match=r"'': 0 and in the model at .*test_pins.py:\d+ conflict"):
        pinned_inside(mesh, mesh.select(pp=1), stages={"": 0})


def test_batch_dims():
    context = context_of(blocks(1), FakeMesh(dp=2), batch_dims={"arg0": 1})
    assert result(context, "aten.tanh").spec == (None, "dp", None)
    with pytest.raises(PlanError, match=r"no tensor argument\. Nearest"):
        context_of(blocks(1), FakeMesh(dp=2), batch_dims={"arg": 1})
    with pytest.raises(PlanError, match="dimension 3, but its shape"):
        context_of(blocks(1), FakeMesh(dp=2), batch_dims={"arg0": 3})
