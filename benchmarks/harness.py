"""Runs a benchmark on real ranks of one thread each, and times rivals in turn."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

Step = Callable[[], Any]


def level_ground() -> None:
    """One thread, and MKL's matmuls on all sides. On some processors autopar would pick oneDNN's, which are faster."""
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False


def _rank(rank: int, ranks: int, folder: str, main: Callable[..., None], args: tuple[Any, ...]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    level_ground()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    main(*args)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(main: Callable[..., None], *args: Any, ranks: int = 2) -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, folder, main, args), nprocs=ranks)


def in_turn(steps: Mapping[str, Step], rounds: int = 3, seconds: float = 0.3) -> dict[str, float]:
    """The median seconds of each step. They take turns, each for at least `seconds` and two steps a round."""

    def timed(step: Step) -> float:
        start = time.perf_counter()
        step()
        slowest = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            count = max(2, int(seconds / timed(step)))
            samples[name] += [timed(step) for _ in range(count)]
    return {name: statistics.median(times) for name, times in samples.items()}


def row(cells: Iterable[Any], header: bool = False) -> None:
    """Prints a line of a Markdown table, on the first rank."""
    cells = list(cells)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"| {' | '.join(map(str, cells))} |" + (f"\n{'|---' * len(cells)}|" if header else ""), flush=True)


def training(forward_backward: Step, parameters: Iterable[torch.Tensor]) -> Step:
    """A whole step, with fused AdamW. It returns the loss."""
    by_type: dict[type, list[torch.Tensor]] = {}
    for parameter in parameters:
        by_type.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": each} for each in by_type.values()], lr=1e-5, fused=True)

    def step() -> Any:
        loss = forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


class Silent:
    """A communicator that moves nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda first, *_: lambda: first
