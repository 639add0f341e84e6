"""A graph from the disk cache is the graph that tracing gives, and a stale or damaged one is never used."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import autopar
import autopar.capture
from autopar.capture import cache
from autopar.capture.encoding import encode_graph
from tests.capture.toys import Around, Middle, assert_alike, batch, compiled
from tests.ranks import run_ranks
from tests.reference import LLAMA_PINS, assert_trains_alike, llama, text_batch

SCALE = 2.0
THIS = sys.modules[__name__]


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """Caches every trace, in an empty folder, and lists the traces made."""
    made, trace = [], autopar.capture.trace
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "SLOWEST_UNCACHED", -1)
    monkeypatch.setattr(autopar.capture, "trace", lambda *args: made.append(args) or trace(*args))
    return made


def helper(x):
    return x * SCALE


class Block(nn.Module):
    gain = 1.5

    def __init__(self):
        super().__init__()
        self.options, self.activation = {"shift": [1.0]}, nn.LeakyReLU(0.1)

    def forward(self, x):
        factor = float(os.environ.get("BLOCK_FACTOR", "1")) * torch.tensor([1.0, 2.0, 3.0, -0.0])
        return self.activation(helper(x) * self.gain + self.options["shift"][0]) * factor


def test_a_stock_model_is_traced_once(traces):
    def train():
        mesh = autopar.FakeMesh(dp=2, tp=2)
        return assert_trains_alike(llama(), mesh, kwargs=text_batch(), shardings=LLAMA_PINS, tolerance=1e-5, steps=1)

    first, second = train(), train()
    assert len(traces) == 1
    assert encode_graph(second.executable.graph) == encode_graph(first.executable.graph)
    assert second.plan.collectives == first.plan.collectives
    with torch.no_grad():
        outputs = [model(**text_batch()) for model in (first, second)]
    assert len(traces) == 2 and type(outputs[1]) is type(outputs[0])
    torch.testing.assert_close(outputs[1].logits, outputs[0].logits)


CHANGES = {
    "a global": lambda patch, block: patch.setattr(THIS, "SCALE", 3.0),
    "a function": lambda patch, block: patch.setattr(THIS, "helper", lambda x: x.sin()),
    "a function's code": lambda patch, block: patch.setattr(helper, "__code__", (lambda x: x / SCALE).__code__),
    "a method": lambda patch, block: patch.setattr(Block, "forward", lambda self, x: x),
    "a class attribute": lambda patch, block: patch.setattr(Block, "gain", 4.0),
    "a nested option": lambda patch, block: block.options["shift"].insert(0, 5.0),
    "a layer's option": lambda patch, block: setattr(block.activation, "negative_slope", 0.5),
    "a hook": lambda patch, block: block.register_forward_hook(lambda module, args, output: -output),
    "the environment": lambda patch, block: patch.setenv("BLOCK_FACTOR", "2"),
    "a method of torch's": lambda patch, block: patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x.cos()),
    "a function of torch's": lambda patch, block: patch.setattr(nn.functional, "leaky_relu", lambda x, *_: x.cos()),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_a_miss(traces, monkeypatch, case):
    def changed():
        CHANGES[case](monkeypatch, block := Block())
        return Around(block)

    for _ in range(2):
        assert_alike(lambda: Around(Block()), steps=1)
    assert len(traces) == 1
    assert_alike(changed, steps=1)
    assert len(traces) == 2


def test_another_loss_is_a_miss(traces):
    for weight in (1.0, 1.0, 2.0):
        assert_alike(lambda: Around(Block()), steps=1, loss_fn=lambda output, target, weight=weight: output * weight)
    assert len(traces) == 2


def test_a_cached_graph_is_still_watched(traces, monkeypatch):
    assert_alike(lambda: Around(Block()), steps=1)

    def change(model, step):
        monkeypatch.setattr(THIS, "SCALE", 3.0 if step else 2.0)
        model.middle.options["shift"][0] = 7.0 if step == 2 else 1.0

    assert_alike(lambda: Around(Block()), change)
    assert len(traces) == 3


@pytest.mark.parametrize(
    "middle",
    [
        lambda: Middle(lambda self, x: x * (time.time() > 0)),
        lambda: Middle(lambda self, x: x * self.gain, gain=torch.ones(4)),
        lambda: Middle(lambda self, x: x * self.unseen[0], unseen=bytearray([1])),
    ],
    ids=["the clock", "a plain tensor", "an opaque object"],
)
def test_what_cannot_be_keyed_is_not_kept(traces, tmp_path, middle):
    compiled(Around(middle())).step(batch())
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace("1.5", "2.5"), lambda text: ""])
def test_a_damaged_entry_is_a_miss(traces, tmp_path, damage):
    assert_alike(lambda: Around(Block()), steps=1)
    (file,) = tmp_path.rglob("*.json")
    file.write_text(damage(file.read_text()))
    for _ in range(2):
        assert_alike(lambda: Around(Block()), steps=1)
    assert len(traces) == 2


def test_the_size_is_bounded_and_the_folder_is_optional(traces, tmp_path, monkeypatch):
    compiled(Around(Block())).step(batch(rows=4))
    (first,) = tmp_path.rglob("*.json")
    os.utime(first, (0, 0))
    monkeypatch.setattr(cache, "LARGEST", first.stat().st_size * 3 // 2)
    compiled(Around(Block())).step(batch(rows=6))
    (second,) = tmp_path.rglob("*.json")
    assert second != first
    for folder in ("off", str(second)):  # A file, where no folder can be made.
        monkeypatch.setenv("AUTOPAR_CACHE", folder)
        compiled(Around(Block())).step(batch(rows=6))
    assert len(traces) == 4


def test_another_process_finds_the_entry(tmp_path):
    script = (
        "import autopar, autopar.capture as capture; from tests.reference import llama, text_batch\n"
        "capture.cache.SLOWEST_UNCACHED, trace = -1, capture.trace\n"
        "capture.trace = lambda *args: print('traced') or trace(*args)\n"
        "print(autopar.compile(llama(1), autopar.FakeMesh(dp=1)).step(**text_batch()).item())"
    )

    def run(seed):
        environment = os.environ | {"AUTOPAR_CACHE": str(tmp_path), "PYTHONHASHSEED": seed}
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout

    assert run("1").split() == ["traced", *run("2").split()]


def traces_on_real_ranks(folder):
    made, trace = [], autopar.capture.trace
    os.environ["AUTOPAR_CACHE"], cache.SLOWEST_UNCACHED = f"{folder}/{os.environ['RANK']}", -1
    autopar.capture.trace = lambda *args: made.append(args) or trace(*args)
    for attempt in range(2):
        if attempt and os.environ["RANK"] == "1":
            os.environ["AUTOPAR_CACHE"] = "off"
        assert_trains_alike(Around(Block()), autopar.ProcessMesh(dp=2), (batch(),), steps=1)
    return len(made)


def test_a_rank_with_an_entry_agrees_with_one_without(tmp_path):
    assert list(run_ranks(traces_on_real_ranks, 2, str(tmp_path))) == [1, 2]
