"""A model that is mostly head, on one CPU core: a step's time by the share of tokens that have a label.

python -m benchmarks.head [--width 256 --classes 32000 --tokens 2048]
"""

import argparse
import copy
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import autopar
from benchmarks.harness import Step, level_ground, row


class Bigram(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(classes, width), nn.Linear(width, classes, bias=False)

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.embedding(ids).tanh()).flatten(0, 1), labels.flatten())


def seconds(model: nn.Module, step: Step) -> float:
    """The processor time of the quickest of a few steps, which other processes disturb least."""
    times = []
    for _ in range(4):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
        model.zero_grad()
    return min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"width": 256, "classes": 32000, "tokens": 2048}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    given = parser.parse_args()
    level_ground()
    eager, ids = Bigram(given.width, given.classes), torch.randint(given.classes, (4, given.tokens // 4))
    ours, full = autopar.compile(copy.deepcopy(eager), autopar.FakeMesh(dp=1)), 0.0
    row(["tokens with a label", "eager mode, ms", "autopar, ms", "over autopar with all labels"], header=True)
    for every in (1, 2, 4):
        labels = ids.masked_fill(torch.arange(ids.shape[1]) % every > 0, -100)
        theirs = seconds(eager, lambda: eager(ids, labels).backward())  # noqa: B023
        own = seconds(ours, partial(ours.step, ids, labels))
        full = full or own
        row([f"1 in {every}", f"{theirs * 1e3:.0f}", f"{own * 1e3:.0f}", f"{own / full:.2f}"])
