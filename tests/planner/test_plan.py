import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import autopar
from autopar import FakeMesh, Plan, compiler
from autopar.errors import PlanError
from tests.planner.small import Chain, plan_transformer, planned, tokens, transformer
from tests.reference import assert_trains_alike

MESH = FakeMesh(pp=2, dp=2, tp=2)
QUERY = "layers.0.attention.q_proj.weight"


@pytest.fixture(scope="module")
def plan():
    fields = {"microbatches": 4, "schedule": "zb-v", "zero": 2}
    return planned(transformer(), MESH, *tokens(), shardings={"*.up_proj.weight": ("tp", None)}, **fields)


def test_a_saved_plan_loads_equal_and_runs_without_a_search(plan, tmp_path, monkeypatch):
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == plan and loaded.digest() == plan.digest() and loaded.explain() == plan.explain()
    assert Plan.model_validate_json(plan.model_dump_json()) == plan
    monkeypatch.setattr(compiler, "search", None)
    model = assert_trains_alike(transformer(), MESH, tokens(), steps=1, plan=tmp_path / "plan.json", strategy=None)
    assert model.plan == plan


@pytest.mark.parametrize("mesh", [FakeMesh(dp=2, tp=2), FakeMesh(a=2, b=2)], ids=str)
def test_a_given_plan_makes_the_searched_plan_s_collectives(mesh):
    def calls(**options):
        with torch.device("meta"):
            model, batch = type(transformer(0))(1024, 2, 256), [torch.zeros(2, 4096, dtype=torch.int64) for _ in "xy"]
        model = autopar.compile(model, mesh, cluster="h100", **options)
        made = model.prepare(*batch)
        nodes = (node for program in model.program(0).values() for node in program.graph.nodes)
        return made, sorted(node.target for node in nodes if str(node.target).startswith(("all_", "reduce_")))

    made, searched = calls()
    assert searched and calls(plan=made)[1] == searched


def test_the_file_grows_with_neither_ranks_nor_microbatches(tmp_path):
    sizes = []
    for data, count in ((2, 2), (256, 128)):
        mesh, fields = FakeMesh(pp=2, dp=data, tp=2), {"microbatches": count, "schedule": "1f1b", "zero": 0}
        made = plan_transformer(mesh, rows=data * count, **fields)
        made.save(tmp_path / "plan.json")
        sizes.append((tmp_path / "plan.json").stat().st_size)
        assert Plan.load(tmp_path / "plan.json") == made
    assert len(made.collectives) > 128 * 16 and sizes[1] < 1.1 * sizes[0]


def test_a_mesh_with_its_own_order_survives(tmp_path):
    made = plan_transformer(FakeMesh([[3, 1], [0, 2]], dim_names=("pp", "dp")), layers=2)
    made.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").tensors["lm_head.weight"].process_mesh.process_ids == (0, 2)


@pytest.mark.parametrize(
    "other", [Chain(4, 8, 4, activation=nn.ReLU), Chain(4, 8, 4, 4), Chain(4, 6, 4), nn.Linear(4, 1)]
)
def test_another_model_is_refused(other):
    made = planned(Chain(4, 8, 4), FakeMesh(dp=2), torch.ones(2, 4))
    with pytest.raises(PlanError, match="another model"):
        autopar.compile(other, FakeMesh(dp=2), plan=made).step(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("decisions", "parameters", QUERY, "holders"), [1]),
        (("decisions", "batch_axes"), [1]),
        (("strategy", "chunks"), 1),
        (("mesh", "shape"), [2, 10**9, 2]),
        (("mesh",), None),
        (("digest",), ""),
        (("tensors", QUERY, "spec"), [None, None]),
        (("tensors", QUERY, "pipeline_rank"), 7),
        (("tensors",), []),
        (("collectives", 0, -1), 10**12),
        (("collectives", 0, 1), "DP"),
        (("collectives", 0), []),
        (("cost", "stages", "forward"), [1.0]),
        (("cost", "microbatches"), 0),
    ],
    ids=str,
)
def test_an_edited_file_is_refused(plan, tmp_path, keys, value):
    fields = inner = json.loads(plan.model_dump_json())
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = value
    (tmp_path / "plan.json").write_text(json.dumps(fields))
    with pytest.raises(PlanError):
        autopar.compile(transformer(), MESH, plan=tmp_path / "plan.json")


@pytest.mark.parametrize(
    "change",
    [{"holders": (2,)}, {"holders": ()}, {"layout": (-1, 9, -1)}, {"storage": (-1,)}, {"storage": (-2, 0, -1)}],
)
def test_unsound_decisions_are_refused(plan, change):
    parameters = plan.decisions.parameters | {QUERY: replace(plan.decisions.parameters[QUERY], **change)}
    damaged = plan.model_copy(update={"decisions": replace(plan.decisions, parameters=parameters)})
    with pytest.raises(PlanError, match="damaged"):
        autopar.compile(transformer(), MESH, plan=damaged)


def test_explanations_end_at_a_pin_or_a_cost(plan):
    assert "the pin '*.up_proj.weight'" in plan.explain("layers.0.up_proj.weight")
    assert " replicated; " in plan.explain(QUERY) and "zero=2" in plan.explain(QUERY)
    pinned = plan_transformer(FakeMesh(tp=2), shardings={"*.up_proj.weight": ("tp", None)}, search="none")
    assert "follows from the pin '*.up_proj.weight'" in pinned.explain("layers.0.down_proj.weight")
    for word in ("activations", "optimizer", "exposed", "MFU", "Runners-up", "not measured"):
        assert word in plan.explain()
    with pytest.raises(PlanError, match=r"Nearest: 'lm_head\.weight'"):
        plan.explain("lm_head.wieght")


def test_the_timeline_is_that_of_the_cost(plan):
    timeline = plan.timeline()
    assert timeline.bubble == plan.cost.bubble and 0 < timeline.seconds < plan.cost.step_seconds
    assert sum(span.action.kind is autopar.schedules.Kind.F for span in timeline.spans) == 4 * 4


def test_stages_cover_unused_modules_too():
    model = transformer()
    model.spare = nn.Linear(2, 2)
    names = {name for name, _ in model.named_modules()}
    assert planned(model, FakeMesh(pp=2), *tokens()).stages.keys() == names
