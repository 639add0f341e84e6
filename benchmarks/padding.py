"""One CPU thread's time for a step of a stock model on a padded batch, over that on a full one.

    python -m benchmarks.padding [MODEL_TYPE ...]

Five eighths of the padded batch's tokens are real, in samples from a quarter of the length to all of it. Every real
token has a label, but for BERT's 15%. The last column is the full batch's time over that with `skip_padding=False`.
"""

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers

import autopar
from benchmarks.harness import level_ground, row

SAMPLES, LENGTH, VOCABULARY = 8, 256, 4096
_SIZES = {"hidden_size": 384, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": VOCABULARY}
_GROUPED = {"intermediate_size": 1024, "num_key_value_heads": 2, "head_dim": 64}
# GPT-2 and BERT keep their dropout.
MODELS = {"llama": _GROUPED, "qwen3": _GROUPED, "gpt2": {}, "bert": {"intermediate_size": 1536}}


def batch(side: str | None, masked: bool) -> dict[str, torch.Tensor]:
    lengths = torch.linspace(LENGTH // 4 if side else LENGTH, LENGTH, SAMPLES).round()[:, None]
    mask = torch.arange(LENGTH) < lengths
    mask, ids = mask.flip(1) if side == "left" else mask, torch.randint(VOCABULARY, (SAMPLES, LENGTH))
    labelled = mask & (torch.rand(mask.shape) < 0.15) if masked else mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~labelled, -100)}


def least_seconds(steps: Mapping[Any, Callable[[], Any]], rounds: int = 5) -> dict[Any, float]:
    """They take turns, after a round that compiles."""
    times: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.process_time()
            step()
            times[name].append(time.process_time() - start)
    return {name: min(each[1:]) for name, each in times.items()}


def measure(model_type: str) -> dict[Any, float]:
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **MODELS.get(model_type, {}), use_cache=False)
    masked = model_type == "bert"
    build = (transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM).from_config
    on, off = (
        autopar.compile(build(config).train(), autopar.FakeMesh(dp=1), strategy=strategy)
        for strategy in (autopar.Strategy(), autopar.Strategy(skip_padding=False))
    )
    steps = {side: partial(on.step, **batch(side, masked)) for side in (None, "right", "left")}
    return least_seconds(steps | {"off": partial(off.step, **steps[None].keywords)})


if __name__ == "__main__":
    level_ground()
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    row(["Model", "Full batch, ms", "Padded right", "Padded left", "Full batch, over not looking"], header=True)
    for name in sys.argv[1:] or MODELS:
        times = measure(name)
        ratios = times["right"] / times[None], times["left"] / times[None], times[None] / times["off"]
        row([name, f"{times[None] * 1e3:.0f}", *(f"{ratio:.2f}" for ratio in ratios)])
