"""Whole models under `cp`, against one device."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh, ProcessMesh, Strategy
from tests.ranks import run_ranks
from tests.reference import assert_close, assert_trains_alike, gpt2, llama, prepared, text_batch

slow = pytest.mark.skipif("os.environ.get('AUTOPAR_SLOW') != '1'", reason="set AUTOPAR_SLOW=1")


def bert():
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 131, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return prepared(BertForMaskedLM(BertConfig(num_hidden_layers=2, **sizes, **dropouts)))


class Decoder(nn.Module):
    """It shifts its logits, and not its labels alone."""

    def __init__(self, positions=None, heads=2):
        super().__init__()
        self.embedding, self.qkv, self.head = nn.Embedding(37, 8), nn.Linear(8, 24), nn.Linear(8, 37)
        self.positions, self.heads = positions and nn.Parameter(torch.randn(positions, 8)), heads

    def attend(self, x):
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, ids):
        x = self.embedding(ids) if self.positions is None else self.embedding(ids) + self.positions
        return F.cross_entropy(self.head(self.attend(x))[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def tokens(samples, length):
    return (torch.randint(37, (samples, length), generator=torch.Generator().manual_seed(length)),)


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
    model = assert_trains_alike(build(), FakeMesh(**sizes), kwargs=batch, steps=2, tolerance=1e-5)
    assert_matmuls_are_sharded(model)
    assert model.plan.tensors["input_ids"].spec == (None, "cp")
    calls = [each for each in model.plan.collectives if each.mesh_dim == "cp" and each.phase == "forward"]
    assert calls and all(each.module.endswith(("self_attn", "attention.self")) for each in calls)


def on_real_ranks():
    for build, zero in ((llama, 3), (bert, 0)):
        assert_trains_alike(build(), ProcessMesh(cp=2), kwargs=text_batch(2, 11), steps=2, tolerance=1e-5, zero=zero)


def test_two_real_ranks():
    run_ranks(on_real_ranks, 2)


def test_packed_documents_with_a_sliding_window():
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = MistralForCausalLM(MistralConfig(num_hidden_layers=1, vocab_size=37, sliding_window=5, **sizes))
    (ids,), positions = tokens(1, 23), torch.cat([torch.arange(length) for length in (9, 3, 11)])[None]
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
    assert_trains_alike(prepared(model), FakeMesh(cp=3), kwargs=batch, steps=1, tolerance=1e-5)


@pytest.mark.parametrize("sizes", [{"cp": 3}, {"dp": 2, "cp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_shifted_logits(sizes, fused, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0 if fused else 1 << 30)
    model = assert_trains_alike(prepared(Decoder()), FakeMesh(**sizes), tokens(4, 23), steps=1)
    assert fused == any("linear_log_prob" in op.name for op in model.executable.graph.ops)
    assert_matmuls_are_sharded(model)


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_zero_shards_over_it_and_a_table_of_positions_stays_a_weight(zero):
    options = {"zero": zero, "microbatches": 2, "recompute": True}
    model = assert_trains_alike(prepared(Decoder(positions=11)), FakeMesh(dp=2, cp=3), tokens(4, 11), **options)
    assert_matmuls_are_sharded(model)
    assert ("cp" in str(model.plan.tensors["qkv.weight"].storage_spec)) == (zero > 0)
    kinds = {each.kind for each in model.plan.collectives if (each.mesh_dim, each.phase) == ("cp", "gradients")}
    assert ("reduce_scatter" if zero else "all_reduce") in kinds


@pytest.mark.parametrize("algorithm", ["by_heads", "with_gathered_keys"])
def test_one_symbolic_program_serves_all_lengths(algorithm, monkeypatch):
    monkeypatch.setattr(f"autopar.rules.attention.{algorithm}", lambda *_: None)
    reference = prepared(Decoder())
    model = autopar.compile(copy.deepcopy(reference), FakeMesh(cp=3))
    for length in (12, 7, 4, 25):
        expected = reference(*tokens(2, length))
        expected.backward()
        assert_close(model.step(*tokens(2, length)), expected.detach(), "loss", 1e-9)
    for name, parameter in reference.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad, name, 1e-9)
    assert model.compiles == 2
    assert_matmuls_are_sharded(model)


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "zb-v", "recompute": ".ops"},
        pytest.param({"schedule": "1f1b", "recompute": True, "zero": 3}, marks=slow),
    ],
    ids=str,
)
def test_the_backward_pass_reuses_exchanged_heads_in_a_pipeline(options, monkeypatch):
    monkeypatch.setattr("autopar.rules.attention.with_gathered_keys", lambda *_: None)
    options = {"kwargs": text_batch(4, 11), "steps": 1, "tolerance": 1e-5, "microbatches": 2, **options}
    model = assert_trains_alike(llama(), FakeMesh(pp=2, cp=2), **options)
    kinds = {each.kind for each in model.plan.collectives if each.mesh_dim == "cp" and each.phase == "forward"}
    assert kinds == {"all_to_all"}


class Branching(Decoder):
    def attend(self, x):
        attend = super().attend
        return torch.cond(x.sum() > 0, attend, lambda x: attend(-x), (x,))


@pytest.mark.parametrize("algorithm", ["by_heads", "with_gathered_keys"])
@slow
def test_attention_in_a_branch(algorithm, monkeypatch):
    monkeypatch.setattr(f"autopar.rules.attention.{algorithm}", lambda *_: None)
    assert_trains_alike(prepared(Branching()), FakeMesh(cp=2), tokens(2, 7), steps=1)


def test_dropout_and_outputs_are_those_of_one_rank():
    def results(mesh):
        model, batch = autopar.compile(gpt2(layers=1, dropout=0.2), mesh), text_batch(2, 11)
        output = model(**batch)
        output.loss.backward()
        return [output.logits, *(parameter.grad for parameter in model.parameters())]

    torch.testing.assert_close(results(FakeMesh(cp=3)), results(FakeMesh(dp=1)), rtol=1e-5, atol=1e-6)


def test_a_model_without_attention():
    model = prepared(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)))
    options = {"loss_fn": lambda output, _: (output - output.mean(1, keepdim=True)).cumsum(1).square().mean()}
    assert_matmuls_are_sharded(assert_trains_alike(model, FakeMesh(cp=3), (torch.randn(2, 7, 4).double(),), **options))


@pytest.mark.parametrize(
    ("pins", "advice"),
    [({"ids": ("cp", None)}, "shards the batch.*Use 'dp'"), ({"qkv.weight": ("cp", None)}, "zero=3")],
)
def test_it_shards_neither_the_batch_nor_a_weight(pins, advice):
    with pytest.raises(autopar.Error, match=advice):
        autopar.compile(Decoder(), FakeMesh(cp=2), shardings=pins).prepare(*tokens(4, 6))


def test_a_pin_of_the_sequence():
    model = assert_trains_alike(prepared(Decoder()), FakeMesh(cp=2), tokens(2, 7), shardings={"ids": (None, "cp")})
    assert_matmuls_are_sharded(model)


def resumed(folder):
    """Trains a step on each mesh in turn, from the last one's checkpoint."""
    torch.manual_seed(0)
    reference = prepared(Decoder())
    optimizers = [torch.optim.AdamW(reference.parameters(), lr=0.1)]
    for index, (name, zero) in enumerate([("cp", 3), ("tp", 0), ("cp", 1), ("dp", 3)]):
        start = Decoder().double() if index else copy.deepcopy(reference)
        model = autopar.compile(start, ProcessMesh(**{name: 2}), strategy=Strategy(zero=zero))
        optimizers[1:] = [torch.optim.AdamW(model.parameters(), lr=0.1)]
        if index:
            autopar.load(f"{folder}/{index - 1}", model, optimizers[1])
        expected = reference(*tokens(2, 9))
        expected.backward()
        assert_close(model.step(*tokens(2, 9)), expected.detach(), f"loss on {name}", 1e-7)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        autopar.save(f"{folder}/{index}", model, optimizers[1])


def test_checkpoints_move_to_and_from_other_meshes(tmp_path):
    run_ranks(resumed, 2, str(tmp_path))


def with_lengths_of_their_own():
    torch.manual_seed(0)
    reference, batches = prepared(Decoder()), [tokens(2, 6), tokens(2, 9)]
    model = autopar.compile(copy.deepcopy(reference), ProcessMesh(dp=2, cp=2), strategy=Strategy(inputs="local"))
    expected = (5 * reference(*batches[0]) + 8 * reference(*batches[1])) / 13
    expected.backward()
    assert_close(model.step(*batches[dist.get_rank() // 2]), expected.detach(), "loss", 1e-9)
    assert_close(model.get_parameter("qkv.weight").grad, reference.qkv.weight.grad, "gradient", 1e-9)


@slow
def test_data_ranks_with_lengths_of_their_own():
    run_ranks(with_lengths_of_their_own, 4)
