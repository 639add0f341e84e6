"""Tiny transformers models in float64, whose weights are large enough that each token depends on all before it."""

import copy

import pytest
import torch
import transformers

import autopar

slow = pytest.mark.skipif("os.environ.get('AUTOPAR_SLOW') != '1'", reason="set AUTOPAR_SLOW=1")
VOCABULARY = 61
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = _TOKENS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
_BART = {"d_model": 32, "max_position_embeddings": 128} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
CONFIGS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "gemma2": _GROUPED | {"sliding_window": 6, "head_dim": 8, "attn_implementation": "eager"},
    "gpt2": _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "bloom": _TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gpt_neo": _TOKENS
    | {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 4}
    | {"attention_types": [[["global", "local"], 1]]},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": _TOKENS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2},
    "rwkv": _DECODER | {"rescale_every": 0},
    "bart": _TOKENS | _BART | {"decoder_start_token_id": 1, "forced_eos_token_id": None},
    "t5": _TOKENS | _T5 | {"decoder_start_token_id": 1},
}
_FLOAT32 = ("mixtral", "rwkv", "gemma2", "bloom")  # in float64, these fail or give NaN on one device too


def stock(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | changes)
    maker = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return spread(maker.from_config(config).to(torch.float32 if kind in _FLOAT32 else torch.float64))


def spread(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name and "time_" not in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def compiled(reference, mesh, **strategy):
    """Under `tp`, the search would leave so small a model replicated. So its attention is pinned."""
    names = [name for name, _ in reference.named_parameters()]
    ends = (".q_proj.weight", ".k_proj.weight", ".v_proj.weight", ".q.weight", ".k.weight", ".v.weight")
    sharded = [name for name in names if name.replace(".base_layer", "").endswith(ends)] if mesh.size("tp") > 1 else []
    shardings = dict.fromkeys(sharded, ("tp", None))
    return autopar.compile(copy.deepcopy(reference), mesh, shardings=shardings, strategy=autopar.Strategy(**strategy))


def prompts(samples=4, length=5, padded=True, seed=0):
    """With `padded`, every other sample has one or two pad tokens on its left."""
    ids = torch.randint(2, VOCABULARY, (samples, length), generator=torch.Generator().manual_seed(seed))
    padding = torch.tensor([0, 2, 0, 1] * samples)[:samples, None] * padded
    mask = (torch.arange(length) >= padding).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_generates_alike(model, reference, batch, tolerance=1e-4, **options):
    """Compares the logits too, since wrong ones can still give the right tokens. Returns both results."""
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | options
    results = []
    for each in (model, reference):
        torch.manual_seed(7)
        results.append(each.generate(**batch, **options))
    ours, theirs = results
    assert ours.keys() == theirs.keys()
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    found, expected = (dict(each) | {"cache": each.cache and content(each.cache)} for each in results)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return ours, theirs


def content(cache):
    if isinstance(cache, transformers.EncoderDecoderCache):
        return [content(cache.self_attention_cache), content(cache.cross_attention_cache)]
    parts = ("keys", "values", "conv_states", "recurrent_states", "cumulative_length")
    return [{f"{type(x).__name__}.{name}": getattr(x, name, None) for name in parts} for x in cache.layers]


def too_small(model):
    """Leaves a planned model no room for all its weights at once. No limit does that for one as small as these."""
    plan = model.plan
    model.compiler.plan = plan.model_copy(update={"cost": plan.cost.model_copy(update={"memory_limit": 1})})
