"""What a DistributedContext holds, and that it can be validated, backed up and restored."""

import inspect

import pytest

from autopar import FakeMesh
from autopar.completion import Guidance, Pins, complete
from autopar.errors import PlanError
from autopar.ir.context import FLOATING
from autopar.ir.layout import REPLICATED
from tests.completion.contexts import MEGATRON, Block, blocks, context_of, ops, result, spec

MESH = FakeMesh(pp=2, dp=2, tp=2)


@pytest.fixture(scope="module")
def shared():
    stages = {f"blocks.{index}": index for index in range(4)}
    return context_of(blocks(4), MESH, strategy={"schedule": "vpp", "chunks": 2}, shardings=MEGATRON, stages=stages)


@pytest.fixture
def context(shared):
    shared.backup()
    yield shared
    shared.restore()


def test_a_tensors_dist_attr(context):
    attr = context.tensor_attr(context.graph.parameters["blocks.3.down.weight"])
    assert (attr.process_mesh, attr.dims_mapping, attr.stages, attr.chunk) == (MESH.select(pp=1), (-1, 1), (3,), 1)
    assert attr.pinned == {"dp", "tp"} and attr.partial == {}
    assert result(context, "aten.tanh").spec == ("dp", None, "tp") and not result(context, "aten.tanh").pinned
    assert [result(context, "aten.tanh", index).chunk for index in range(4)] == [0, 0, 1, 1]


def test_an_ops_dist_attr(context):
    op = next(op for op in ops(context, "aten.addmm") + ops(context, "aten.mm") if op.module == "blocks.1.down")
    attr = context.op_attr(op)
    assert (attr.process_mesh, attr.stage) == (MESH.select(pp=1), 1)
    assert attr.needs[-2:] == tuple(map(context.layout, op.operands[-2:]))
    assert context.tensor_attr(op.results[0]).partial == {"tp": "sum"}


def test_reasons_lead_back_to_a_pin(context):
    def reason(value, name):
        return context.tensor_attr(value).reasons[name]

    value = ops(context, "aten.tanh")[0].results[0]
    while reason(value, "tp").kind == "operand":
        value = reason(value, "tp").detail
    assert reason(value, "tp") == ("pin", "'*up.weight': ('tp', None)")
    assert reason(context.graph.inputs["arg0"], "dp").kind == "batch"
    kind, user = reason(context.graph.parameters["blocks.0.up.bias"], "tp")
    assert (kind, user.module) == ("consumer", "blocks.0.up")


def test_gradients_link_to_their_forward_values(context):
    graph = context.graph
    for name, terms in graph.gradients.items():
        assert all(graph.gradient_of[term] is graph.parameters[name] for term in terms)
        assert {context.tensor_attr(term).spec for term in terms} == {spec(context, name)}
        assert all(context.tensor_attr(term).partial["dp"] == "sum" for term in terms)
    for op in ops(context, "aten.tanh_backward", backward=True):
        gradient, output = op.operands
        assert graph.gradient_of[gradient] is output
        assert context.layout(gradient) == context.layout(output)
        assert context.state.stages[op.index] == context.state.stages[output.producer.index]


def test_every_op_knows_its_module_and_line(context):
    lines, first = inspect.getsourcelines(Block.forward)
    assert all(op.line for op in context.graph.ops)
    inside = [op for op in context.graph.ops if op.module]
    assert {op.line for op in inside} == {f"{inspect.getsourcefile(Block)}:{first + len(lines) - 1}"}
    for backward in (False, True):
        modules = {op.module for op in inside if op.backward == backward}
        assert modules == {f"blocks.{i}{part}" for i in range(4) for part in ("", ".up", ".down")}


def test_meshes_and_peers(context):
    assert [mesh.process_ids for mesh in context.meshes] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert context.peers(1) == ((5,), (5,))
    straight = context_of(blocks(3), FakeMesh(dp=2, pp=3))
    assert [straight.peers(rank) for rank in (3, 4, 5)] == [((), (4,)), ((3,), (5,)), ((4,), ())]
    assert context_of(blocks(1), FakeMesh(dp=2)).peers(1) == ((), ())


def test_backups_are_a_stack_above_the_original():
    context = context_of(blocks(1), FakeMesh(tp=2), shardings=MEGATRON)
    completed, op = context.state.copy(), ops(context, "aten.tanh")[0]
    context.backup()
    context.choose(0, op, context.factoring.choices[op.index][0], None)
    changed = context.state.copy()
    context.backup()
    context.state.stages[op.index] = 7
    context.restore()
    assert context.state == changed != completed
    context.restore()
    assert context.state == completed
    for _ in range(2):
        context.restore(original=True)
        assert set(context.state.placements[0]) == {REPLICATED}
        complete(context, Pins(), Guidance(completed.stage_ranks))
        assert context.state.placements[0] == completed.placements[0]


def test_restoring_without_a_backup_is_an_error():
    with pytest.raises(PlanError, match="no backup"):
        context_of(blocks(1), FakeMesh(tp=2)).restore()


def test_validate_finds_a_result_that_the_op_does_not_give(context):
    context.state.placements[1][ops(context, "aten.tanh")[0].results[0].index] = REPLICATED
    with pytest.raises(PlanError, match=r"aten.tanh.default in module 'blocks.0' .* does not give"):
        context.validate()


def test_validate_finds_a_batch_cut_by_tp(context):
    op = ops(context, "aten.tanh")[0]
    context.choose(1, op, context.state.choices[0][op.index], None)
    with pytest.raises(PlanError, match="cannot be sharded that way along tp"):
        context.validate()


def test_validate_finds_a_broken_pin(context):
    context.state.placements[1][context.graph.parameters["blocks.2.up.weight"].index] = REPLICATED
    with pytest.raises(PlanError, match=r"does not hold for 'blocks.2.up.weight'"):
        context.validate()


@pytest.mark.parametrize(("stage", "message"), [(0, "is on stage 0, but needs"), (FLOATING, "has no stage")])
def test_validate_finds_an_op_on_the_wrong_stage(context, stage, message):
    context.state.stages[ops(context, "aten.tanh")[2].index] = stage
    with pytest.raises(PlanError, match=message):
        context.validate()


def test_validate_finds_a_broken_stage_pin(context):
    context.state.stages = [min(stage, 2) for stage in context.state.stages]
    with pytest.raises(PlanError, match=r"stage pin 'blocks.3': 3 does not hold"):
        context.validate()
