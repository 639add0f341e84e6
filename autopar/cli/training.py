"""`autopar run` on one rank: trains on the example batch, and yields what there is to show."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import autopar
from autopar.cli.job import load_job, make_mesh
from autopar.cli.options import Options
from autopar.cli.progress import Event, Line, Status
from autopar.distributed.mesh import ProcessMesh
from autopar.errors import Error
from autopar.frontend.module import CompiledModel
from autopar.ir.mesh import FakeMesh
from autopar.planner.plan.explain import format_bytes, format_seconds
from autopar.report.text import heading
from autopar.torch_private import tree_leaves, tree_map_only


def train(
    options: Options, fake: bool, steps: int, rate: float, seed: int, timeout: float, load: str | None, save: str | None
) -> Iterator[Event]:
    yield Status("Building the model")
    mesh = make_mesh(options, FakeMesh) if fake else make_mesh(options, ProcessMesh, timeout=timeout)
    job = load_job(options, mesh, meta=False, seed=seed)
    model, args, kwargs = job.compile(), job.example.args, job.example.kwargs
    strategy = getattr(job.example.options.get("plan"), "strategy", job.example.options["strategy"])
    optimizers = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
    if strategy.optimizer not in optimizers:
        raise Error(f"--optimizer {strategy.optimizer} only sets a budget. To run, give {' or '.join(optimizers)}.")
    samples = next((len(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim), 0)
    if strategy.inputs != "global":
        args, kwargs = _own_samples(model, (args, kwargs), samples, job.example.options["batch_dims"])

    yield Status("Compiling")
    start = time.perf_counter()
    plan = model.prepare(*args, **kwargs)
    compiled = time.perf_counter() - start
    yield Line(f"{heading(plan)}; {mesh.size()} {'fake' if fake else dist.get_backend()} ranks")
    optimizer = optimizers[strategy.optimizer](model.parameters(), lr=rate)
    if load:
        yield Status(f"Loading {load}")
        autopar.load(load, model)

    losses, times = [], []
    for step in range(1, steps + 1):
        yield Status(f"Step {step} of {steps}")
        start = time.perf_counter()
        loss = model.step(*args, **kwargs)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # On a GPU, this also waits for the update.
        times.append(time.perf_counter() - start)
        metrics = "".join(f"  {name} {value.float().mean():.4g}" for name, value in model.metrics.items())
        yield Line(f"step {step:{len(str(steps))}}  loss {losses[-1]:.6f}{metrics}  {format_seconds(times[-1])}")
    if save:
        yield Status(f"Saving {save}")
        autopar.save(save, model, optimizer)

    seconds = statistics.median(times[1:] or times)  # The first step also emits the programs.
    yield Line(f"\nloss         {losses[0]:.6f} -> {losses[-1]:.6f}")
    yield Line(f"step time    {format_seconds(seconds)} (median), {samples / seconds:,.1f} samples a second")
    yield Line(f"compile time {format_seconds(compiled)}")
    yield Line(f"peak memory  {_peak_memory(fake, loss.device)}")


def _own_samples(model: CompiledModel, batch: Any, samples: int, batch_dims: dict[str, int | None]) -> Any:
    if any(dim != 0 for dim in batch_dims.values()):
        raise Error("With --inputs local, `run` splits the batch along dimension 0 alone. Use --inputs global.")

    def share(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tensor_split(model.data_size)[model.data_rank] if tensor.shape[:1] == (samples,) else tensor

    return tree_map_only(torch.Tensor, share, batch)


def _peak_memory(fake: bool, device: torch.device) -> str:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.tensor(torch.cuda.max_memory_allocated() if device.type == "cuda" else resident, device=device)
    if not fake:
        dist.all_reduce(peak, dist.ReduceOp.MAX)
    what = "allocated" if device.type == "cuda" else "resident, with Python and torch"
    return f"{format_bytes(int(peak))} {'for all ranks' if fake else 'on the largest rank'} ({what})"
