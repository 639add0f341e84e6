"""Whole models under `cp`, against one device."""

import pytest
import torch

import autopar
from tests.reference import assert_trains_alike, llama, prepared, text_batch


def bert(**config):
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 131, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return prepared(BertForMaskedLM(BertConfig(num_hidden_layers=2, **sizes, **dropouts, **config)))


def assert_matmuls_are_sharded(model):
    context = model.executable.lowered.context
    (axis,) = context.context_axes
    for op, rule, choice in zip(context.graph.ops, context.rules, context.state.choices[axis]):
        if rule and rule.contraction and op.results[0] not in context.input_only:
            assert context.factoring.shards_sequence(op, choice), f"{op.name} in {op.where}"
    assert not [name for name, _ in model.named_parameters() if "cp" in str(model.plan.tensors[name].spec)]


@pytest.mark.parametrize("build", [llama, bert])
@pytest.mark.parametrize("sizes", [{"cp": 3}, {"pp": 2, "cp": 2, "tp": 2}], ids=str)
def test_stock_models(build, sizes):
    batch = text_batch(rows=4, length=11)
    model = assert_trains_alike(build(), autopar.FakeMesh(**sizes), kwargs=batch, steps=2, tolerance=1e-5)
    assert_matmuls_are_sharded(model)
