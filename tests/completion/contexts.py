"""Small graphs and their completed contexts."""

import torch
from torch import nn

import autopar
from autopar.completion import Guidance, Pins, complete, make_context
from tests.rules.test_arithmetic import Model, randn

MEGATRON = {"*up.weight": ("tp", None), "*down.weight": (None, "tp")}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 10), nn.Linear(10, 4)
        self.register_buffer("gain", torch.rand(10))

    def forward(self, x, scale):
        return x + self.down((self.up(x) * self.gain).tanh()) * scale


def blocks(count):
    def forward(m, x):
        scale = x.sigmoid()
        for block in m.blocks:
            x = block(x, scale)
        return x.square().mean()

    return Model(forward, blocks=nn.ModuleList(Block() for _ in range(count)))


def context_of(model, mesh, args=None, strategy=None, **options):
    strategy = autopar.Strategy(search="none", **strategy or {})
    compiled = autopar.compile(model, mesh, strategy=strategy, **options)
    compiled.prepare(*args or (randn(8, 6, 4),))
    compiled.executable.context.validate()
    return compiled.executable.context


def completed(graph, mesh, shardings):
    context = make_context(graph, mesh, Pins(shardings))
    complete(context, Pins(shardings), Guidance())
    context.validate()
    return context


def spec(context, name):
    graph = context.graph
    return context.tensor_attr(next(named[name] for named in graph.sources.values() if name in named)).spec


def ops(context, name, backward=False):
    return [op for op in context.graph.ops if op.name.startswith(name) and op.backward == backward]


def result(context, name, index=0):
    """The dist attr of a forward op's result."""
    return context.tensor_attr(ops(context, name)[index].results[0])
