"""A small language model in plain PyTorch, written for one device.

autopar run examples/transformer.py:build --mesh dp=2
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, positions: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def counting(batch: int, sequence: int, vocabulary: int = 256, seed: int = 0) -> dict[str, Tensor]:
    """Samples that count up from a random start, each token labelled with the next."""
    starts = torch.randint(vocabulary, (batch, 1), generator=torch.Generator().manual_seed(seed))
    tokens = (starts + torch.arange(sequence)) % vocabulary
    return {"tokens": tokens, "labels": (tokens + 1) % vocabulary}


def build(
    batch: int = 8, sequence: int = 32, layers: int = 4, width: int = 64, heads: int = 4, vocabulary: int = 256
) -> tuple[nn.Module, dict[str, Tensor]]:
    """The model and one batch, as the command line wants them."""
    return Transformer(vocabulary, sequence, layers, width, heads), counting(batch, sequence, vocabulary)
