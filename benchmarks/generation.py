"""Warm `generate` on one rank, against stock transformers with its cache.

    python -m benchmarks.generation [--models tiny small smollm2] [--device cuda] [--tokens 64]

Every timed call has a prompt of a length that no call had before. `--models smollm2` downloads SmolLM2-135M.
"""

import argparse
import copy
import itertools
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers

import autopar
from benchmarks.harness import level_ground, row

_LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS: dict[str, Any] = {
    "tiny": _LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512},
    "small": _LLAMA | {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 4096},
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
SHORTEST_PROMPT, ROUNDS = 16, 5


def build(name: str, device: str) -> Any:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    if isinstance(MODELS[name], str):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**MODELS[name]), dtype=dtype)
    return model.to(device).eval()


def timed(model: Any, prompt: torch.Tensor, tokens: int, clock: Any) -> tuple[float, torch.Tensor]:
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    start = clock()
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()  # waits for a GPU
    return clock() - start, result


def main(options: argparse.Namespace) -> None:
    clock = time.process_time if options.cpu_time else time.perf_counter
    columns = "model", "batch", "first call, s", "stock, ms a token", "autopar, ms a token", "speed-up", "compiles"
    row([*columns, "equal tokens"], header=True)
    for name, batch in itertools.product(options.models, options.batches):
        stock = build(name, options.device)
        model = autopar.compile(copy.deepcopy(stock), autopar.ProcessMesh(dp=1))
        seconds, equal = list[tuple[float, float]](), list[float]()
        for length in range(SHORTEST_PROMPT, SHORTEST_PROMPT + 1 + ROUNDS):
            prompt = torch.randint(1, stock.config.vocab_size, (batch, length), device=options.device)
            (theirs, expected), (ours, found) = (timed(each, prompt, options.tokens, clock) for each in (stock, model))
            seconds.append((theirs, ours))
            equal.append((found == expected)[:, length:].float().mean().item())
        theirs, ours = (statistics.median(each) * 1e3 / options.tokens for each in zip(*seconds[1:]))
        times = f"{seconds[0][1]:.1f}", f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}"
        row([name, batch, *times, model.compiles, f"{statistics.mean(equal):.0%}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["tiny", "small"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--tokens", type=int, default=64, help="new tokens of each call")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="times by the process's clock, for a busy machine")
    arguments = parser.parse_args()
    level_ground()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "nccl" if arguments.device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    main(arguments)
    dist.destroy_process_group()
