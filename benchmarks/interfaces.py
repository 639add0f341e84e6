"""The wall time of each way to use autopar other than a step on real ranks, for a small and a large model.

python -m benchmarks.interfaces
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as checkpoint

import autopar
from autopar.planner.plan.explain import format_seconds
from benchmarks.harness import level_ground
from examples.transformer import build

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZES = {
    "small": {"batch": 8, "sequence": 32, "layers": 2, "width": 64, "heads": 4, "vocabulary": 256},
    "large": {"batch": 8, "sequence": 128, "layers": 4, "width": 512, "heads": 8, "vocabulary": 4096},
}
Work = Callable[[], Any]


def seconds(*works: Work, repeats: int = 5) -> list[float]:
    """Medians after a first call. The works take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + repeats):
        for work, found in zip(works, times):
            start = time.perf_counter()
            work()
            found.append(time.perf_counter() - start)
    return [statistics.median(found[1:]) for found in times]


def calls(sizes: dict[str, int], folder: str) -> Iterator[tuple[str, Work, str, Work]]:
    """Each call, and what plain PyTorch does in its place."""
    plain, batch = build(**sizes)
    one = autopar.compile(copy.deepcopy(plain), autopar.FakeMesh(dp=1))
    eight = autopar.compile(copy.deepcopy(plain), autopar.FakeMesh(pp=2, dp=2, tp=2))
    quietly = torch.no_grad()

    def train() -> None:
        plain(**batch).backward()

    infer = quietly(lambda: plain(**batch))
    yield "`model(...).backward()`, 1 rank", lambda: one(**batch).backward(), "eager", train
    yield "`model(...)` under `no_grad`, 1 rank", quietly(lambda: one(**batch)), "eager", infer
    yield "`evaluate`, 1 rank", lambda: one.evaluate(**batch), "eager", infer
    yield "`step`, 1 rank", lambda: one.step(**batch), "eager", train
    yield "`step`, 8 fake ranks", lambda: eight.step(**batch), "eager", train

    def save() -> None:
        checkpoint.save(plain.state_dict(), checkpoint_id=f"{folder}/torch", no_dist=True)

    def load() -> None:
        checkpoint.load(plain.state_dict(), checkpoint_id=f"{folder}/torch", no_dist=True)

    yield "`save`", lambda: autopar.save(f"{folder}/autopar", eight), "`torch.distributed.checkpoint`", save
    yield "`load`", lambda: autopar.load(f"{folder}/autopar", eight), "`torch.distributed.checkpoint`", load


def commands(folder: str) -> Iterator[tuple[str, str, list[str]]]:
    small, large = (
        [f"{EXAMPLES}/transformer.py:build", *(f"--set={name}={size}" for name, size in sizes.items())]
        for sizes in SIZES.values()
    )
    llama = [f"hf:{EXAMPLES}/configs/llama3-8b", "--batch=128", "--sequence=8k", "--cluster=h100"]
    plan, eight = f"{folder}/plan.json", "--mesh=pp=2,dp=2,tp=2"
    yield "--help", "", ["--help"]
    yield "plan, 8 ranks", "small", ["plan", *small, eight]
    yield "plan, 64 devices", "Llama-3 8B", ["plan", *llama, "--mesh=64", "--param-dtype=bf16", f"--save={plan}"]
    yield "plan, from its file", "Llama-3 8B", ["plan", plan]
    yield "dump, 8 ranks", "small", ["dump", *small, eight]
    yield "dump --format html --plan", "Llama-3 8B", ["dump", *llama, f"--plan={plan}", "--format=html"]
    for name, model in (("small", small), ("large", large)):
        yield "verify, 8 ranks", name, ["verify", *model, eight]
        yield "run, 2 ranks, 3 steps", name, ["run", *model, "--mesh=dp=2", "--steps=3"]


def process_seconds(*arguments: str) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return format_seconds(time.perf_counter() - start)


def main() -> None:
    level_ground()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")  # It warns of every call in one process.
    with tempfile.TemporaryDirectory() as folder:
        print("| Call | Model | autopar | Beside | Its time | Ratio |\n|---|---|--:|---|--:|--:|")
        for size, sizes in SIZES.items():
            for name, ours, other, theirs in calls(sizes, folder):
                own, plain = seconds(ours, theirs, repeats=15 if size == "small" else 3)
                figures = f"{format_seconds(own)} | {other} | {format_seconds(plain)} | {own / plain:.2f}"
                print(f"| {name} | {size} | {figures} |", flush=True)
        print("\n| Command | Model | Time, with start-up |\n|---|---|--:|")
        print(f"| `import torch`, for scale | | {process_seconds('-c', 'import torch')} |")
        for name, model, arguments in commands(folder):
            print(f"| `{name}` | {model} | {process_seconds('-m', 'autopar', *arguments)} |", flush=True)
    for size, sizes in SIZES.items():
        count = sum(parameter.numel() for parameter in build(**sizes)[0].parameters())
        print(f"\n{size}: {count / 1e6:.2f}M parameters, {sizes['batch']} samples of {sizes['sequence']} tokens.")


if __name__ == "__main__":
    main()
