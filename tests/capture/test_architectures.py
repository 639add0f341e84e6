"""Stock models equal one device on uneven, tensor-parallel and three-dimensional meshes, with their weights cut."""

import fnmatch

import pytest
import torch

import autopar
from benchmarks.architectures import build
from tests.reference import GPT2_PINS, LLAMA_PINS, assert_trains_alike, prepared

ROWS, COLUMNS = ("tp", None), (None, "tp")
PINS = {
    "llama": LLAMA_PINS,
    "gpt2": GPT2_PINS,
    "bert": {
        "*.word_embeddings.weight": ROWS,
        **{f"*.{name}.weight": ROWS for name in ("query", "key", "value", "intermediate.dense")},
        "*.output.dense.weight": COLUMNS,
    },
    "t5": {"shared.weight": ROWS, "*.[qkv].weight": ROWS, "*.wi.weight": ROWS, "*[.w]o.weight": COLUMNS},
    "vit": {"*.[qkv]_proj.weight": ROWS, "*.fc1.weight": ROWS, "*.o_proj.weight": COLUMNS, "*.fc2.weight": COLUMNS},
    "resnet": {
        "*.layer.0.convolution.weight": (*ROWS, None, None),
        "*.layer.1.convolution.weight": (*COLUMNS, None, None),
    },
    "mixtral": {"*.[qkv]_proj.weight": ROWS, "*.o_proj.weight": COLUMNS, "lm_head.weight": ROWS},
}


@pytest.mark.parametrize(
    "sizes", [{"dp": 3}, {"tp": 2}, {"pp": 2, "dp": 2, "tp": 2}], ids=lambda sizes: "-".join(sizes)
)
@pytest.mark.parametrize("model_type", PINS)
def test_equals_one_device(model_type, sizes):
    torch.manual_seed(0)
    dtype = torch.float32 if model_type == "mixtral" else torch.float64  # Grouped products have no float64 form.
    example = build(model_type, batch=7, sequence=9, dtype=dtype)
    model, pins = prepared(example.model).to(dtype), PINS[model_type] if "tp" in sizes else {}
    mesh = autopar.FakeMesh(**sizes)
    compiled = assert_trains_alike(
        model, mesh, kwargs=example.kwargs, shardings=pins, tolerance=2e-5, steps=2, search="none"
    )
    plan = compiled.plan
    assert model_type == "mixtral" or plan.fallbacks == []
    assert plan.tensors[model.main_input_name].spec[0] == ("dp" if "dp" in sizes else None)
    assert len(set(plan.stages.values())) == sizes.get("pp", 1)
    for pattern, spec in pins.items():
        assert {plan.tensors[name].spec for name in fnmatch.filter(plan.tensors, pattern)} == {spec}
    if list(sizes) == ["tp"]:  # The work is cut too: no pinned weight is gathered for use.
        weights = {name.removesuffix(".weight") for pattern in pins for name in fnmatch.filter(plan.tensors, pattern)}
        gathers = [each for each in plan.collectives if each.kind is autopar.CollectiveKind.ALL_GATHER]
        assert not [each for each in gathers if each.module in weights and each.phase == "forward"]
