"""Models for the command line's tests."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

from autopar import Strategy
from autopar.models import Example

HOSTILE = '<script>"x"'
WORSE = "</script><img src=x onerror=alert(1)>&amp;'\\N\nimport os /* js */"


class Chain(nn.Module):
    def __init__(self, names):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        for layer in self.children():
            x = layer(x).tanh()
        return x.square().mean()


def plain():
    return Chain(["first", "second"]), torch.randn(6, 4)


def hostile():
    return Chain([HOSTILE, WORSE]), torch.randn(6, 4)


def with_target():
    options = {"loss_fn": nn.functional.mse_loss, "strategy": Strategy(zero=1, microbatches=3)}
    return Example(nn.Linear(4, 2), (torch.randn(6, 4),), {"target": torch.randn(6, 2)}, options)


def misshapen():
    return Chain(["first"]), torch.randn(6, 5)


def failing(how):
    if os.environ.get("RANK", "1") == "1":
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("no such data")
    return plain()


def reporting(folder):
    Path(folder, str(os.getpid())).touch()
    return plain()
