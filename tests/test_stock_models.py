"""Unedited Hugging Face models with Megatron-style pins equal one device."""

import pytest

import autopar
from tests.ranks import run_ranks
from tests.reference import GPT2_PINS, LLAMA_PINS, assert_trains_alike, gpt2, llama, text_batch

MODELS = {"llama": (llama, LLAMA_PINS), "gpt2": (gpt2, GPT2_PINS)}


def train(name, mesh, **options):
    build, pins = MODELS[name]
    pins = pins if "tp" in mesh.dim_names else None
    model = assert_trains_alike(build(), mesh, kwargs=text_batch(), shardings=pins, tolerance=1e-5, **options)
    assert model.plan.fallbacks == []
    return model


@pytest.mark.parametrize("schedule", ["fthenb", "1f1b"])
@pytest.mark.parametrize("name", MODELS)
def test_three_dimensions(name, schedule):
    plan = train(name, autopar.FakeMesh(pp=2, dp=2, tp=2), microbatches=4, schedule=schedule).plan
    assert plan.strategy.microbatches == 4
    assert set(plan.stages.values()) == {0, 1}
    assert plan.tensors["input_ids"].spec == ("dp", None)
    assert plan.tensors["lm_head.weight"].dims_mapping == ((1, -1) if name == "llama" else (2, -1))


def on_real_ranks():
    for name in MODELS:
        for sizes in ({"dp": 2}, {"tp": 2}, {"pp": 2}):
            train(name, autopar.ProcessMesh(**sizes))


def test_two_real_ranks():
    run_ranks(on_real_ranks, 2)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_tensor_parallel_communication(name, layers):
    build, pins = MODELS[name]
    strategy, batch = autopar.Strategy(search="none"), text_batch()
    plan = autopar.compile(build(layers), autopar.FakeMesh(tp=2), shardings=pins, strategy=strategy).prepare(**batch)
    assert len(plan.collectives) <= 4 * layers + 8
    assert {collective.kind for collective in plan.collectives} == {autopar.CollectiveKind.ALL_REDUCE}
    hidden_bytes = batch["input_ids"].numel() * 32 * 8
    assert max(collective.bytes for collective in plan.collectives) == hidden_bytes
