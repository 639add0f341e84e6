"""The host's time to start and to finish one ZeRO gather, as the group grows, with a communicator that moves nothing.

python -m benchmarks.gathers

The group is the nine weights of a Llama-3 8B block, each cut down to one column: on a GPU a copy costs the host only
its launch, and so here too moving the bytes takes next to no time.
"""

import statistics
import time

import torch

from autopar import FakeMesh
from autopar.ir.layout import REPLICATED, Factor
from autopar.ir.storage import Storage
from autopar.passes.lowered import Group
from autopar.runtime.gathering import Gatherer, Parameters
from benchmarks.harness import Silent, row

ROWS = (4096, 1024, 1024, 4096, 14336, 14336, 4096, 4096, 4096)


def timed(ranks: int) -> tuple[float, float]:
    mesh = FakeMesh(dp=ranks)
    storage = {str(i): Storage(mesh, ((Factor(rows),),), (0, REPLICATED), (0,)) for i, rows in enumerate(ROWS)}
    gatherer = Gatherer([Group(tuple(storage), torch.bfloat16, (0,), 0)], storage, (0, 0), ["dp"])
    shards = {name: torch.zeros(each.local_shape(0)) for name, each in storage.items()}
    starts, finishes = [], []
    for _ in range(500):
        parameters, before = Parameters(gatherer, shards, Silent()), time.perf_counter()
        parameters.unshard(0)
        started = time.perf_counter()
        parameters.get("0")
        starts.append(started - before)
        finishes.append(time.perf_counter() - started)
    return statistics.median(starts), statistics.median(finishes)


if __name__ == "__main__":
    row(["dp", "Start, µs", "Finish, µs"], header=True)
    for ranks in (8, 64, 1024, 8192):
        row([str(ranks), *(f"{seconds * 1e6:.0f}" for seconds in timed(ranks))])
