"""The head and its loss run as one op, in chunks, and equal eager mode; near misses are left alone."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.ir.context import Reason
from autopar.ops import head as kernels
from autopar.rewrites import head as rewrite
from tests.ranks import run_ranks
from tests.reference import LLAMA_PINS, assert_close, assert_trains_alike, llama, prepared, text_batch, whole

CLASSES = 11
PINS = {"head.weight": ("tp", None)}


@pytest.fixture
def small(monkeypatch):
    """Small heads count as large, and take several chunks of several blocks."""
    monkeypatch.setattr(rewrite, "FEWEST_LOGITS", 1)
    for module in (kernels, rewrite):
        monkeypatch.setattr(module, "chunk_length", lambda *_: 5)
    monkeypatch.setattr(kernels, "block_length", lambda *_: 2)


class Model(nn.Module):
    def __init__(self, loss, classes=CLASSES, width=3, bias=True):
        super().__init__()
        self.body, self.head, self.loss = nn.Linear(4, width), nn.Linear(width, classes, bias), loss

    def forward(self, x, labels):
        return self.loss(self.head, self.body(x).tanh(), labels)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def usual(head, x, labels):
    return entropy(head(x), labels)


def log_probs(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def preference(head, x, labels):
    return F.logsigmoid(torch.where(labels >= 0, log_probs(head(x), labels), 0).sum(1) + 9).mean()


def batch(samples=4, length=6, classes=CLASSES, seed=0):
    torch.manual_seed(seed)
    labels = torch.randint(classes, (samples, length))
    return torch.randn(samples, length, 4).double(), labels.masked_fill(torch.rand(samples, length) < 0.3, -100)


def build(loss=usual, **options):
    torch.manual_seed(0)
    return prepared(Model(loss, **options))


def fused(model):
    return [op.name.split(".")[1] for op in model.executable.graph.ops if "linear_log_prob" in op.name]


class Reversed(torch.autograd.Function):
    """Changes nothing but the gradient."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def read_twice(head, x, labels):
    logits = head(x)
    return entropy(logits, labels) + logits.logsumexp(-1).square().mean()


def penalty(head, x, labels):
    return torch.autograd.grad(usual(head, x, labels), x, create_graph=True)[0].square().sum()


def leaking(head, x, labels):
    """Tokens without a label get a gradient."""
    scores = Reversed.apply(log_probs(head(x), labels), torch.ones_like)
    return torch.where(labels >= 0, scores, 0).sum() + x.sum()


RISING = torch.linspace(0, 2, CLASSES).double()
MATCHES = {
    "mean": usual,
    "shifted logits": lambda head, x, y: entropy(head(x)[:, :-1].contiguous(), y[:, 1:]),
    "classes second": lambda head, x, y: F.cross_entropy(head(x)[:, ::2].transpose(1, 2), y[:, ::2]),
    "time first": lambda head, x, y: entropy(head(x).transpose(0, 1), y.t()),
    "last token": lambda head, x, y: entropy(head(x.repeat(1, 3, 1).unflatten(1, (6, 3)))[:, :, -1], y),
    "class weights": lambda head, x, y: entropy(head(x), y, weight=RISING),
    "a given count": lambda head, x, y: entropy(head(x), y, reduction="sum") / (y > 2).sum(),
    "means of samples": lambda head, x, y: (
        F.cross_entropy(head(x).mT, y, reduction="none").sum(1) / (y >= 0).sum(1)
    ).mean(),
    "a learnt scalar": lambda head, x, y: usual(head, x, y) * head.weight.std(),
    "by hand": lambda head, x, y: (log_probs(x @ head.weight.T + head.bias[None], y) * (y > 3)).mean(),
    "stored transposed": lambda head, x, y: entropy(x @ head.weight.sin().reshape(3, -1), y),
    "scaled": lambda head, x, y: entropy(head(x) / 0.3, y),
    "capped": lambda head, x, y: entropy((head(x) / 0.7).tanh() * 2, y),
    "large logits": lambda head, x, y: entropy(F.linear(x, head.weight, head.bias + 1e5), y),
    "masked classes": lambda head, x, y: entropy(
        F.linear(x, head.weight, head.bias.masked_fill(torch.arange(CLASSES) > 6, -torch.inf)), y.clamp(max=6)
    ),
    "checkpointed": lambda head, x, y: checkpoint(usual, head, x, y, use_reentrant=False),
    "two heads": lambda head, x, y: usual(head, x, y) + usual(head, x.sin(), y.flip(1)),
    "frozen, any loss": lambda head, x, y: preference(lambda x: F.linear(x, head.weight.detach()), x, y),
    "frozen, leaking": lambda head, x, y: leaking(lambda x: F.linear(x, head.weight.detach()), x, y),
    "the head alone": lambda head, x, y: usual(head, x.detach(), y),
}
NEAR_MISSES = {
    "another reader": read_twice,
    "a second derivative": penalty,
    "weights from the loss": preference,
    "weights from the model": lambda head, x, y: (log_probs(head(x), y) * x[..., 0]).sum(),
    "some classes": lambda head, x, y: entropy(head(x)[..., 1:], y.clamp(max=5)),
    "classes of tokens": lambda head, x, y: entropy(head(x).reshape(4, CLASSES, 6).mT, y),
    "a bias after the scale": lambda head, x, y: entropy(x @ head.weight.T * 2 + head.bias, y),
    "a bias for each token": lambda head, x, y: entropy(
        torch.addmm(x[..., :1].flatten(0, 1), x.flatten(0, 1), head.weight.T), y
    ),
    "another activation": lambda head, x, y: entropy(head(x).sigmoid(), y),
    "a scaled gradient": lambda head, x, y: entropy(Reversed.apply(head(x), lambda g: g * -2), y),
    "a reordered gradient": lambda head, x, y: entropy(
        Reversed.apply(head(x), lambda g: g.transpose(0, 1).reshape(g.shape)), y
    ),
    "samples as classes": lambda head, x, y: entropy(x @ x.flatten(0, 1).T, y),
}


@pytest.mark.parametrize("name", MATCHES | NEAR_MISSES)
def test_against_one_device(small, name):
    model, mesh = build((MATCHES | NEAR_MISSES)[name]), autopar.FakeMesh(dp=2, tp=3)
    model = assert_trains_alike(model, mesh, batch(), shardings=PINS, steps=1)
    assert bool(fused(model)) == (name in MATCHES)


@pytest.mark.parametrize("name", ["mean", "capped", "frozen, any loss"])
def test_on_one_rank(small, name):
    assert fused(assert_trains_alike(build(MATCHES[name]), autopar.FakeMesh(dp=1), batch(), steps=2))


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"dp": 2, "tp": 2}], ids=str)
def test_very_large_logits_are_made_again_where_the_weights_are_not_known(small, monkeypatch, sizes):
    monkeypatch.setattr(rewrite, "FEWEST_RECOMPUTED", 1)
    model = assert_trains_alike(build(preference), autopar.FakeMesh(**sizes), batch(), steps=1)
    assert fused(model) == ["linear_log_prob", "linear_log_prob_backward"]


def test_sharded_classes_take_three_small_all_reduces_and_may_leave_a_rank_empty(small):
    model, pins = build(classes=7), PINS | {"body.weight": (None, None)}
    model = assert_trains_alike(model, autopar.FakeMesh(tp=8), batch(classes=7), shardings=pins, steps=1)
    assert fused(model) and {each.kind for each in model.plan.collectives} == {"all_reduce"}
    assert sum(each.phase == "forward" and each.module == "head" for each in model.plan.collectives) == 3


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2}, {"zero": 3, "microbatches": 2, "recompute": True}),
        ({"pp": 2, "tp": 2}, {"schedule": "zb-v", "microbatches": 2, "shardings": LLAMA_PINS}),
    ],
    ids=str,
)
def test_a_language_model_with_tied_weights(small, sizes, options):
    model = llama(heads=2, tie_word_embeddings=True)
    inputs = text_batch(length=12) | {"num_items_in_batch": torch.tensor(17)}
    assert fused(assert_trains_alike(model, autopar.FakeMesh(**sizes), (), inputs, steps=1, tolerance=1e-5, **options))


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_of_each_op(small, monkeypatch, seed):
    chance = random.Random(seed)

    def at_random(context, axis, fixed=None):
        for value in context.graph.parameters.values():
            context.state.placements[axis][value.index] = chance.randrange(-1, len(context.factoring.factors(value)))
        for op, choices in zip(context.graph.ops, context.factoring.choices):
            context.choose(axis, op, chance.choice(choices), Reason("planner"))

    monkeypatch.setattr(autopar.completion, "complete_axis", at_random)
    monkeypatch.setattr(rewrite, "FEWEST_RECOMPUTED", 1)
    model, mesh = build([MATCHES["shifted logits"], preference][seed % 2]), autopar.FakeMesh(x=2, y=3)
    assert fused(assert_trains_alike(model, mesh, batch(5, 12), steps=1, microbatches=1 + seed // 4, search="none"))


def assert_same_step(reference, model, args, step=None):
    reference.zero_grad(), model.zero_grad()
    (expected := reference(*args)).backward()
    loss = (step or model.step)(*args)
    pairs = [(model.get_parameter(name).grad, each.grad) for name, each in reference.named_parameters()]
    for actual, wanted in [(loss, expected), *pairs]:
        torch.testing.assert_close(whole(actual), wanted, equal_nan=True)
    assert fused(model)


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"dp": 2, "tp": 2}], ids=str)
def test_odd_batches(small, sizes):
    reference, (x, labels) = build(), batch()
    model = autopar.compile(
        copy.deepcopy(reference), autopar.FakeMesh(**sizes), strategy=autopar.Strategy(microbatches=2)
    )
    for each in (torch.full_like(labels, -100), labels.abs() % CLASSES, labels.index_fill(0, torch.arange(3), -100)):
        assert_same_step(reference, model, (x, each))
    assert_same_step(reference, model, (x.masked_fill((labels < 0).unsqueeze(-1), torch.nan), labels))
    for wrong in (CLASSES, -1):
        with pytest.raises((RuntimeError, autopar.Error), match="out of bounds"):
            model.step(x, labels.masked_fill(labels == labels.max(), wrong))


@pytest.mark.parametrize("inputs", ["global", "local"])
def test_other_lengths_and_other_calls(small, inputs):
    reference = build(MATCHES["shifted logits"])
    mesh, strategy = autopar.FakeMesh(dp=2, tp=2), autopar.Strategy(inputs=inputs)
    model = autopar.compile(copy.deepcopy(reference), mesh, shardings=PINS, strategy=strategy)

    def through_autograd(*args):
        (loss := model(*args)).backward()
        return loss

    for samples, length in [(4, 6), (6, 9), (5, 4)]:
        assert_same_step(reference, model, batch(samples, length))
    assert_same_step(reference, model, batch(), through_autograd)
    assert_close(model.evaluate(*batch()), reference(*batch()).detach(), "loss", 1e-9)
    assert fused(model)


def test_short_first_batches_do_not_leave_long_ones_with_all_their_logits(monkeypatch):
    monkeypatch.setattr(rewrite, "FEWEST_LOGITS", 2 * 10 * CLASSES)
    monkeypatch.setattr(rewrite, "FEWEST_RECOMPUTED", 2 * 20 * CLASSES)
    reference = build()
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2))
    for length, compiles in [(5, 1), (6, 2), (19, 2), (20, 3), (7, 3), (50, 3)]:
        args = batch(length=length)
        assert_close(model.step(*args), reference(*args).detach(), "loss", 1e-9)
        assert (bool(fused(model)), model.compiles) == (length >= 20, compiles)


def with_lengths_of_their_own():
    rewrite.FEWEST_LOGITS = 1  # this process ends with the test
    reference, rank = build(MATCHES["shifted logits"]), torch.distributed.get_rank
    mesh, strategy = autopar.ProcessMesh(dp=2), autopar.Strategy(inputs="local")
    model = autopar.compile(copy.deepcopy(reference), mesh, strategy=strategy)
    (x, labels), lengths = batch(4, 9), (6, 9)
    labels[:2, lengths[0] :] = -100
    (expected := reference(x, labels)).backward()
    loss = model.step(*(each.chunk(2)[rank()][:, : lengths[rank()]] for each in (x, labels)))
    assert_close(loss, expected.detach(), "loss", 1e-9)
    for name, parameter in reference.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad, name, 1e-9)
    assert fused(model)


def test_real_ranks_with_lengths_of_their_own():
    run_ranks(with_lengths_of_their_own, 2)


def test_inductor_compiles_the_softmax(monkeypatch):
    monkeypatch.setattr(rewrite, "FEWEST_LOGITS", 1)
    reference, args = build(), batch()
    mesh, strategy = autopar.FakeMesh(dp=1), autopar.Strategy(backend="inductor")
    model = autopar.compile(copy.deepcopy(reference), mesh, strategy=strategy)
    with mock.patch.object(kernels, "_kernel", wraps=kernels._kernel) as kernel:
        assert_same_step(reference, model, args)
    assert kernel.call_args.args[1]


class Returning(Model):
    def forward(self, x):
        return self.head(self.body(x).tanh())


@pytest.mark.parametrize("first", [True, False])
def test_logits_that_are_asked_for_exist_on_the_heads_stage(small, first):
    """The plan knows the head as one op or as a matmul, and the other call's graph has the other."""
    torch.manual_seed(0)
    reference, (x, labels) = prepared(Returning(None)), (each.flatten(0, 1) for each in batch(16))
    strategy = autopar.Strategy(split_points=("head",), schedule="1f1b")
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(pp=2), strategy=strategy, loss_fn=entropy)
    entropy(reference(x), labels).backward()
    for asks in (first, not first):
        model.zero_grad()
        result = model.step(x, target=labels, return_output=asks)
        assert_close(model.head.weight.grad, reference.head.weight.grad, "gradient", 1e-9)
        assert bool(fused(model)) != asks
        context = model.executable.context
        assert context.stages_of(context.graph.parameters["head.weight"]) == (1,)
        if asks:
            assert_close(result[1], reference(x).detach(), "logits", 1e-9)


class Meter(TorchDispatchMode):
    """The largest tensor's elements, and the matmuls' multiplications."""

    elements = multiplications = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        return result


def test_a_large_head_computes_only_labelled_tokens_in_chunks():
    """Under the real limits."""
    reference, (x, labels) = build(classes=8192, width=8), batch(4, 512, 8192)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=1))
    assert_same_step(reference, model, (x, labels))
    with Meter() as meter:
        model.step(x, labels)
    assert meter.elements <= 512 * 8192
    assert meter.multiplications == pytest.approx(3 * 8 * 8192 * (labels >= 0).sum().item(), rel=0.01)
    chunk, memory = 512 * 8192 * 8, model.plan.cost.memory[0]
    assert chunk < memory.activations + memory.working < 1.1 * chunk


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"tp": 2}], ids=str)
def test_mixed_precision_is_as_exact_as_eager_mode(small, sizes):
    exact = build(lambda head, x, y: entropy(head(x).to(torch.promote_types(x.dtype, torch.float32)), y), classes=64)
    (x, labels), strategy = batch(8, 64, 64), autopar.Strategy(param_dtype=torch.bfloat16)
    half, model = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).float()
    model = autopar.compile(model, autopar.FakeMesh(**sizes), strategy=strategy)
    exact(x, labels).backward(), half(x.bfloat16(), labels).backward()
    torch.testing.assert_close(model.step(x.bfloat16(), labels), half(x.bfloat16(), labels), rtol=1e-4, atol=0)
    for name, parameter in exact.named_parameters():
        ours, eager = ((whole(each.get_parameter(name).grad) - parameter.grad).norm() for each in (model, half))
        assert ours < 2 * eager, name
    assert fused(model)


def test_heads_that_would_not_gain_are_left_alone():
    for width, classes, length in [(3, CLASSES, 6), (64, 1 << 14, 8)]:  # a small head; fewer tokens than the width
        model = autopar.compile(build(classes=classes, width=width), autopar.FakeMesh(dp=1))
        model.prepare(*batch(length=length))
        assert not fused(model)
