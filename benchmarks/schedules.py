"""Each pipeline schedule on two ranks, beside the same one in `torch.distributed.pipelining`."""

import autopar
from autopar import schedules
from benchmarks import peers
from benchmarks.harness import in_turn, on_ranks, row
from benchmarks.steps import compiled_step
from benchmarks.workloads import transformer

MICROBATCHES = 4


def main() -> None:
    workload = transformer(256, 8, 512)
    row(["schedule", "chunks", "autopar", "torch", "ratio"], header=True)
    for name in schedules.NAMES:
        chunks = schedules.default_chunks(name)
        strategy = {"schedule": name, "chunks": chunks, "microbatches": MICROBATCHES, "recompute": False}
        theirs = peers.pipeline(workload, False, name, tuple(schedules.stage_ranks(name, 2, chunks)), MICROBATCHES)
        assert theirs is not None
        seconds = in_turn({"ours": compiled_step(workload, autopar.ProcessMesh(pp=2), **strategy), "theirs": theirs})
        times = (f"{time * 1e3:.0f} ms" for time in seconds.values())
        row([name, chunks, *times, f"{seconds['theirs'] / seconds['ours']:.2f}"])


if __name__ == "__main__":
    on_ranks(main)
