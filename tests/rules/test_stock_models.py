"""The rules cover stock text and vision models, dropout included."""

import copy

import pytest
import torch
import transformers

import autopar
from autopar.models import example_inputs, toy_config
from tests.reference import assert_close, assert_trains_alike, prepared

COLUMNS, ROWS = ("tp", None), (None, "tp")
MODELS = {
    "llama": ("CausalLM", {"*.[qkv]_proj.weight": COLUMNS, "*.down_proj.weight": ROWS}),
    "gpt2": ("CausalLM", {"*.c_attn.weight": ROWS, "*.c_fc.weight": ROWS}),
    "bert": ("MaskedLM", {"*.query.weight": COLUMNS, "*.intermediate.dense.weight": COLUMNS}),
    "t5": ("Seq2SeqLM", {"*.[qkv].weight": COLUMNS, "*.wo.weight": ROWS}),
    "vit": ("ImageClassification", {"*.projection.weight": ("tp", ..., ..., ...), "classifier.weight": ROWS}),
    "resnet": ("ImageClassification", {"*.convolution.weight": ("tp", None, None, None)}),
    "mixtral": ("CausalLM", {"*.q_proj.weight": COLUMNS, "*.experts.down_proj": (None, None, "tp")}),
}


def build(kind, dropout):
    torch.manual_seed(0)
    config = toy_config(transformers.AutoConfig.for_model(kind))
    config.update({name: dropout for name in config.to_dict() if "dropout" in name or name.endswith("pdrop")})
    model = getattr(transformers, f"AutoModelFor{MODELS[kind][0]}").from_config(config).train()
    batch = example_inputs(model, 5, 6)
    if kind == "mixtral":  # torch has no grouped product in float64
        return prepared(model).float(), batch
    return prepared(model), batch | {name: batch[name].double() for name in batch.keys() & {"pixel_values"}}


@pytest.mark.parametrize("kind", ["bert", "t5", "vit", "resnet", "mixtral"])
def test_no_fallback(kind):
    (model, batch), mesh = build(kind, 0.0), autopar.FakeMesh(dp=2, tp=2)
    plan = assert_trains_alike(model, mesh, kwargs=batch, steps=1, tolerance=1e-5, shardings=MODELS[kind][1]).plan
    assert plan.fallbacks == []


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "t5", "vit"])
def test_dropout_does_not_depend_on_the_mesh(kind):
    (model, batch), strategy = build(kind, 0.2), autopar.Strategy(search="none")
    alone = autopar.compile(copy.deepcopy(model), autopar.FakeMesh(dp=1), strategy=strategy)
    cut = autopar.compile(model, autopar.FakeMesh(dp=2, tp=2), strategy=strategy, shardings=MODELS[kind][1])
    losses = []
    for compiled in (alone, cut):
        torch.manual_seed(1)
        losses.append(compiled.step(**batch))
    assert cut.plan.fallbacks == []
    assert_close(*losses, "loss", 1e-5)
    for name, parameter in alone.named_parameters():
        assert_close(cut.get_parameter(name).grad, parameter.grad, name, 1e-5)
    assert abs(alone.step(**batch) - losses[0]) > 1e-4
