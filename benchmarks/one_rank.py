"""One rank of a large mesh on a GPU, with communication stubbed on both sides, beside FSDP2 and DTensor.

python -m benchmarks.one_rank [--dp 8 --tp 8 --width 4096 --layers 4 --tokens 2048]

It times forward and backward, compares them with the plan's prediction, and tries a CUDA graph. Without a GPU it runs
on the CPU, which checks only the script: give it small sizes there.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import autopar
from autopar.runtime.executor import StepExecutor
from benchmarks.harness import Silent, row
from benchmarks.peers import blocks_of, compile_blocks, shard_tensors
from benchmarks.workloads import Transformer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARY = 32768


def measured(step: Callable[[], Any]) -> list[str]:
    """The median time and, on a GPU, the most memory that a step adds."""
    device, times = torch.get_device_module(DEVICE), []
    before = torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0
    if before:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(13):
        device.synchronize()
        start = time.perf_counter()
        step()
        device.synchronize()
        times.append(time.perf_counter() - start)
    memory = f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB" if before else "not measured"
    return [f"{statistics.median(times[3:]) * 1e3:.1f} ms", memory]


def ours(options: argparse.Namespace, ids: torch.Tensor) -> None:
    with DEVICE:
        model = Transformer(options.width, options.layers, VOCABULARY)
    strategy = autopar.Strategy(
        zero=3, microbatches=1, recompute=False, param_dtype=torch.bfloat16, backend=options.backend
    )
    model = autopar.compile(
        model, autopar.FakeMesh(dp=options.dp, tp=options.tp), strategy=strategy, cluster=options.cluster
    )
    cost, executable = model.prepare(ids, ids).cost, model.executable
    shards = {name: shard.clone() for name, shard in model.compiler.weights.shards(0).items()}
    sources = {
        ("input", "input_ids"): ids,
        ("input", "labels"): ids,
        ("cotangent", "loss:"): torch.ones((), device=DEVICE),
    }

    buckets: Any = {}

    def step() -> None:
        StepExecutor(executable.for_rank(0), executable.grid, Silent(), shards, sources, buckets).step()

    memory = cost.memory[0]
    row(
        [
            "autopar, predicted",
            f"{cost.compute_seconds * 1e3:.1f} ms",
            f"{(memory.total - memory.parameters - memory.optimizer) / 2**30:.2f} GiB",
        ]
    )
    row(["autopar", *measured(step)])
    if DEVICE.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        row(["autopar, as a CUDA graph", measured(graph.replay)[0], ""])


def theirs(options: argparse.Namespace, ids: torch.Tensor) -> None:
    dist.init_process_group("fake", rank=0, world_size=options.dp * options.tp, store=FakeStore())
    mesh = init_device_mesh(DEVICE.type, (options.dp, options.tp), mesh_dim_names=("dp", "tp"))
    with DEVICE:
        model = Transformer(options.width, options.layers, VOCABULARY)
    shard_tensors(model, mesh["tp"])
    if options.backend == "inductor":
        compile_blocks(model)
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def step() -> None:
        with loss_parallel():
            model(ids[:1], ids[:1]).backward()
        model.zero_grad()

    row(["FSDP2 and DTensor", *measured(step)])
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"dp": 8, "tp": 8, "width": 4096, "layers": 4, "tokens": 2048}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--cluster", default="h100")
    given = parser.parse_args()
    batch = torch.randint(VOCABULARY, (given.dp, given.tokens), device=DEVICE)
    row([f"rank 0 of dp={given.dp}, tp={given.tp} on {DEVICE}", "forward and backward", "memory added"], header=True)
    ours(given, batch)
    theirs(given, batch)
