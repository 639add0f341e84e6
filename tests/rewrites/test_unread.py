"""Positions that nothing reads are not computed, and all others are."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopar
from tests.reference import assert_trains_alike, prepared, text_batch

SAMPLES, LENGTH, WIDTH = 4, 7, 12


class Encoder(nn.Module):
    def __init__(self, read, causal=False):
        super().__init__()
        self.first, self.query, self.key, self.value, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.norm, self.read, self.causal = nn.LayerNorm(WIDTH), read, causal

    def forward(self, x):
        x = self.first(x).tanh()
        heads = (each(x).unflatten(-1, (3, -1)).transpose(1, 2) for each in (self.query, self.key, self.value))
        x = x + F.scaled_dot_product_attention(*heads, is_causal=self.causal).transpose(1, 2).flatten(2)
        return self.read(self, x).sin().mean()

    def mlp(self, x):
        return x + F.gelu(self.last(self.norm(x)))


def also_pooled(self, x):
    x = self.mlp(x)
    return x[:, 0] * x.mean(1)


def read_inside(self, x):
    inner = self.last(x)
    return inner.tanh()[:, 0] * inner.sum(1)


# Each with the positions that `last` computes.
CASES = {
    "the first": (lambda self, x: self.mlp(x)[:, 0], 1),
    "the last": (lambda self, x: self.mlp(x)[:, -1], 1),
    "a few": (lambda self, x: self.mlp(x)[:, 2:5], 3),
    "the last few": (lambda self, x: self.mlp(x)[:, -2:], 2),
    "past the end": (lambda self, x: self.mlp(x)[:, 5:50], 2),
    "sequence first": (lambda self, x: self.mlp(x.transpose(0, 1))[3], 1),
    "an RMS norm": (lambda self, x: F.rms_norm(self.last(x), [WIDTH])[:, 1], 1),
    "by position": (lambda self, x: (self.last(x) * torch.arange(LENGTH)[:, None]).cos()[:, 4], 1),
    "after mixing": (lambda self, x: self.mlp(x.cumsum(1))[:, 4], 1),
    "most": (lambda self, x: self.mlp(x)[:, 1:], LENGTH),
    "every third": (lambda self, x: self.mlp(x)[:, ::3], LENGTH),
    "also pooled": (also_pooled, LENGTH),
    "read inside": (read_inside, LENGTH),
    "a scan": (lambda self, x: self.mlp(x).cumsum(1)[:, 3], LENGTH),
    "a softmax over positions": (lambda self, x: self.mlp(x).softmax(1)[:, 3], LENGTH),
    "less the mean": (lambda self, x: ((y := self.mlp(x)) - y.mean(1, keepdim=True))[:, 3], LENGTH),
    "flipped": (lambda self, x: self.mlp(x).flip(1)[:, 0], LENGTH),
    "regrouped": (lambda self, x: self.mlp(x).reshape(-1, WIDTH, LENGTH)[:, 0], LENGTH),
    "features": (lambda self, x: self.last(x).transpose(1, 2)[:, 0], LENGTH),
    "two": (lambda self, x: (y := self.mlp(x))[:, 0] * y[:, 1], LENGTH),
}


def positions(model, module):
    """For each of a module's matmuls, forward and backward, the tokens that it runs on."""
    graph = model.executable.graph
    ops = [op for op in graph.ops if op.module == module and op.name in ("aten.mm.default", "aten.addmm.default")]
    sizes = [{*op.operands[-2].shape, *op.operands[-1].shape} for op in ops]
    return [{graph.hint(size) for size in each} - {WIDTH} or {WIDTH} for each in sizes]


@pytest.mark.parametrize("name", CASES)
def test_against_one_device(name):
    torch.manual_seed(0)
    read, count = CASES[name]
    x = torch.randn(SAMPLES, LENGTH, WIDTH).double()
    model = assert_trains_alike(prepared(Encoder(read)), autopar.FakeMesh(dp=2, tp=2), (x,), steps=1)
    assert positions(model, "last") == [{SAMPLES * count}] * 3
    assert positions(model, "key") == [{SAMPLES * LENGTH}] * 3


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mesh", [{"cp": 2}, {"pp": 2, "tp": 3}])
def test_queries_are_skipped_only_where_their_place_does_not_matter(mesh, causal):
    torch.manual_seed(0)
    model, x = prepared(Encoder(CASES["a few"][0], causal)), torch.randn(SAMPLES, LENGTH, WIDTH).double()
    model = assert_trains_alike(model, autopar.FakeMesh(**mesh), (x,), steps=1)
    assert positions(model, "query") == [{SAMPLES * (LENGTH if causal else 3)}] * 3


def test_the_last_position_at_any_length():
    torch.manual_seed(0)
    reference = prepared(Encoder(CASES["the last few"][0]))
    model = autopar.compile(prepared(Encoder(reference.read)), autopar.FakeMesh(dp=2))
    model.load_state_dict(reference.state_dict())
    for length in (7, 9, 2, 3, 1, 11):
        x = torch.randn(SAMPLES, length, WIDTH).double()
        (expected := reference(x)).backward()
        torch.testing.assert_close([model.step(x), model.first.weight.grad], [expected, reference.first.weight.grad])
    assert positions(model, "last") == [{SAMPLES * 2}] * 3


def bert(dropout):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(vocab_size=131, **sizes, **dropouts)
    batch = text_batch() | {"labels": torch.arange(8) % 2}
    return prepared(transformers.BertForSequenceClassification(config)), batch


def test_padding_is_skipped_in_the_other_layers():
    model, batch = bert(0.0)
    assert_trains_alike(model, autopar.FakeMesh(pp=2, dp=2), kwargs=batch, steps=1, skip_padding=True)
    model = autopar.compile(bert(0.0)[0], autopar.FakeMesh(dp=2), strategy=autopar.Strategy(skip_padding=True))
    model.step(**batch)
    assert "Padding is skipped in" in model.plan.explain()


def test_dropout_draws_the_masks_that_it_would_for_all_positions():
    results = []
    for returned in (False, True):
        model, batch = bert(0.3)
        model = autopar.compile(model, autopar.FakeMesh(dp=2), strategy=autopar.Strategy(skip_padding=False))
        torch.manual_seed(1)
        (loss := model(**batch, output_hidden_states=returned).loss).backward()
        results.append([loss, *(parameter.grad for parameter in model.parameters())])
        assert positions(model, "bert.encoder.layer.1.output.dense") == [{8 * (9 if returned else 1)}] * 3
    torch.testing.assert_close(*results)


def first_sample(self, x):
    x = self.mlp(x)
    return x[0]


def test_a_refusal_names_the_line_that_reads():
    model = autopar.compile(Encoder(first_sample), autopar.FakeMesh(dp=2), strategy=autopar.Strategy(inputs="local"))
    with pytest.raises(autopar.Error, match=f"test_unread.py:{first_sample.__code__.co_firstlineno + 2} picks"):
        model.step(torch.randn(SAMPLES, LENGTH, WIDTH))
