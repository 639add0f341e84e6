"""Symbolic sizes that remember their arithmetic must leave every guard that torch's own would."""

import cProfile
import gc
import itertools

import pytest
import sympy
import torch
from torch import nn
from torch.fx.experimental import sym_node
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.fx.experimental.symbolic_shapes import guard_or_false

import autopar
from autopar.capture.request import Request
from autopar.capture.rounding import as_multiple
from autopar.capture.shapes import Shapes
from autopar.capture.symbols import Symbols
from autopar.capture.trees import flatten
from autopar.torch_private import Mod, PythonMod
from tests.reference import llama, text_batch


def symbolic_length(length):
    tensors, template = flatten({"x": torch.zeros(length)})
    shapes = Shapes(Symbols(), Request(template, ("x",), tensors, torch.device("cpu"), symbolic={("x", 0): 0}))
    return shapes, shapes.of("x")[0]


@pytest.mark.parametrize("ask", [bool, guard_or_false, lambda holds: holds.node.expect_true("", 0)])
def test_an_answer_given_without_a_guard_is_not_remembered(ask):
    shapes, n = symbolic_length(12)
    with shapes.environment.suppress_guards():
        assert ask(n > 10)
    assert ask(n > 10)
    assert shapes.bind({"x": (11,)}) is not None
    assert shapes.bind({"x": (10,)}) is None


def test_a_size_that_gets_fixed_is_a_number_from_then_on():
    _, n = symbolic_length(12)
    twice = 2 * n
    assert twice.node.maybe_as_int() is None
    assert int(n) == 12
    assert twice.node.maybe_as_int() == (2 * n).node.maybe_as_int() == 24


def test_deeper_models_ask_sympy_no_more():
    counts = []
    for layers in (2, 4):
        model = autopar.compile(llama(layers), autopar.FakeMesh(dp=2))
        model.prepare(**text_batch(4, 9))
        with cProfile.Profile() as profile:
            model.prepare(**text_batch(4, 11))
        counts += [each.callcount for each in profile.getstats() if each.code is sym_node.SymNode.__init__.__code__]
    assert counts[1] < 1.05 * counts[0]


def test_a_program_does_not_keep_its_trace():
    def tracers():
        gc.collect()
        return sum(type(each) is PythonKeyTracer for each in gc.get_objects())

    model, before = autopar.compile(Chunked(), autopar.FakeMesh(dp=2)), tracers()
    for length in (6, 9):
        model.prepare(torch.randn(4, length, 3))
    assert tracers() <= before


@pytest.mark.parametrize("chunk", [2, 3, 8])
def test_a_respelled_size_has_the_same_values(chunk):
    n = sympy.Symbol("n", integer=True, positive=True)
    remainders = [Mod(n, chunk), Mod(chunk - Mod(n, chunk), chunk), PythonMod(-n, chunk), PythonMod(1 - n, chunk)]
    remainders += [Mod(2 * n + 1, chunk), Mod(Mod(n, chunk + 1), chunk), Mod(n, n + 1)]
    changed = 0
    for rest, factor, remainder in itertools.product([n, n - 1, 2 * n + 1, n + chunk], [1, -1, 2], remainders):
        size = rest + factor * remainder
        spelled = as_multiple(size)
        changed += spelled != size
        assert all(spelled.xreplace({n: k}) == size.xreplace({n: k}) for k in map(sympy.Integer, range(1, 18)))
    assert changed >= 4


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)

    def forward(self, x):
        samples, length, width = x.shape
        chunks = nn.functional.pad(x, (0, 0, 0, (4 - length % 4) % 4)).reshape(samples, -1, 4, width)
        scores = torch.einsum("bcld,bcsd->bcls", self.mix(chunks), chunks)
        mixed = (scores @ chunks.cumsum(1)).reshape(samples, -1, width)
        return mixed[:, :length].square().mean()


def test_a_model_that_pads_to_chunks_needs_few_programs():
    torch.manual_seed(0)
    reference = Chunked().double()
    model = autopar.compile(Chunked().double(), autopar.FakeMesh(dp=2))
    model.load_state_dict(reference.state_dict())
    for length in [6, 9, *range(5, 40)]:
        x = torch.randn(4, length, 3, dtype=torch.float64)
        (expected := reference(x)).backward()
        torch.testing.assert_close(model.step(x), expected)
    torch.testing.assert_close(model.mix.weight.grad, reference.mix.weight.grad)
    assert model.compiles <= 3
