"""One CPU thread's time for a step of a stock model that is mostly attention, under each kind of mask.

python -m benchmarks.attention_masks [TOKENS]
"""

import copy
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import MistralConfig, MistralForCausalLM

import autopar
from benchmarks.harness import level_ground, row


def cases(tokens: int) -> dict[str, tuple[int | None, dict[str, Any]]]:
    """Each with its sliding window, and its arguments."""
    at = torch.arange(tokens).expand(2, -1)
    return {
        "one document": (None, {"position_ids": at}),
        "16 documents": (None, {"position_ids": at % (tokens // 16)}),
        "no mask": (None, {}),
        "a mask of ones": (None, {"attention_mask": torch.ones_like(at)}),
        "half padded, right": (None, {"attention_mask": (at < tokens // 2).long()}),
        "half padded, left": (None, {"attention_mask": (at >= tokens // 2).long()}),
        "holes": (None, {"attention_mask": (at % 7 != 3).long()}),
        "a window of a sixteenth": (tokens // 16, {}),
    }


def seconds(step: Callable[[], Any]) -> float:
    """The least of three, after one that compiles."""
    times = []
    for _ in range(4):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return min(times[1:])


def timed(tokens: int, window: int | None, arguments: dict[str, Any]) -> tuple[float, float]:
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    eager = MistralForCausalLM(MistralConfig(**sizes, num_hidden_layers=2, vocab_size=128, sliding_window=window))
    compiled, ids = autopar.compile(copy.deepcopy(eager), autopar.FakeMesh(dp=1)), torch.randint(128, (2, tokens))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False, **arguments}
    return seconds(lambda: eager(**batch).loss.backward()), seconds(lambda: compiled.step(**batch))


if __name__ == "__main__":
    level_ground()
    tokens, first = int(sys.argv[1]) if sys.argv[1:] else 2048, 0.0
    row(["Mask", "Eager, ms", "autopar, ms", "Over one document"], header=True)
    for name, case in cases(tokens).items():
        eager, ours = timed(tokens, *case)
        first = first or ours
        row([name, f"{eager * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{ours / first:.2f}"])
