"""Tensor memory on two real ranks, from the profiler's record of every allocation and release."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import autopar
from benchmarks.harness import on_ranks, row
from benchmarks.workloads import transformer

MIB = 1 << 20


def allocated(run: Callable[[], Any]) -> tuple[float, float]:
    """On the worst rank, the most bytes that `run` had at once, and those that it leaves."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = run()
        gc.collect()
    del result
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    levels = [0, *itertools.accumulate(event.nbytes() for event in events)]
    worst = torch.tensor([max(levels), levels[-1]])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst[0].item(), worst[1].item()


def activations(schedule: str, microbatches: int, **strategy: Any) -> float:
    """The peak of a step after the first, with two samples of 128 tokens in each micro-batch."""
    ids = torch.randint(512, (2 * microbatches, 128), generator=torch.Generator().manual_seed(0))
    chosen = autopar.Strategy(schedule=schedule, microbatches=microbatches, **{"recompute": False} | strategy)
    mesh, halves = autopar.ProcessMesh(pp=2), {"layers.1": 0, "layers.2": 1}
    model = autopar.compile(transformer(128, 4, 256, 512).build(), mesh, stages=halves, strategy=chosen)
    model.step(ids, ids)
    model.zero_grad()
    return allocated(lambda: model.step(ids, ids))[0]


def state(zero: int | None) -> tuple[float, float]:
    """Building the model and two updates, with the gradients still there. `None` is one device."""
    workload = transformer(512, 8, 512)

    def train() -> Any:
        model, batch = workload.build(), workload.batch()
        if zero is not None:
            strategy = autopar.Strategy(zero=zero, microbatches=1, recompute=False)
            model = autopar.compile(model, autopar.ProcessMesh(dp=2), strategy=strategy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            model(**batch).backward() if zero is None else model.step(**batch)
            optimizer.step()
        return model, optimizer

    return allocated(train)


def main() -> None:
    counts = (2, 4, 8, 16, 32)
    row(["peak activations, by micro-batches", *counts], header=True)
    for name, options in {"fthenb": {}, "1f1b": {}, "zb-h1": {}, "1f1b, recomputed": {"recompute": True}}.items():
        row([name, *(f"{activations(name.split(',')[0], count, **options) / MIB:.1f} MiB" for count in counts)])
    if dist.get_rank() == 0:
        print()
    row(["dp=2", "between steps", "of one device's", "peak"], header=True)
    alone = state(None)
    for name, (peak, held) in {"one device": alone, **{f"ZeRO-{zero}": state(zero) for zero in range(4)}}.items():
        row([name, f"{held / MIB:.0f} MiB", f"{held / alone[1]:.3f}", f"{peak / MIB:.0f} MiB"])


if __name__ == "__main__":
    on_ranks(main)
