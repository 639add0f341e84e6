"""`generate` gives the stock tokens, logits and cache."""

import itertools

import pytest
import torch
import transformers

from autopar import FakeMesh
from autopar.errors import CaptureError, ExecutionError
from tests.frontend.generation.models import assert_generates_alike, compiled, content, prompts, slow, spread, stock
from tests.fuzz.compare import python_control_flow

ENDS = list(range(2, 14))


@pytest.mark.parametrize(("mesh", "zero"), [(FakeMesh(tp=2), 0), (FakeMesh(pp=2), 0), (FakeMesh(dp=2), 3)], ids=str)
def test_two_programs_serve_every_way_of_decoding(mesh, zero):
    reference = stock()
    model = compiled(reference, mesh, zero=zero)
    assert_generates_alike(model, reference, prompts())
    assert_generates_alike(model, reference, prompts(3, 9, padded=False), do_sample=True, top_k=20)
    assert_generates_alike(model, reference, prompts(3, 4), num_beams=3, num_return_sequences=2)
    assert model.compiles == 2


@slow
def test_samples_stop_at_their_own_lengths():
    reference = stock()
    ours, _ = assert_generates_alike(compiled(reference, FakeMesh(dp=3)), reference, prompts(), eos_token_id=ENDS)
    assert len(set((ours.sequences[:, 5:] != 0).sum(1).tolist())) > 1


def test_the_cache_outgrows_its_buffers_and_a_window_forgets():
    reference = stock("gemma2")  # one layer with a window, one without
    model, options = compiled(reference, FakeMesh(tp=2)), {"tolerance": 2e-3, "output_attentions": True}
    assert_generates_alike(model, reference, prompts(2, 3), max_new_tokens=80, **options)
    assert_generates_alike(model, reference, prompts(3, 11), **options)
    assert model.compiles == 3  # a token's program before the window is full, and after


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("t5", FakeMesh(pp=2, tp=2)),
        ("lfm2", FakeMesh(dp=2)),  # a convolution's state beside keys and values
        pytest.param("mixtral", FakeMesh(ep=2), marks=slow),
        pytest.param("bart", FakeMesh(dp=2, tp=2), marks=slow),
        pytest.param("mistral", FakeMesh(cp=2), marks=slow),
        pytest.param("mamba", FakeMesh(dp=2), marks=slow),
        pytest.param("gpt2", FakeMesh(tp=2), marks=slow),
        # These two find a position from the keys' length, which would be wrong with a static cache.
        pytest.param("bloom", FakeMesh(pp=2), marks=slow),
        pytest.param("gpt_neo", FakeMesh(dp=2), marks=slow),
    ],
    ids=str,
)
def test_other_kinds_of_model(kind, mesh):
    reference = stock(kind)
    model = compiled(reference, mesh)
    assert_generates_alike(model, reference, prompts(), tolerance=1e-3)
    compiles = model.compiles
    assert_generates_alike(model, reference, prompts(3, 8), tolerance=1e-3, num_beams=2)
    assert model.compiles - (kind == "mamba") == compiles <= 4  # its Python loops over the prompt


def test_lora_trains_and_generates_in_turn_with_no_new_compile():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    reference = peft.get_peft_model(stock(), config)
    model, batch = compiled(reference, FakeMesh(dp=2, tp=2), zero=3), prompts()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    seen = []
    for _ in range(2):
        model.train().step(**batch, labels=batch["input_ids"])
        reference.train()(**batch, labels=batch["input_ids"]).loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        seen.append(assert_generates_alike(model.eval(), reference.eval(), batch)[0].logits[0])
        assert model.compiles == 3
    with model.disable_adapter(), reference.disable_adapter():
        seen.append(assert_generates_alike(model, reference, batch)[0].logits[0])
    assert not any(torch.allclose(a, b) for a, b in itertools.combinations(seen, 2))


@slow
def test_a_returned_cache_is_a_stock_one_that_can_be_continued():
    reference = stock("mistral")
    model = compiled(reference, FakeMesh(pp=2, tp=2))
    first = assert_generates_alike(model, reference, prompts(), max_new_tokens=3)
    ids = torch.cat([first[0].sequences, prompts(4, 3, padded=False)["input_ids"]], 1)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    with torch.inference_mode():
        ours, theirs = (
            each.generate(**batch, cache=result.cache, max_new_tokens=4, do_sample=False)
            for each, result in zip((model, reference), first)
        )
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(content(first[0].cache), content(first[1].cache), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        pytest.param(1, {"prompt_lookup_num_tokens": 2}, marks=slow),  # takes rejected tokens out of the cache again
        pytest.param(1, {"assistant_model": "mistral"}, marks=slow),
        pytest.param(4, {"prefill_chunk_size": 3}, marks=slow),
        pytest.param(4, {"use_cache": False}, marks=slow),
    ],
    ids=str,
)
def test_options_that_use_the_cache_otherwise(samples, options):
    reference, batch = stock("mistral"), prompts(samples, 4, padded=False)
    batch = {name: x.repeat(1, 2) for name, x in batch.items()}
    options = {name: stock(x, num_hidden_layers=1) if isinstance(x, str) else x for name, x in options.items()}
    assert_generates_alike(compiled(reference, FakeMesh(tp=2)), reference, batch, **options)


@slow
def test_embeddings_in_place_of_a_prompt_and_caches_of_the_users():
    reference, batch = stock(), prompts()
    model = compiled(reference, FakeMesh(dp=2), inputs="local")
    embedded = {"inputs_embeds": reference.model.embed_tokens(batch["input_ids"]).detach()}
    assert_generates_alike(model, reference, embedded | {"attention_mask": batch["attention_mask"]})
    expected = reference.generate(**batch, max_new_tokens=6)
    static = transformers.StaticCache(reference.config, max_cache_len=16)
    for options in ({"cache": transformers.DynamicCache()}, {"cache": static}, {"cache_implementation": "static"}):
        assert torch.equal(model.generate(**batch, max_new_tokens=6, **options), expected)
        assert "cache" not in options or options["cache"].get_seq_length() == 10


@slow
def test_an_image_encoder_runs_as_a_program_too():
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = stock().config.to_dict()
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1, image_seq_length=4)
    reference, batch = spread(transformers.LlavaForConditionalGeneration(config).double()), prompts(2, 9)
    batch["input_ids"][:, 3:7] = 1
    model = compiled(reference, FakeMesh(dp=2), zero=3)
    assert_generates_alike(model, reference, batch | {"pixel_values": torch.randn(2, 3, 8, 8).double()})
    assert model.compiles == 4


@slow
def test_a_branch_that_depends_on_the_length():
    def shift(module, args, kwargs, output):
        mask = kwargs["attention_mask"].double()
        offset = torch.cond(mask.sum() > 0, lambda x: x.reshape(-1).mean(), lambda x: x.sum(), (mask,))
        output.logits = output.logits + offset

    reference = stock()
    reference.register_forward_hook(shift, with_kwargs=True)
    model = compiled(reference, FakeMesh(dp=2))
    ours = model.generate(**prompts(), max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
    with python_control_flow():
        theirs = reference.generate(**prompts(), max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
    assert model.compiles == 2


@slow
def test_half_precision_rounds_as_stock_does():
    reference = stock().bfloat16()
    assert_generates_alike(compiled(reference, FakeMesh(dp=1)), reference, prompts(), tolerance=0)


@slow
def test_a_change_between_two_tokens_is_seen():
    reference = stock()

    def generate(model):
        def halve(input_ids, scores):
            if input_ids.shape[1] == 7:
                model.model.layers[1].self_attn.scaling /= 2
            if input_ids.shape[1] == 9:
                model.lm_head.weight.mul_(-1)
            return scores

        options = {"max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(**prompts(), logits_processor=[halve], **options).logits

    torch.testing.assert_close(generate(compiled(reference, FakeMesh(dp=2), zero=3)), generate(reference))


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_cache_that_cannot_be_kept_costs_only_speed(caplog):
    """The model meddles with its cache from the second token on, so generation has to start again."""

    def rewrite(module, args, kwargs):
        if (cache := kwargs.get("cache")) is not None and cache.get_seq_length():
            cache.layers[0].keys = cache.layers[0].keys.clone()

    reference = stock()
    reference.model.register_forward_pre_hook(rewrite, with_kwargs=True)
    model, streams = compiled(reference, FakeMesh(dp=2)), (Recorder(), Recorder())
    for each, stream in zip((model, reference), streams):
        torch.manual_seed(3)
        each.generate(**prompts(), max_new_tokens=4, do_sample=True, streamer=stream)
    assert streams[0] == streams[1] and len(streams[0]) == 6
    assert "keeps no cache" in caplog.text and "test_results.py" in caplog.text
    cache = reference(**prompts(length=3)).cache
    keys = cache.layers[1].keys
    with pytest.raises(CaptureError, match=r"test_results\.py"):
        model.generate(**prompts(), max_new_tokens=4, cache=cache)
    assert torch.equal(cache.layers[1].keys, keys)


@slow
@pytest.mark.parametrize(("kind", "options"), [("rwkv", {}), ("llama", {"guidance_scale": 1.5})])
def test_a_model_that_makes_its_own_cache(kind, options):
    reference, batch = stock(kind), prompts(1, padded=False)
    expected = reference.generate(**batch, max_new_tokens=3, **options)
    assert torch.equal(compiled(reference, FakeMesh(dp=1)).generate(**batch, max_new_tokens=3, **options), expected)


def test_a_hand_written_generate():
    class Bigram(torch.nn.Embedding):
        def generate(self, ids, count):
            for _ in range(count):
                ids = torch.cat([ids, self(ids).cumsum(1)[:, -1:].argmax(-1)], 1)
            return ids

    reference, ids = Bigram(61, 61).double(), prompts()["input_ids"]
    model = compiled(reference, FakeMesh(dp=2))
    assert torch.equal(model.generate(ids, 6), reference.generate(ids, 6)) and model.compiles == 1


def test_a_quantized_cache_is_refused():
    with pytest.raises(ExecutionError, match="Leave cache_implementation out"):
        compiled(stock(), FakeMesh(dp=2)).generate(**prompts(), cache_implementation="quantized")
