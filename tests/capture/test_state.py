"""A forward that touches Python state is right, or is refused by module and line."""

import functools
import itertools
import random
import types
from random import uniform

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import autopar
from tests.capture.toys import Around, Middle, assert_alike, assert_refused, batch, compiled, compiles

CALLS = 0
ONES = functools.partial(torch.ones, 4, dtype=torch.float64)


def stash(self, x):
    self.kept = x.tanh()
    return x + self.kept


def cleared_list(self, x):
    self.terms.clear()
    self.terms += [x.sin(), x.cos()]
    return sum(self.terms)


def lazy_cache(self, x):
    if self.table is None or self.length < len(x):
        self.length, self.table = len(x), torch.outer(torch.arange(len(x)).to(x), self.rates).cos()
    return x * self.table[: len(x)]


def lazy_buffer(self, x):
    if not hasattr(self, "mask"):
        self.register_buffer("mask", x.new_ones(4, 4).tril(), persistent=False)
    return x @ self.mask


def settles(self, x):
    if self.config.kind is None:
        self.config.kind = "double"
    return x * len(self.config.kind)


@functools.cache
def ramp(size):
    return torch.arange(size, dtype=torch.float64)


def reassigned_buffer(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return x - self.mean


def data_writes(self, x):
    self.mean.data.mul_(0.5)
    earlier = self.mean.data
    self.mean.data = earlier + x.mean(0)
    y = x.clone()
    y.data = x.sign()
    return y * self.mean.clone() + earlier


def constants(self, x):
    order = torch.arange(4).flip(0).tolist()
    scale = self.scale.item() + int(torch.ones_like(x).sum()) + torch.tensor([1.0, 2.0]).sum().item()
    return x[:, order] * scale if torch.equal(self.scale, self.scale) else x


def layer_drop(self, x):
    return x if torch.rand([]) < self.probability else x.tanh()


def hooked_activation(self, x):
    y = x.tanh()
    y.register_hook(lambda gradient: gradient * 3)
    y.retain_grad()
    return y


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def with_hooks():
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    layer.register_forward_hook(lambda module, args, output: output.sin())
    layer.register_full_backward_pre_hook(lambda module, given: (given[0] * 2,))
    layer.register_full_backward_hook(lambda module, made, given: (made[0].clamp(-0.01, 0.01),))
    return layer


def held_in_a_list():
    layer = nn.Linear(4, 4)
    layer.bias.scale = torch.tensor(3.0)
    return Middle(
        lambda self, x: x @ self.held[0] * getattr(self.layer.bias, "scale", 1), layer=layer, held=[layer.weight]
    )


def linear(change):
    torch.manual_seed(1)
    change(layer := nn.Linear(4, 4).double())
    return layer


def compiled_in_place(layer):
    layer.compile(backend="eager")


RIGHT = {
    "a stash read in the same call": lambda: Middle(stash),
    "a list cleared on each call": lambda: Middle(cleared_list, terms=[]),
    "a lazy cache": lambda: Middle(lazy_cache, {"rates": ONES()}, table=None, length=0),
    "a lazy buffer": lambda: Middle(lazy_buffer),
    "a config that settles": lambda: Middle(settles, config=types.SimpleNamespace(kind=None)),
    "a cached function": lambda: Middle(lambda self, x: x * ramp(4)),
    "a reassigned buffer": lambda: Middle(reassigned_buffer, {"mean": ONES()}),
    "writes through .data": lambda: Middle(data_writes, {"mean": ONES()}),
    "values of constants": lambda: Middle(constants, scale=torch.tensor(2.0)),
    "a write to what a plain tensor gave": lambda: Middle(lambda self, x: (self.w * 2).add_(x[0]) * x, w=ONES()),
    "eval() in forward": lambda: Middle(lambda self, x: self.drop.eval()(x), drop=nn.Dropout(0.5)),
    "to() in forward": lambda: Middle(lambda self, x: self.layer.to(x.dtype)(x), layer=nn.Linear(4, 4)),
    "no layer drop": lambda: Middle(layer_drop, probability=0.0),
    "a hook on an activation": lambda: Middle(hooked_activation),
    "an autograd.Function": lambda: Middle(lambda self, x: Reverse.apply(x)),
    "module hooks": with_hooks,
    "a hook on a parameter": lambda: linear(lambda layer: layer.weight.register_hook(lambda gradient: -gradient)),
    "a parameter held in a list": held_in_a_list,
    "weight_norm": lambda: linear(nn.utils.weight_norm),
    "spectral_norm": lambda: linear(nn.utils.spectral_norm),
    "parametrized weight_norm": lambda: linear(parametrizations.weight_norm),
    "parametrized spectral_norm": lambda: linear(parametrizations.spectral_norm),
    "parametrize": lambda: linear(lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh())),
    "pruning": lambda: linear(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "an LSTM": lambda: Middle(lambda self, x: self.cell(x[:, None])[0][:, 0], cell=nn.LSTM(4, 4, 2)),
    "torch.compile": lambda: torch.compile(nn.Linear(4, 4), backend="eager"),
    "Module.compile": lambda: linear(compiled_in_place),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", RIGHT)
def test_right(case):
    def build():
        torch.manual_seed(2)
        return Around(RIGHT[case]())

    assert compiles(assert_alike(build)) == 1


def carried(self, x):
    self.hidden = x.detach() if self.hidden is None else self.hidden + x.detach()
    return x + self.hidden


def previous(self, x):
    before, self.state["last"] = self.state["last"], x.detach().mean(0)
    return x + before


def counter(self, x):
    self.steps += 1
    return x * min(1, self.steps / 100)


def nested_counter(self, x):
    self.config.schedule["step"] += 1
    return x


def global_counter(self, x):
    global CALLS
    CALLS += 1
    return x


def log(self, x):
    self.history.append(x.mean())
    return x


def first_call_differs(self, x):
    first, self.first = self.first, False
    return x * 2 if first else x


def plain_tensor_write(self, x):
    self.count[0] += 1
    return x * self.count


def array_write(self, x):
    self.count += 1
    return x


def parameter_write(self, x):
    self.layer.weight.data.clamp_(-0.1, 0.1)
    return self.layer(x)


def new_parameter(self, x):
    self.layer = nn.Linear(4, 4, dtype=x.dtype)
    return self.layer(x)


def seeds(self, x):
    torch.manual_seed(0)
    return x


def inner_backward(self, x):
    x.sum().backward(retain_graph=True)
    return x


def may_raise(self, x):
    if x.sum() > 0:
        if self.strict:
            raise ValueError("positive")
        x = -x
    return x


def delay_line(self, x):
    self.line = [*self.line[1:], x.detach().mean(0)]
    return x + self.line[0]


def running_total(self, x):
    self.total += x.mean().item()
    return x


def late_eval(self, x):
    y = self.norm(x)
    self.norm.eval()
    return y


def shared_write(self, x):
    self.whole.add_(1)
    return x * self.part.sum()


def shared_buffers():
    whole = ONES()
    return Middle(shared_write, {"whole": whole, "part": whole[1:]})


REFUSED = {
    "a carried state": (lambda: Middle(carried, hidden=None), "'hidden' that the next call reads"),
    "a state in a dict": (lambda: Middle(previous, state={"last": ONES()}), "'state' that the next call reads"),
    "a counter": (lambda: Middle(counter, steps=0), "'steps' on every call"),
    "a nested counter": (
        lambda: Middle(nested_counter, config=types.SimpleNamespace(schedule={"step": 0})),
        "on every call",
    ),
    "a global counter": (lambda: Middle(global_counter), "'CALLS' on every call"),
    "a log": (lambda: Middle(log, history=[]), "'history' on every call"),
    "a first call": (lambda: Middle(first_call_differs, first=True), "'first' so that the second call"),
    "a plain tensor": (lambda: Middle(plain_tensor_write, count=ONES()), "'count'.*register_buffer"),
    "an array": (lambda: Middle(array_write, count=np.zeros(2)), "the array 'count'"),
    "a parameter": (lambda: Middle(parameter_write, layer=nn.Linear(4, 4)), "writes to the parameter"),
    "a new parameter": (lambda: Middle(new_parameter), "makes or replaces the parameters"),
    "random": (lambda: Middle(lambda self, x: x * random.random()), "Python's random"),
    "an imported draw": (lambda: Middle(lambda self, x: x * uniform(0, 1)), "Python's random"),
    "numpy": (lambda: Middle(lambda self, x: x * np.random.rand()), "numpy's random"),
    "a generator": (lambda: Middle(lambda self, x: x * self.rng.normal(), rng=np.random.default_rng(0)), "numpy's"),
    "an iterator": (lambda: Middle(lambda self, x: x * next(self.count), count=itertools.count()), "the iterator"),
    "a late eval()": (lambda: Middle(late_eval, norm=nn.BatchNorm1d(4)), "'training' so that the second call"),
    "a branch that may raise": (lambda: Middle(may_raise, strict=False), "torch.cond"),
    "a delay line": (lambda: Middle(delay_line, line=[ONES()] * 4), "'line' on every call"),
    "a running total": (lambda: Middle(running_total, total=0.0), "'total' on every call"),
    "a seed": (lambda: Middle(seeds), "seeds torch's generator"),
    "layer drop": (lambda: Middle(layer_drop, probability=0.1), "torch.cond"),
    "a branch on data": (lambda: Middle(lambda self, x: x if x.sum() > 0 else -x), "torch.cond"),
    "a branch on a buffer": (lambda: Middle(lambda self, x: x if self.on[0] else -x, {"on": ONES()}), "torch.cond"),
    "backward": (lambda: Middle(inner_backward), r"calls backward\(\)"),
    ".grad": (lambda: Middle(lambda self, x: x if self.f.bias.grad is None else -x, f=nn.Linear(1, 1)), r"\.grad"),
    "buffers that overlap": (shared_buffers, "shares its memory"),
    "the user's own error": (lambda: Middle(lambda self, x: stash(self, x) @ x), "Tracing failed"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    build, match = REFUSED[case]
    state = random.getstate()
    assert_refused(Around(build()), match, __file__)
    assert CALLS == 0 and random.getstate() == state


def test_a_tensor_left_for_the_training_loop_raises_when_it_is_used():
    model, seen = Around(Middle(stash, kept=0.0)), {}
    model.first.register_forward_hook(lambda module, args, output: seen.update(first=output.detach()))
    loss = compiled(model).step(batch())
    for use in (lambda: loss + model.middle.kept, lambda: seen["first"].mean(), lambda: torch.stack([seen["first"]])):
        with pytest.raises(autopar.Error, match="a compiled program keeps none"):
            use()


def test_a_stash_reaches_the_loss_function():
    model, reference = Around(Middle(stash)), Around(Middle(stash))
    loss = compiled(model, loss_fn=lambda output, target: output + model.middle.kept.mean()).step(batch())
    torch.testing.assert_close(loss, reference(batch()) + reference.middle.kept.mean())


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_that_logs_is_refused(register):
    model, history = Around(nn.Tanh()), []
    getattr(model.middle, register)(lambda module, _, values: history.append(values[0].norm()))
    with pytest.raises(autopar.Error, match=f"{__file__}:.* 'history' on every call"):
        compiled(model).step(batch())
    assert history == []


def test_a_cached_function_keeps_no_traced_tensor():
    ramp.cache_clear()
    compiled(Around(RIGHT["a cached function"]())).step(batch())
    assert ramp(4).tolist() == [0, 1, 2, 3]


def test_plain_state_that_one_call_sets_is_seen_by_the_next():
    def longest(self, x):
        self.longest = max(self.longest, len(x))
        return x / self.longest

    model, reference = compiled(Around(Middle(longest, longest=0))), Around(Middle(longest, longest=0))
    for rows in (4, 4, 8, 4, 6, 10, 4):
        torch.testing.assert_close(model.step(batch(rows=rows)), reference(batch(rows=rows)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpoint_is_drawn_once(reentrant):
    def gradient(function):
        model = compiled(Around(Middle(function, drop=nn.Dropout(0.5))))
        torch.manual_seed(3)
        model.step(batch())
        return model.first.weight.grad

    kept = gradient(lambda self, x: self.drop(x))
    torch.testing.assert_close(gradient(lambda self, x: checkpoint(self.drop, x, use_reentrant=reentrant)), kept)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is nn.functional.linear else result


class Tagged(torch.Tensor):
    """Redefines nothing."""


def test_tensor_subclasses():
    model = compiled(Around(nn.Tanh()))
    torch.testing.assert_close(float(model.step(batch().as_subclass(Tagged))), float(model.step(batch())))
    with pytest.raises(autopar.Error, match="'x' is a Doubling"):
        compiled(Around(nn.Tanh())).step(batch().as_subclass(Doubling))


class TwoInputs(Around):
    def forward(self, x, y, write):
        return super().forward(x.mul_(2) if write else x) * y.sum()


def test_inputs_that_share_memory():
    model, x = compiled(TwoInputs(nn.Tanh())), batch()
    torch.testing.assert_close(model.step(x, x, False), TwoInputs(nn.Tanh())(x, x, False))
    with pytest.raises(autopar.Error, match="memory"):
        model.step(x, x[1:], True)


class Stateful(Around):
    def forward(self, state):
        x = state.pop("x")
        if "hidden" in state:
            state["hidden"] = state["hidden"] + x
        return super().forward(x)


def test_a_forward_may_take_from_its_arguments_but_not_store_in_them():
    model = compiled(Stateful(nn.Tanh()))
    torch.testing.assert_close(model.step({"x": batch()}), Stateful(nn.Tanh())({"x": batch()}))
    with pytest.raises(autopar.Error, match=f"{__file__}:.* stores 'hidden' in its argument 'state'"):
        model.step({"x": batch(), "hidden": batch()})


def raises_if(self, x):
    if x.abs().max() > 100:
        raise ValueError(f"{x.max()} is too large")
    return x


def raises_unless(self, x):
    if (x < 100).all() and (x > -100).all():
        return x
    raise ValueError("too large")


def asserts(self, x):
    assert x.abs().sum() < 1000
    return x


@pytest.mark.parametrize("function", [raises_if, raises_unless, asserts])
def test_a_branch_that_only_raises_is_checked_on_every_step(function):
    model = assert_alike(lambda: Around(Middle(function)), steps=1)
    x = batch()
    x[-1] = 1e5
    with pytest.raises(autopar.Error, match=f"check in module 'middle' at {__file__}:"):
        model.step(x)
    assert compiles(model) == 1


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return nn.functional.dropout(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(nn.functional.dropout(x), x, gradient)


def test_a_recomputation_that_would_draw_other_masks_is_refused():
    model = autopar.compile(nn.Linear(4, 4), autopar.FakeMesh(dp=2), loss_fn=lambda y, _: OwnCheckpoint.apply(y).sum())
    with pytest.raises(autopar.Error, match=r"torch\.utils\.checkpoint"):
        model.step(torch.ones(2, 4))
