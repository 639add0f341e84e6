"""Fused weights are cut by head, in every spelling, with no gather between the two matrices of a block."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh
from tests.ranks import run_ranks
from tests.reference import assert_trains_alike, prepared, text_batch
from tests.rules.test_arithmetic import Model, randn

WIDTH = 2
PINS = {"fused.weight": ("tp", None), "out.weight": (None, "tp")}


def by_split(x, heads, keys):
    return x.split([heads * WIDTH, keys * WIDTH, keys * WIDTH], -1)


def by_slices(x, heads, keys):
    return x[..., : heads * WIDTH], x[..., heads * WIDTH : -keys * WIDTH], x[..., -keys * WIDTH :]


def by_two_splits(x, heads, keys):
    query, rest = x.split([heads * WIDTH, 2 * keys * WIDTH], -1)
    return query, *rest.chunk(2, -1)


def by_heads(x, heads, keys):
    return [part.flatten(-2) for part in x.unflatten(-1, (-1, WIDTH)).split([heads, keys, keys], -2)]


def by_groups(x, heads, keys):
    return [part.flatten(-3) for part in x.unflatten(-1, (keys, -1, WIDTH)).split([heads // keys, 1, 1], -2)]


def by_unbind(x, heads, keys):
    return [part.flatten(-2) for part in x.unflatten(-1, (3, heads, WIDTH)).unbind(-3)]


def by_index(x, heads, keys):
    x = x.unflatten(-1, (3, heads, WIDTH)).permute(2, 0, 1, 3, 4)
    return [x[index].flatten(-2) for index in range(3)]


def attention(apart, heads, keys):
    def forward(m, x):
        q, k, v = (part.unflatten(-1, (-1, WIDTH)).transpose(1, 2) for part in apart(m.fused(m.first(x)), heads, keys))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads != keys)
        return m.out(mixed.transpose(1, 2).flatten(2)).square().mean()

    torch.manual_seed(0)
    layers = {"fused": nn.Linear(5, (heads + 2 * keys) * WIDTH), "out": nn.Linear(heads * WIDTH, 5)}
    return Model(forward, first=nn.Linear(5, 5), **layers)


def assert_two_reductions(model, ranks):
    plan = assert_trains_alike(
        model, FakeMesh(tp=ranks), (randn(2, 3, 5),), steps=2, shardings=PINS, search="none"
    ).plan
    assert [(c.kind, c.phase) for c in plan.collectives] == [("all_reduce", "forward"), ("all_reduce", "backward")]


@pytest.mark.parametrize("apart", [by_split, by_slices, by_two_splits, by_heads, by_groups])
@pytest.mark.parametrize(("heads", "keys"), [(4, 4), (8, 2), (6, 3)])
def test_grouped_queries(apart, heads, keys):
    assert_two_reductions(attention(apart, heads, keys), 2)


@pytest.mark.parametrize("apart", [by_split, by_unbind, by_index])
@pytest.mark.parametrize(("heads", "ranks"), [(4, 2), (6, 4), (2, 3), (5, 3)])
def test_heads_that_may_not_divide(apart, heads, ranks):
    assert_two_reductions(attention(apart, heads, heads), ranks)


@pytest.mark.parametrize("apart", [by_split, by_slices, by_heads])
def test_one_key_head(apart):
    assert_trains_alike(attention(apart, 4, 1), FakeMesh(tp=2), (randn(2, 3, 5),), shardings=PINS)


GATES = {
    "chunk": lambda x: x.chunk(2, -1),
    "slices": lambda x: (x[..., :7], x[..., 7:]),
    "unbind": lambda x: x.unflatten(-1, (2, 7)).unbind(-2),
    "interleaved": lambda x: x.unflatten(-1, (7, 2)).unbind(-1),
}


@pytest.mark.parametrize("apart", GATES)
def test_gate_and_up(apart):
    def forward(m, x):
        gate, up = GATES[apart](m.fused(m.first(x)))
        return m.out(F.silu(gate) * up).square().mean()

    assert_two_reductions(Model(forward, first=nn.Linear(5, 5), fused=nn.Linear(5, 14), out=nn.Linear(7, 5)), 2)


def test_stock_phi3():
    from transformers import Phi3Config, Phi3ForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 24, "vocab_size": 131, "pad_token_id": 0, "eos_token_id": 1}
    config = Phi3Config(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, **sizes)
    pins = {"*qkv_proj.weight": ("tp", None), "*gate_up_proj.weight": ("tp", None), "*[on]_proj.weight": (None, "tp")}
    model, options = prepared(Phi3ForCausalLM(config)), {"shardings": pins, "tolerance": 1e-5}
    plan = assert_trains_alike(model, FakeMesh(tp=2), kwargs=text_batch(2), search="none", **options).plan
    assert [collective.kind for collective in plan.collectives] == ["all_reduce"] * 4


def saved_in_order():
    model = attention(by_slices, 8, 2)
    before = model.fused.weight.detach().clone()
    compiled = autopar.compile(model, autopar.ProcessMesh(tp=2), shardings=PINS)
    compiled.step(randn(2, 3, 5))
    first = torch.distributed.get_rank() == 0
    rows = [*range(8), 16, 17, 20, 21] if first else [*range(8, 16), 18, 19, 22, 23]
    assert torch.equal(model.fused.weight.to_local(), before[rows])
    saved = autopar.full_state_dict(compiled)
    assert not first or torch.equal(saved["fused.weight"], before)


def test_ranks_hold_whole_heads_and_save_in_the_original_order():
    run_ranks(saved_in_order, 2)
