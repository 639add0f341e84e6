"""What the training-script tests share: a small language model, and a way to run many cases in one launch."""

import functools
import traceback

import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.ranks import run_ranks
from tests.reference import assert_close, prepared

VOCABULARY = 13
TP_PINS = {"*.up.weight": ("tp", None), "*.down.weight": (None, "tp")}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down, self.dropout, self.gain = nn.Linear(6, 10), nn.Linear(10, 6), nn.Dropout(dropout), 1.0

    def forward(self, x):
        return x + self.gain * self.down(self.dropout(self.up(x).tanh()))


class Language(nn.Module):
    """Learnt positions, a causal mixing of them, a computed buffer, and a head that is never called."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, 6), nn.Embedding(64, 6)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))
        self.head, self.spare = nn.Linear(6, VOCABULARY), nn.Linear(6, 2)
        self.register_buffer("frequencies", 1 / 10 ** (torch.arange(6) / 6), persistent=False)

    def forward(self, ids, labels=None):
        x = self.embed(ids) + self.positions(torch.arange(ids.shape[1])) * self.frequencies
        logits = self.head(self.blocks(x.cumsum(1)))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def language(seed=0, **options):
    torch.manual_seed(seed)
    return prepared(Language(**options))


def batch(rows=4, length=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(VOCABULARY, (2, rows, length), generator=generator)
    masked = (torch.rand(rows, length, generator=generator) < 0.3) & (torch.arange(length) > 0)
    return ids, labels.masked_fill(masked, -100)


def compiled(model, mesh, **options):
    """With the layouts that the mesh's names suggest. `options` go to `compile`, or to its `Strategy`."""
    fields = {name: options.pop(name) for name in list(options) if name in autopar.Strategy.model_fields}
    if isinstance(model, Language) and "tp" in mesh.dim_names:
        options.setdefault("shardings", TP_PINS)
    return autopar.compile(model, mesh, strategy=autopar.Strategy(search="none", **fields), **options)


def assert_alike(model, reference, tolerance=1e-9):
    """The weights, gradients and buffers."""
    for name, parameter in reference.named_parameters():
        assert_close(model.get_parameter(name).detach(), parameter.detach(), name, tolerance)
        assert_close(model.get_parameter(name).grad, parameter.grad, f"gradient of {name}", tolerance)
    for name, buffer in reference.named_buffers():
        assert_close(model.get_buffer(name), buffer, name, tolerance)


def step_both(model, reference, *args, tolerance=1e-9, **kwargs):
    expected = reference(*args, **kwargs)
    expected = getattr(expected, "loss", expected)
    expected.backward()
    assert_close(model.step(*args, **kwargs), expected.detach(), "loss", tolerance)


def train_both(model, reference, optimizers, steps=range(3), tolerance=1e-9):
    for step in steps:
        step_both(model, reference, *batch(seed=step), tolerance=tolerance)
        for optimizer in optimizers:
            optimizer.step()
        assert_alike(model, reference, tolerance)
        for optimizer in optimizers:
            optimizer.zero_grad()


def sgd(*models):
    return [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5) for model in models]


def _run_cases(cases, *args):
    failures = {}
    for case in cases:
        try:
            case(*args)
        except BaseException:
            failures[case.__name__] = traceback.format_exc()
    return failures


class Launch(list):
    """Cases for real ranks. The first that a test asks for starts the ranks, which run them all."""

    def __init__(self, ranks):
        self.ranks = ranks

    def __call__(self, case):
        self.append(case)
        return case

    @functools.cached_property
    def failures(self):
        return run_ranks(_run_cases, self.ranks, list(self), timeout=280)

    def check(self, case):
        failed = [f"rank {r}: {each[case.__name__]}" for r, each in enumerate(self.failures) if case.__name__ in each]
        assert not failed, "\n".join(failed)
