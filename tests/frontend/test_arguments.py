"""The forward gets its arguments as the caller passed them, and the caller gets its results as they were returned."""

import collections
import dataclasses
import functools
import math
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import register_pytree_node

import autopar
from autopar import FakeMesh
from tests.reference import assert_close, prepared


class Function(nn.Module):
    """`function` gets a linear layer and the arguments."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear = function, prepared(nn.Linear(3, 3))

    def forward(self, *args, **kwargs):
        return self.function(self.linear, *args, **kwargs)


def both(function, **options):
    return autopar.compile(Function(function), FakeMesh(dp=2), **options), Function(function)


def floats(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def step_both(model, reference, *args, **kwargs):
    expected = reference(*args, **kwargs)
    expected.backward()
    assert_close(model.step(*args, **kwargs), expected.detach(), "loss", 1e-9)
    assert_close(model.linear.weight.grad, reference.linear.weight.grad, "gradient", 1e-9)


def test_keywords_keep_their_order():
    models = both(lambda f, **parts: f(torch.cat(list(parts.values()), 1)).sin().sum())
    a, b = floats(4, 1), floats(4, 2)
    for _ in range(2):
        step_both(*models, b=b, a=a)
        step_both(*models, a=a, b=b)
    assert models[0].compiles == 2


def test_an_order_that_the_forward_ignores_costs_no_compile():
    models = both(lambda f, a, b: (f(a) * b).sum())
    for rows in (4, 6, 8):
        step_both(*models, b=floats(rows, 1), a=floats(rows, 3))
        step_both(*models, a=floats(rows, 3), b=floats(rows, 1))
    assert models[0].compiles == 2


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: torch.Tensor


class Tagged(list):
    def __init__(self, x, scale):
        super().__init__([x])
        self.scale = scale


class Queue(collections.deque):
    pass


class Registered:
    def __init__(self, x):
        self.get = lambda: x


register_pytree_node(Registered, lambda node: ([node.get()], None), lambda items, _: Registered(*items))


def with_attribute(x):
    carrier = torch.ones(4, 1, dtype=x.dtype)
    carrier.payload = x
    return carrier


CONTAINERS = {
    "defaultdict": (lambda x: collections.defaultdict(float, x=x), lambda c: c["x"] + c.default_factory()),
    "deque": (lambda x: collections.deque([x], 5), lambda c: c[0] * c.maxlen),
    "a deque's subclass": (lambda x: Queue([x]), lambda c: c[0] * isinstance(c, Queue)),
    "OrderedDict": (lambda x: collections.OrderedDict(b=x, a=2), lambda c: next(iter(c.values()))),
    "namedtuple": (lambda x: Pair(x, 2), lambda c: c.x * c.y),
    "slots": (Slotted, lambda c: c.x),
    "a list with attributes": (lambda x: Tagged(x, 3), lambda c: c[0] * getattr(c, "scale", 1)),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda c: c["x"]),
    "namespace": (lambda x: types.SimpleNamespace(x=x, at=slice(0, 3), on={1}), lambda c: c.x[:, c.at] * len(c.on)),
    "registered": (Registered, lambda c: c.get()),
    "partial": (lambda x: functools.partial(torch.add, x, alpha=2), lambda c: c(1)),
    "an attribute of a tensor": (with_attribute, lambda c: c * getattr(c, "payload", 0)),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_tensors_in_a_container_are_inputs(kind):
    pack, unpack = CONTAINERS[kind]
    models = both(lambda f, packed: f(unpack(packed)).sin().sum())
    for seed in range(2):
        step_both(*models, pack(floats(4, 3, seed=seed)))
    assert models[0].compiles == 1


def test_results_keep_their_containers_and_identities():
    def function(f, x):
        y = f(x)
        return collections.defaultdict(list, a=collections.deque([y], 2), b=Tagged(y, 3), c=x.max(1), d=x.shape)

    model, reference = both(function)
    for rows in (4, 6):
        found, expected = model(floats(rows, 3)), reference(floats(rows, 3))
        assert list(map(type, found.values())) == list(map(type, expected.values())) and found["d"] == (rows, 3)
        assert found["a"][0] is found["b"][0] and (found["a"].maxlen, found["b"].scale, found["e"]) == (2, 3, [])
        torch.testing.assert_close([found["a"][0], found["c"].values], [expected["a"][0], expected["c"].values])


@pytest.mark.parametrize(
    "argument",
    [
        {"x": torch.ones(2)}.values(),
        types.MappingProxyType({"x": torch.ones(2)}),
        {torch.ones(2)},
        iter([1]),
        bytearray(2),
        random.Random(0),
    ],
    ids=lambda argument: type(argument).__name__,
)
def test_what_cannot_be_seen_into_is_refused(argument):
    model, _ = both(lambda f, x, extra: f(x).sum())
    with pytest.raises(autopar.Error, match=r"argument 'extra' is an? .*register_pytree_node"):
        model.step(floats(4, 3), extra=argument)


def test_arguments_that_print_or_compare_alike_are_told_apart():
    class Options:
        def __init__(self, scale):
            self.scale = scale

    unset, fast, array = object(), Options(2), np.zeros(2000)

    def scale(value):
        if isinstance(value, np.ndarray):
            return value[1000]
        if isinstance(value, dict):
            return 2 + isinstance(next(iter(value)), bool)
        return math.copysign(1, value[0]) if isinstance(value, list) else 5 * (value is unset) + 7 * (value is fast)

    models = both(lambda f, x, value: f(x).sum() * scale(value))
    for value in ([0.0], [-0.0], {1: 0}, {True: 0}, unset, object(), fast, Options(3), array):
        step_both(*models, floats(4, 3), value)
    array[1000] = 4
    step_both(*models, floats(4, 3), array)


@pytest.mark.parametrize("store", [lambda x, queue: queue.append(1), lambda x, queue: setattr(x, "seen", True)])
def test_what_the_forward_stores_in_an_argument_is_not_lost(store):
    model, _ = both(lambda f, x, queue: (store(x, queue), f(x).sum())[1])
    with pytest.raises(autopar.Error, match="in its argument"):
        model.step(floats(4, 3), collections.deque())


def test_one_tensor_passed_twice_is_itself():
    def function(f, a, b):
        a.mul_(2)
        return (f(a) * b).sum() * (3 if a is b else 1)

    model, reference = both(function, batch_dims={"b": 0})
    for twice in (True, False, True):
        ours, theirs = floats(4, 3), floats(4, 3)
        expected = reference(a=theirs, b=theirs if twice else theirs + 1)
        assert_close(model.step(a=ours, b=ours if twice else ours + 1), expected.detach(), "loss", 1e-9)
        assert torch.equal(ours, theirs)


def test_a_target_that_is_also_an_input_keeps_its_precision():
    def loss_fn(output, target):
        return output.sum() * 0 + target.sum()

    model, _ = both(lambda f, x: f(x), loss_fn=loss_fn, strategy=autopar.Strategy(param_dtype=torch.bfloat16))
    x = floats(4, 3)
    assert_close(model.step(x, target=x), x.sum(), "loss", 1e-9)


STRIDED = {
    "contiguous": lambda n: floats(4, 3, n, 2),
    "transposed": lambda n: floats(3, 4, n, 2).transpose(0, 1),
    "channels_last": lambda n: floats(4, 3, n, 2).to(memory_format=torch.channels_last),
    "sliced": lambda n: floats(4, 3, 9, 2)[:, :, :n],
    "sliced outside": lambda n: floats(8, 3, n, 2)[::2],
    "expanded": lambda n: floats(1, 3, n, 2).expand(4, -1, -1, -1),
}
COPIES = {
    "contiguous": lambda x: x.contiguous(),
    "reshape": lambda x: x.reshape(x.shape[0], 3, -1).reshape(x.shape[0], -1),
}


@pytest.mark.parametrize("copy", COPIES)
def test_the_callers_batch_is_written_exactly_when_eager_mode_writes_it(copy):
    def function(f, x):
        h = COPIES[copy](x)
        h /= 4
        return f(x.sum((2, 3))).sum() * h.square().sum()

    for kind, make in STRIDED.items():
        if (kind, copy) == ("expanded", "reshape"):  # eager mode refuses that write
            continue
        model, reference = both(function)
        for length in (3, 5, 6) if kind in ("sliced", "channels_last") else (3,):
            ours, theirs = make(length), make(length)
            assert_close(model.step(ours), reference(theirs).detach(), f"loss with {kind} strides", 1e-9)
            assert torch.equal(ours, theirs), kind
        assert model.compiles <= 2


def test_a_result_is_laid_out_as_in_eager_mode_when_its_operands_strides_tie():
    def function(f, x):
        h = x.sin()
        h.mT.contiguous().div_(4)
        return f(h[..., :3]).square().sum()

    model, reference = both(function)
    for length in (7, 9, 6, 10):
        x = floats(4, length).unfold(1, 4, 1)
        assert_close(model.step(x), reference(x).detach(), f"loss at length {length}", 1e-9)


def test_one_model_serves_inputs_with_different_strides_that_overlap():
    def function(f, x, y):
        h = x.contiguous()
        h /= 4
        return (f(h) * y).sum()

    model, reference = both(function)
    for cut in (
        lambda x: (x[:, :3], x[:, 1:]),
        lambda x: (x[:, :3].clone(), x[:, 1:]),
        lambda x: (x.t()[:, 1:], x[:, 1:]),
    ):
        ours, theirs = cut(floats(4, 4)), cut(floats(4, 4))
        assert_close(model.step(*ours), reference(*theirs).detach(), "loss", 1e-9)
        torch.testing.assert_close(ours, theirs)


def test_an_argument_that_views_a_written_buffer_is_refused():
    model = autopar.compile(nn.BatchNorm1d(3), FakeMesh(dp=2))
    with pytest.raises(autopar.Error, match="buffer 'running_mean', which shares its memory with the input"):
        model(model.running_mean.expand(4, 3))


def swallowed(k):
    try:
        return 3.0 if k == 5 else 1.0
    except Exception:
        return 1.0


LOOKS = {
    "a key": lambda k: {5: 3.0}.get(k, 1.0),
    "a member": lambda k: 3.0 if k in {5, 6} else 1.0,
    "text": lambda k: 3.0 if f"t{k}" == "t5" else 1.0,
    "isinstance": lambda k: 3.0 if isinstance(k, int) and k > 4 else 1.0,
    "type": lambda k: 3.0 if type(k) is int and k > 4 else 1.0,
    "a method": lambda k: 3.0 if hasattr(k, "bit_count") and k.bit_count() == 2 else 1.0,
    "swallowed": swallowed,
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_number_that_python_looks_at_stays_a_number(look):
    models = both(lambda f, x, epoch: f(x).sum() * LOOKS[look](epoch))
    for epoch in (0, 4, 5):
        step_both(*models, floats(4, 3), epoch)


def test_a_number_may_be_looked_at_for_some_shapes_alone():
    models = both(lambda f, x, k: (f(x) * k).sum() * (LOOKS["a key"](k) if x.shape[0] > 4 else 1))
    for rows, k in [(4, 3), (4, 4), (6, 4), (6, 5), (4, 5)]:
        step_both(*models, floats(rows, 3), k)


def test_a_number_that_is_returned_or_stored_stays_a_number():
    model, _ = both(lambda f, x, k: (f(x) * k, k))
    assert [model(floats(4, 3), k)[1] for k in (3, 4, 5)] == [3, 4, 5]
    model, _ = both(lambda f, x, k: (setattr(f, "latest", k), f(x) * k)[1])
    for k in (3, 4, 5):
        model(floats(4, 3), k)
        assert model.linear.latest == k


def test_counts_and_temperatures_cost_no_compile_for_each_value():
    def function(f, x, temperature, count=None):
        loss = F.cross_entropy(f(x) / temperature, torch.tensor([0, 1, 2, 0]), reduction="sum")
        if count is not None and isinstance(count, int) and count != "auto":
            return loss / (count.to(loss.device) if torch.is_tensor(count) else count)
        return loss

    models = both(function)
    for temperature, count in [(0.5, 3), (0.7, 5), (1.0, 1), (0.9, 8), (0.1, 9)]:
        step_both(*models, floats(4, 3), temperature, count=count)
    assert models[0].compiles == 2
