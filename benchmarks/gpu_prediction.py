"""The planner's predictions beside steps that were timed on GPUs. It needs none itself.

python -m benchmarks.gpu_prediction [one] [published]

`one` has the cases of `benchmarks.gpu` and `benchmarks.one_rank`, timed once each on an H200 with a slow host. The
presets were fitted to these. That release had no fused head, described masks or recomputed ops, so they are turned off
for the comparison; the last column is today's prediction. `published` has torchtitan's runs, to which
nothing was fitted.
"""

import statistics
import sys
from typing import Any
from unittest import mock

import torch
import transformers

import autopar
from autopar import FakeMesh, Strategy, rewrites
from autopar.planner.cost.step import Cost
from benchmarks import gpu, one_rank, plans
from benchmarks.harness import row
from benchmarks.workloads import Transformer

ONE_GPU = {"dense": 153, "padded": 176, "packed": 465, "small": 131, "experts": 65, "gpt2": 83, "tp rank": 53}  # ms
# Tokens a second for each of 64 A100s, from torchtitan's docs/performance.md: FSDP2 in eager mode, and one sample of
# 8,192 tokens each. Its per-op recomputation also repeats every second matmul, which no strategy of autopar's does.
PUBLISHED: dict[str, tuple[int, Any]] = {"8B": (2973, ".ops"), "70B": (331, True)}


def predict(kind: str, config: dict[str, Any], batch: Any, mesh: Any, cluster: str, **strategy: Any) -> Cost:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, use_cache=False, **config)
        )
    model = autopar.compile(model, mesh, strategy=Strategy(param_dtype=torch.bfloat16, **strategy), cluster=cluster)
    return model.prepare(**{name: x.to("meta") for name, x in batch.items()}).cost


def one_gpu(name: str, **strategy: Any) -> float:
    if name in gpu.CASES:
        case = gpu.CASES[name]
        batch = case.batch(torch.zeros(case.shape, dtype=torch.long))
        return predict(case.kind, case.config, batch, FakeMesh(dp=1), "h200", microbatches=1, **strategy).step_seconds
    with torch.device("meta"):
        model, ids = Transformer(4096, 8, one_rank.VOCABULARY), torch.zeros(8, 8192, dtype=torch.long)
    decided = Strategy(zero=3, microbatches=1, param_dtype=torch.bfloat16, **strategy)
    model = autopar.compile(model, FakeMesh(dp=8, tp=8), strategy=decided, cluster="h200")
    return model.prepare(ids, ids).cost.compute_seconds  # it was timed with no communication and no update


def as_measured(dense_mask: bool = False) -> Any:
    """A mask that was not causal was a dense one."""
    later = [rewrites.fuse_head, *[rewrites.attention_masks] * dense_mask]
    kept = [each for each in rewrites.REWRITES if each[1] not in later]
    return mock.patch.object(rewrites, "REWRITES", kept)


def one() -> None:
    row(["Case", "Measured, ms", "Predicted, ms", "Error", "Today's programs, ms"], header=True)
    errors = []
    for name, measured in ONE_GPU.items():
        with as_measured(dense_mask=name in ("padded", "packed")):
            predicted = 1e3 * one_gpu(name, recompute=False)
        errors.append(predicted / measured - 1)
        row([name, measured, f"{predicted:.0f}", f"{errors[-1]:+.0%}", f"{1e3 * one_gpu(name):.0f}"])
    print(f"\nMedian error: {statistics.median(map(abs, errors)):.1%}\n")


def published() -> None:
    row(["Llama-3 on 64 A100s", "Published, tokens/s", "Predicted", "Error"], header=True)
    batch = gpu.plain(torch.zeros(64, plans.SEQUENCE, dtype=torch.long))
    for name, (tokens, recompute) in PUBLISHED.items():
        config = plans.CASES[name].sizes | {"num_key_value_heads": 8, "vocab_size": 128256}
        options = {"zero": 3, "microbatches": 1, "recompute": recompute, "backend": "eager", "search": "none"}
        with as_measured():  # torchtitan makes its logits in full too
            cost = predict("llama", config, batch, FakeMesh(dp=64), "a100", **options)
        rate = cost.tokens_per_second
        row([name, tokens, f"{rate:.0f}", f"{rate / tokens - 1:+.0%}"])
        if recompute is not True:
            rate = plans.SEQUENCE / (cost.step_seconds + repeated_matmuls(config))
            row([f"{name}, with the matmuls that it repeats", tokens, f"{rate:.0f}", f"{rate / tokens - 1:+.0%}"])


def repeated_matmuls(config: dict[str, int]) -> float:
    """The seconds of every second matmul of the blocks' forward passes: the keys', the output's and the MLP's up."""
    width, a100 = config["hidden_size"], autopar.Cluster.resolve("a100")
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    operations = 2 * plans.SEQUENCE * width * (keys + width + config["intermediate_size"]) * config["num_hidden_layers"]
    return operations / (a100.compute_rate(torch.bfloat16) * a100.matmul_efficiency)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["one", "published"]:
        {"one": one, "published": published}[part]()
