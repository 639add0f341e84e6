"""Stock models on padded batches, against eager mode."""

import copy
import os

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar import FakeMesh
from autopar.ops import masks
from autopar.runtime.executor import StepExecutor
from benchmarks.architectures import build
from tests.padding.support import LENGTHS, assert_like_eager, assert_same_gradients, compiled, is_packed, padded
from tests.reference import LLAMA_PINS, gpt2, llama, prepared

slow = pytest.mark.skipif(not os.environ.get("AUTOPAR_SLOW"), reason="slow")
HOLES = padded()
HOLES["attention_mask"][:, 1] = 0  # and that token is live, since it predicts the next
BATCHES = [padded(), padded(side="left"), padded(prompt=4), padded(side="left", prompt=3), HOLES]


def bert(kind=transformers.BertForMaskedLM, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return prepared(kind(transformers.BertConfig(vocab_size=131, **sizes, **dropouts)))


@pytest.fixture
def flops(monkeypatch):
    """Each rank's matmul operations in the latest step. Only newer versions of torch would count attention's."""
    found, step = {}, StepExecutor.step

    def counted(self):
        with FlopCounterMode(display=False) as counter:
            result = step(self)
        counts = counter.get_flop_counts().get("Global", {})
        found[self.program.rank] = sum(count for op, count in counts.items() if "attention" not in str(op))
        return result

    monkeypatch.setattr(StepExecutor, "step", counted)
    return found


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"dp": 2, "tp": 2, "pp": 2}, {"shardings": LLAMA_PINS, "microbatches": 2, "zero": 3, "schedule": "zb-h1"}),
        pytest.param({"dp": 3}, {"microbatches": 3, "recompute": True, "zero": 3}, marks=slow),
        pytest.param({"dp": 2}, {"inputs": "local", "recompute": ".ops"}, marks=slow),
    ],
)
def test_a_decoder_on_either_side_with_prompts_and_with_samples_that_have_no_label(mesh, options):
    model = assert_like_eager(llama(), FakeMesh(**mesh), *BATCHES, **options)
    assert model.compiles == 1


def test_sequence_parallelism_shards_the_packed_tokens():
    model = llama(layers=1)
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args: (autopar.shard_tensor(args[0], spec=(None, "tp", None)), *args[1:])
    )
    model = assert_like_eager(model, FakeMesh(tp=2), *BATCHES[:2], shardings=LLAMA_PINS)
    assert "all_gather" in model.program(0)["forward_0"].code and "100%" in model.plan.padding


def test_the_work_follows_the_live_tokens_and_is_dealt_evenly(flops):
    lengths = (16, 16, 15, 15, 2, 2, 3, 3)  # The first rank would have all the long samples.
    model = assert_like_eager(llama(layers=1), FakeMesh(dp=2), padded(lengths, 16))
    skipping = dict(flops)
    model.step(**padded([16] * 8, 16))
    assert skipping[0] == skipping[1] and skipping[0] / flops[0] == pytest.approx(sum(lengths) / 128, abs=0.04)


def test_each_microbatch_has_a_length_of_its_own(flops):
    model = assert_like_eager(llama(layers=1), FakeMesh(dp=1), padded((16, 3), 16), microbatches=2)
    counts = [(model.evaluate(**padded(lengths, 16)), flops[0])[1] for lengths in ((16, 3), (16, 16))]
    assert counts[0] / counts[1] == pytest.approx((15 + 2) / 30, abs=0.01)  # The last token predicts nothing.


def test_the_losses_of_the_microbatches_are_those_of_their_own_samples():
    found = {}
    for skip in (True, False):
        model = compiled(llama(layers=1), FakeMesh(dp=1), skip, microbatches=2)
        model.step(**padded(), losses=found.setdefault(skip, []))
        assert is_packed(model) == skip
    torch.testing.assert_close(found[True], found[False])


def test_other_lengths_and_batch_sizes_take_no_compile_of_their_own():
    batches = [
        padded((length, 3, length - 2, 4, 5)[:count], length) for length, count in [(9, 4), (7, 5), (13, 3), (11, 4)]
    ]
    assert assert_like_eager(llama(layers=1), FakeMesh(dp=2), *batches, microbatches=2).compiles == 2


def test_long_samples_are_attended_one_by_one(monkeypatch):
    monkeypatch.setattr(masks, "_FEW_SCORES", 0)
    batches = [padded((80, 41, 7, 3, 66), 80, side) for side in ("left", "right")]
    assert_like_eager(llama(layers=1), FakeMesh(dp=1), *batches)
    assert_like_eager(bert(), FakeMesh(dp=1), *batches)


def test_one_sample_alone():
    assert_like_eager(llama(layers=1), FakeMesh(tp=2), padded([5]), padded([5], side="left"))


def test_a_batch_with_no_label_is_nan_as_in_eager_mode():
    model = compiled(llama(layers=1), FakeMesh(dp=1))
    assert model.step(**padded(prompt=12)).isnan() and not is_packed(model)


@pytest.mark.parametrize("by_blocks", [False, True])
@pytest.mark.parametrize("make", [lambda: gpt2(1, 0.2), lambda: bert(dropout=0.2)], ids=["gpt2", "bert"])
def test_dropout_has_the_same_masks(make, by_blocks, monkeypatch):
    if by_blocks:
        monkeypatch.setattr("autopar.capture.decompositions.attention._FEW_SCORES", 0)
    dense, packed = compiled(make(), FakeMesh(dp=1), False), compiled(make(), FakeMesh(dp=2), microbatches=2)
    for seed, batch in enumerate(BATCHES[:2]):
        losses = [(torch.manual_seed(seed), model.step(**batch))[1] for model in (dense, packed)]
        torch.testing.assert_close(*losses)
        assert_same_gradients(packed, dense)
        assert is_packed(packed) and ("with_dropout" in packed.program(0)["forward_0"].code) == by_blocks


def test_lora():
    peft = pytest.importorskip("peft")
    model = prepared(peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])))
    assert "100%" in assert_like_eager(model, FakeMesh(dp=2), *BATCHES[:2]).plan.padding


@pytest.mark.parametrize("kind", ["t5", pytest.param("bart", marks=slow)])
def test_an_encoder_and_a_decoder_have_live_tokens_of_their_own(kind):
    example = build(kind, 4, 12, dtype=torch.float64)
    batch = example.kwargs | {"labels": example.kwargs["labels"][:, :9].contiguous()}
    assert (
        assert_like_eager(example.model, FakeMesh(dp=2), batch).program(0)["forward_0"].code.count("token_slots(") == 2
    )


@pytest.mark.parametrize("mesh", [{"ep": 2}, pytest.param({"dp": 2, "tp": 2}, marks=slow)])
def test_routed_experts(mesh):
    example = build("mixtral", 4, 12)
    assert "100%" in assert_like_eager(example.model, FakeMesh(**mesh), example.kwargs, tolerance=1e-4).plan.padding


def test_a_classifier_that_is_called_and_then_differentiated():
    model, batch = bert(transformers.BertForSequenceClassification), padded() | {"labels": torch.arange(8) % 2}
    reference, model = copy.deepcopy(model), compiled(model, FakeMesh(dp=2))
    for through in (lambda output: output.loss, lambda output: output.logits.sin().sum()):
        outputs = reference(**batch), model(**batch)
        assert is_packed(model)
        torch.testing.assert_close(outputs[1].logits, outputs[0].logits)
        torch.autograd.backward(list(map(through, outputs)))
        assert_same_gradients(model, reference)


def test_logits_that_the_caller_gets_are_computed_for_the_padding_too():
    model = llama(layers=1)
    expected, model = model(**padded()).logits, compiled(model, FakeMesh(dp=2))
    torch.testing.assert_close(model.step(**padded(), return_output=True)[1].logits, expected)
    assert "the output 'logits' holds every token" in model.plan.explain()


def test_by_default_a_step_must_be_large_and_have_enough_padding(monkeypatch):
    model = autopar.compile(llama(layers=1), FakeMesh(dp=1))
    model.step(**padded())
    assert not is_packed(model) and "the step is small" in model.plan.explain()
    monkeypatch.setitem(autopar.padding.FEWEST_FLOPS, "cpu", 0)
    for lengths, packed in [([32] * 8, False), (LENGTHS, True), ([32] * 7 + [30], False)]:
        model.step(**padded(lengths, 32))
        assert is_packed(model) == packed


def test_cp_stands_aside():
    model = assert_like_eager(llama(layers=1), FakeMesh(cp=2), padded(), packed=False)
    assert "because cp shards" in model.plan.explain()


@slow
def test_inductor_compiles_no_kernel_for_each_length(monkeypatch):
    from autopar.passes.codegen import inductor

    compiles, original = [], inductor.inductor_compile
    monkeypatch.setattr(inductor, "inductor_compile", lambda *args: compiles.append(1) or original(*args))
    batches = [padded([12] + [length] * 3) for length in (2, 4, 6, 8, 10)]
    reference = llama(layers=1)
    model = assert_like_eager(reference, FakeMesh(dp=1), *batches[:3], backend="inductor")
    count = len(compiles)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in batches[3:]:
            model.step(**batch)
    assert len(compiles) == count
