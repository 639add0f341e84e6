"""Planning ends: with a plan, or soon with a refusal."""

import highspy
import pytest
import torch
from torch import nn

import autopar
from autopar.errors import PlanError
from autopar.planner import limits
from autopar.planner.search import elimination
from tests.planner.test_searchers import brute_force, random_model


def plan(mesh, **fields):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model = autopar.compile(model, mesh, loss_fn=lambda y, _: y.sum(), strategy=autopar.Strategy(**fields))
    return model.prepare(torch.empty(8, 8, device="meta"))


@pytest.mark.parametrize("search", ["exact", "none"])
@pytest.mark.parametrize(
    ("sizes", "fields", "message"),
    [
        ({"pp": 4096}, {}, "at most 256 ranks, not pp=4096"),
        (dict.fromkeys("abcdefghij", 2), {}, "10 dimensions.*at most 6"),
        ({"pp": 256, "a": 2, "b": 2}, {}, "2 freely named dimensions.*at most 128 ranks"),
        ({"pp": 64}, {"chunks": 64}, "at most 512 stages"),
        ({"pp": 256}, {"microbatches": 4096}, "not 256 times 4096"),
    ],
)
def test_a_problem_beyond_a_limit_is_refused(sizes, fields, message, search):
    with pytest.raises(PlanError, match=message):
        plan(autopar.FakeMesh(**sizes), search=search, **fields)


def test_dimensions_of_size_one_do_not_count():
    assert plan(autopar.FakeMesh(dp=2, **dict.fromkeys("abcdefghij", 1))).mesh.size() == 2


def test_a_device_count_is_shaped_within_the_limits():
    found = plan(autopar.FakeMesh(1 << 14))
    assert found.mesh.size("pp") <= limits.MAX_PIPELINE_RANKS and found.mesh.size("tp") <= limits.MAX_SEARCHED_TP
    with pytest.raises(PlanError, match="No pipeline"):
        plan(autopar.FakeMesh(131071), schedule="1f1b")  # a prime
    with pytest.raises(PlanError, match="search_budget"):
        autopar.Strategy(search="mcmc", search_budget=10**12)


def solve_with_threads(threads):
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", threads)
    solver.maximize(solver.addIntegral(0, 3))
    return solver.getObjectiveValue()


def test_the_solver_and_another_solve_in_the_process_leave_each_other_alone():
    model = random_model(2)
    assert solve_with_threads(2) == 3
    assert model.cost(elimination.minimise(model, largest=2)) == pytest.approx(brute_force(model), rel=1e-7)
    assert solve_with_threads(2) == 3


def test_a_solve_that_runs_out_of_time_gives_no_layout(monkeypatch):
    monkeypatch.setattr(elimination, "SOLVER_SECONDS", 1e-9)
    with pytest.raises(PlanError, match=r"Time limit.*mcmc"):
        elimination.minimise(random_model(2, variables=12), largest=2)
