"""The models that the benchmarks train: a Llama-like transformer at several sizes, and stock Hugging Face ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

HEAD_WIDTH = 32
ROWS = 8


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (each(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in projections)
        return self.o_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 8 * width // 3 // 32 * 32
        self.attention_norm, self.attention, self.mlp_norm = nn.RMSNorm(width), Attention(width), nn.RMSNorm(width)
        self.gate_proj, self.up_proj = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        normed = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


def token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.lm_head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x)
        return token_loss(self.lm_head(self.norm(x)), labels)


@dataclass(frozen=True)
class Workload:
    """`build()` gives the model, the same on every rank; `batch()` its keyword arguments."""

    build: Callable[[], nn.Module]
    batch: Callable[[], dict[str, Any]]


def _seeded(build: Callable[[], Any]) -> Callable[[], Any]:
    def seeded() -> Any:
        torch.manual_seed(0)
        return build()

    return seeded


def _tokens(tokens: int, vocabulary: int) -> Callable[[], dict[str, Any]]:
    shape = (ROWS, tokens // ROWS)
    return _seeded(lambda: {name: torch.randint(vocabulary, shape) for name in ("input_ids", "labels")})


def transformer(width: int, layers: int, tokens: int, vocabulary: int = 4096) -> Workload:
    return Workload(_seeded(lambda: Transformer(width, layers, vocabulary)), _tokens(tokens, vocabulary))


def _stock(auto_class: str, model_type: str, **config: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        return getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(model_type, **config))

    return _seeded(build)


_TEXT = {"vocab_size": 8192, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
_SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8}

WORKLOADS = {
    "small": transformer(128, 6, 256),
    "activation-heavy": transformer(384, 4, 768),
    "weight-heavy": transformer(1024, 4, 128),
}
STOCK = {
    "llama": Workload(
        _stock("AutoModelForCausalLM", "llama", intermediate_size=704, num_key_value_heads=4, **_SIZES, **_TEXT),
        _tokens(512, 8192),
    ),
    "gpt2": Workload(_stock("AutoModelForCausalLM", "gpt2", **_SIZES, **_TEXT), _tokens(512, 8192)),
    "vit": Workload(
        _stock(
            "AutoModelForImageClassification", "vit", intermediate_size=1024, image_size=128, num_labels=10, **_SIZES
        ),
        _seeded(lambda: {"pixel_values": torch.randn(ROWS, 3, 128, 128), "labels": torch.randint(10, (ROWS,))}),
    ),
}
