"""When the planner recomputes cheap ops, and whether they save what it predicts."""

import pytest

import autopar
from autopar import FakeMesh, Plan, ProcessMesh, Strategy
from autopar.passes import lowered, min_cut
from benchmarks import prediction, workloads
from benchmarks.harness import training
from tests.planner.small import plan_transformer
from tests.ranks import run_ranks

OPS = (".ops",)


def planned(**options):
    options = {"cluster": "h100", "microbatches": 1, "backend": "eager", "layers": 8} | options
    return plan_transformer(FakeMesh(1), width=512, rows=16, length=512, **options)


@pytest.mark.parametrize("search", ["exact", "none"])
def test_it_is_the_default_only_with_inductor_on_a_gpu(search):
    assert planned(backend="inductor", search=search).strategy.recompute == OPS
    assert planned(backend="inductor", search=search, recompute=False).strategy.recompute is False
    assert planned(search=search).strategy.recompute is False
    assert plan_transformer(FakeMesh(1), search=search).strategy.recompute is False


def test_it_lies_between_none_and_whole_blocks():
    none, ops, blocks = (planned(recompute=level).cost for level in (False, OPS, True))
    assert none.peak_bytes > ops.peak_bytes > blocks.peak_bytes
    fused = [planned(recompute=level, backend="inductor").cost.step_seconds for level in (False, OPS)]
    assert max(fused) < none.step_seconds and abs(fused[1] - fused[0]) < ops.step_seconds - none.step_seconds
    assert none.step_seconds < ops.step_seconds < blocks.step_seconds
    assert planned(memory_limit=int(1.03 * ops.peak_bytes)).strategy.recompute == OPS
    tight = planned(memory_limit=int(0.8 * ops.peak_bytes))
    assert tight.strategy.recompute[0] == ".ops" and 0 < len(tight.strategy.recompute[1:]) < 8
    assert "recompute=cheap ops and " in tight.explain()


def test_a_plan_records_it(tmp_path):
    plan = planned(backend="inductor")
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded.strategy.recompute == OPS and loaded.digest() == plan.digest()


def test_a_deeper_model_solves_no_more_cuts():
    solved = []
    for layers in (3, 12):
        min_cut._solve.cache_clear()
        planned(recompute=OPS, layers=layers)
        solved.append(min_cut._solve.cache_info().misses)
    assert solved[0] == solved[1] > 0


def predicted_and_measured():
    workload, found = workloads.transformer(128, 4, 1024, 256), []
    for recompute in (False, OPS):
        strategy, batch = Strategy(recompute=recompute, microbatches=1), workload.batch()
        model = autopar.compile(workload.build(), ProcessMesh(dp=2), strategy=strategy)
        predicted = model.prepare(**batch).cost.peak_bytes
        step = training(lambda model=model, batch=batch: model.step(**batch), model.parameters())
        found.append((predicted, prediction.peak_bytes(model, step)))
    return found


def test_peak_memory_against_two_real_ranks():
    none, ops = run_ranks(predicted_and_measured, 2, timeout=200)[0]
    assert ops[0] == pytest.approx(ops[1], rel=0.1)
    assert none[0] - ops[0] == pytest.approx(none[1] - ops[1], rel=0.1) and ops[1] < 0.9 * none[1]


def without_kept_buckets():
    lowered.KEEPS_BUCKETS.clear()  # as on a GPU
    found = []
    for workload in (workloads.transformer(256, 4, 1024, 256), workloads.transformer(256, 4, 256, 256)):
        strategy, batch = Strategy(recompute=OPS, microbatches=1, zero=0), workload.batch()
        model = autopar.compile(workload.build(), ProcessMesh(dp=1), strategy=strategy)
        cost = model.prepare(**batch).cost
        step = training(lambda model=model, batch=batch: model.step(**batch), model.parameters())
        found.append((cost.peak_bytes, cost.memory[0], prediction.peak_bytes(model, step)))
    return found


def test_gradients_take_the_place_of_freed_activations():
    early, late = run_ranks(without_kept_buckets, 1, timeout=200)[0]
    assert early[1].gradients < late[1].gradients < late[1].parameters
    for predicted, _, measured in (early, late):
        assert predicted == pytest.approx(measured, rel=0.05)
