"""Small models for the planner's tests. On the meta device they can have any size."""

from itertools import pairwise

import torch
from torch import nn

import autopar
from benchmarks.workloads import Transformer


class Chain(nn.Module):
    def __init__(self, *widths, activation=nn.Tanh):
        super().__init__()
        pairs = pairwise(widths)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(a, b, bias=False), activation()) for a, b in pairs)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def planned(model, mesh, *args, shardings=None, stages=None, cluster=None, **fields):
    strategy = autopar.Strategy(**fields)
    compiled = autopar.compile(model, mesh, shardings=shardings, stages=stages, cluster=cluster, strategy=strategy)
    return compiled.prepare(*args)


def plan_chain(widths, rows, mesh, **options):
    with torch.device("meta"):
        model, x = Chain(*widths), torch.empty(rows, widths[0])
    return planned(model, mesh, x, **options)


def plan_transformer(mesh, width=64, layers=4, rows=8, length=16, **options):
    with torch.device("meta"):
        model, tokens = Transformer(width, layers, 256), torch.zeros(rows, length, dtype=torch.int64)
    return planned(model, mesh, tokens, tokens.clone(), **options)


def transformer(layers=4):
    torch.manual_seed(0)
    return Transformer(64, layers, 256).double()


def tokens(rows=8, length=16):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randint(256, (rows, length), generator=generator) for _ in range(2))
