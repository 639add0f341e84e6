"""Shrinks a Hugging Face config to toy size, by the attribute names that configs have in common.

toy_config(LlamaConfig())       # 2 layers, width 32, 4 heads, 128 tokens, no dropout
"""

import copy
import math
import re
from typing import Any

_LAYERS, _WIDTH, _HEADS, _VOCABULARY = 2, 32, 4, 128
_HEAD_WIDTH = _WIDTH // _HEADS

_DEPTH = r"(.*_)?((num|n)_(\w+_)?layers?|(en|de)coder_layers)|depth"
_QUERY_HEADS = r"(.*_)?(attention_heads|num_heads|n_heads?)"
_KEY_HEADS = r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads)"
# The first pattern that matches a whole name gives the most that its value may be.
_LIMITS = {
    r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|drop_connect|jitter).*|mask_(time|feature)_prob": 0,
    r"first_k_dense_replace|n_group|topk_group|.*_layer_offset": 1,
    _DEPTH: _LAYERS,
    r"depths|num_experts_per_tok|moe_topk|.*_layer_period": 2,
    r"sliding_window": 8,
    r"depth_multiplier": 0.25,
    _QUERY_HEADS: _HEADS,
    r"(.*_)?(head_dim|head_size|d_head|d_kv)": _HEAD_WIDTH,
    r"rotary_dim": _HEAD_WIDTH // 2,
    r"(.*_)?(intermediate_(size|dim)|ffn_dim|ffn_hidden_size)|d_ff|dff|n_inner|d_inner|hidden_dim": 2 * _WIDTH,
    r"(.*_)?(hidden_size|embed_dim|embedding_size|embedding_dim|proj_size|proj_dim|projection_dim|projection_size)"
    r"|d_model|n_embd|dim|emb_dim|conv_dim|conv_channels|codevector_dim": _WIDTH,
    r".*_lora_rank|state_size|time_step_rank|num_conv_pos_embeddings|num_mel_bins": 16,
    r"num_(local_)?experts|n_routed_experts|num_conv_pos_embedding_groups": 4,
    r"(.*_)?vocab_size": _VOCABULARY,
    r"max_source_positions": 16,
}


def toy_config(config: Any) -> Any:
    """A copy of `config`, and of the configs within it, with two layers, small widths and no dropout."""
    toy = copy.deepcopy(config)
    for name, value in vars(config).items():
        if hasattr(value, "sub_configs"):
            setattr(toy, name, toy_config(value))
        elif not name.startswith("_") and (small := _shrink(name, value, config)) != value:
            setattr(toy, name, small)
    _move_special_tokens(toy)
    _fill_blanks(toy)
    return toy


def _fill_blanks(config: Any) -> None:
    """Fields that a config class leaves to each published config.json, though its model cannot train without them."""
    config.architectures = config.architectures or []
    if getattr(config, "vocab_size", 0) is None:
        config.vocab_size = _VOCABULARY
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = getattr(config, "pad_token_id", None) or 0


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _shrink(name: str, value: Any, config: Any) -> Any:
    is_list = isinstance(value, list | tuple)
    if is_list and re.fullmatch(r".*(layers?_types?|_layers|layers_block_type|_per_layer)", name):
        return _first_layers(value, getattr(config, "num_hidden_layers", 0))
    if is_list and value and all(map(_is_number, value)):
        if name in ("hidden_sizes", "embed_dims"):  # Stages keep widening.
            return [min(width, 16 * (stage + 1)) for stage, width in enumerate(value)]
        if re.fullmatch(_QUERY_HEADS, name):  # Each must divide its stage's width.
            return [math.gcd(heads, _HEADS) for heads in value]
        return type(value)(_shrink(name, entry, config) for entry in value)
    if not _is_number(value):
        return value
    if re.fullmatch(_KEY_HEADS, name):  # Grouped queries stay grouped.
        return min(value, _HEADS if value == getattr(config, "num_attention_heads", value) else _HEADS // 2)
    if name == "embed_dim" and hasattr(config, "depths"):  # The first stage's width, which each later one doubles.
        return min(value, _HEAD_WIDTH)
    if name in ("image_size", "patch_size", "window_size"):
        return _shrink_image(name, value, config)
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), value)
    return type(value)(min(value, limit))


def _shrink_image(name: str, size: int, config: Any) -> int:
    """Four patches a side; a model with stages halves the image in each, so it gets more."""
    if hasattr(config, "depths"):
        return min(size, {"image_size": 64, "window_size": 2}.get(name, size))
    patch = getattr(config, "patch_size", None)
    side = 4 * min(patch, 8) if isinstance(patch, int) else 64
    return min(size, {"image_size": side, "patch_size": 8}.get(name, size))


def _first_layers(entries: Any, layers: int) -> Any:
    """A list with an entry a layer keeps two that differ, if it has them, so that a hybrid stays one."""
    if len(entries) != layers or layers <= _LAYERS:
        return entries
    return [entries[0], next((entry for entry in entries if entry != entries[0]), entries[0])]


def _move_special_tokens(config: Any) -> None:
    """Gives special tokens that fell outside the vocabulary places at its end, keeping equal ones equal."""
    vocabulary = getattr(config, "vocab_size", None) or _VOCABULARY
    moved: dict[int, int] = {}

    def move(token: Any) -> Any:
        if isinstance(token, list | tuple):
            return [move(entry) for entry in token]
        outside = _is_number(token) and token >= vocabulary
        return moved.setdefault(token, vocabulary - 1 - len(moved)) if outside else token

    for name, value in sorted(vars(config).items()):
        if re.fullmatch(r".*_token_(id|ids|index)|.*suppress_tokens", name):
            setattr(config, name, move(value))
