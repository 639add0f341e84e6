"""`backend="auto"` is Inductor on a GPU and eager on a CPU, and a plan records which."""

import autopar
from autopar import FakeMesh, Strategy
from tests.planner.small import plan_transformer, planned, tokens, transformer


def test_it_follows_the_devices_that_will_run_the_model():
    assert Strategy().backend == "auto"
    assert plan_transformer(FakeMesh(1), cluster="h100").strategy.backend == "inductor"
    assert plan_transformer(FakeMesh(1), cluster="h100", backend="eager").strategy.backend == "eager"
    assert planned(transformer(), FakeMesh(1), *tokens(), cluster="h100").strategy.backend == "eager"


def test_it_agrees_with_any_plan():
    plan = planned(transformer(), FakeMesh(1), *tokens(), backend="inductor")
    model = autopar.compile(transformer(), FakeMesh(1), plan=plan, strategy=Strategy(backend="auto"))
    assert model.prepare(*tokens()).strategy.backend == "inductor"
