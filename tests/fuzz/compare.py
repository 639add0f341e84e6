"""Runs one training loop twice, in eager mode and compiled, and compares all that its caller could see."""

import dataclasses
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.capture.entry import ENTRY, Entry
from autopar.capture.provenance import traced_call
from autopar.capture.trees import unflatten
from autopar.ops.cache import cache_append
from autopar.passes.codegen import inductor
from autopar.runtime.cache import ShardedCache

TOLERANCE = 1e-8
_ROUNDING = 1e-13


class WrongResult(AssertionError):
    """The compiled model differs from eager mode."""


class UnfitProgram(Exception):
    """Eager mode fails on the program, or its results turn on rounding. So it says nothing about autopar."""


def assert_matches_eager(build, train, mesh, as_gpu=False, **options):
    """With `as_gpu`, the host may not read tensors for free.

    `train(model, run)` calls the methods of a `Run`. `options` go to `compile`, or to its `Strategy`.
    """
    fields = {name: options.pop(name) for name in list(options) if name in autopar.Strategy.model_fields}
    expected = _eager(build, train)
    # The runs of ops that would be fused are made and called, but not compiled: that takes seconds for each.
    with (
        torch.random.fork_rng(devices=[]),
        mock.patch.multiple(inductor, inductor_compile=_uncompiled, _STATIC_SHAPES=1 << 30, _KERNELS={}, COMPILABLE=()),
        # Small heads count as large, and take several chunks.
        mock.patch.multiple("autopar.rewrites.head", FEWEST_LOGITS=1, FEWEST_RECOMPUTED=1, chunk_length=lambda *_: 24),
        mock.patch.multiple("autopar.ops.head", chunk_length=lambda *_: 24, _PADDED=2),
        mock.patch("autopar.ops.host.HOST_DEVICES", set() if as_gpu else {"cpu"}),
        mock.patch("autopar.ops.masks._CALL_SCORES", 0),
    ):
        model = _seeded(build)
        compiled = autopar.compile(model, mesh, loss_fn=_loss, strategy=autopar.Strategy(**fields), **options)
        run = CompiledRun(compiled)
        train(model, run)
    for name, wanted in expected.items():
        if difference := _difference(run.seen.get(name), wanted):
            if isinstance(wanted, torch.Tensor) and _difference(_eager(build, train, _ROUNDING)[name], wanted):
                raise UnfitProgram("its results turn on rounding") from WrongResult(f"{name}: {difference}")
            raise WrongResult(f"{name}: {difference}")
    return compiled


def _uncompiled(module, examples):
    return module


def _seeded(build):
    torch.manual_seed(0)
    model = build()
    with torch.no_grad():
        for parameter in model.parameters():  # No gain or bias keeps its neutral value.
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def _eager(build, train, noise=0.0):
    try:
        with torch.random.fork_rng(devices=[]), python_control_flow(), warnings.catch_warnings(action="ignore"):
            run = EagerRun(_seeded(build), noise)
            train(run.model, run)
    except Exception as error:
        raise UnfitProgram("eager mode raises") from error
    if not all(x.isfinite().all() for x in run.seen.values() if isinstance(x, torch.Tensor)):
        raise UnfitProgram("its results are not finite")
    return run.seen


def _loss(output, target=None):
    return output["loss"] if isinstance(output, dict) else output[0]


@contextmanager
def python_control_flow():
    """torch's own `cond` and `while_loop` go through Dynamo, which takes a second for each."""

    def cond(predicate, if_true, if_false, operands):
        return (if_true if predicate else if_false)(*operands)

    def while_loop(predicate, body, carried):
        while predicate(*carried):
            carried = body(*carried)
        return carried

    originals = torch.cond, torch.while_loop
    torch.cond, torch.while_loop = cond, while_loop
    try:
        yield
    finally:
        torch.cond, torch.while_loop = originals


class Run:
    """The calls of a training loop. `seen` gets a copy of everything that each returns or may have changed."""

    def __init__(self, model):
        self.model, self.seen, self.calls = model, {}, 0

    def step(self, args, kwargs):
        self._note(args, kwargs, loss=self._train(args, kwargs, return_output=False))

    def step_with_output(self, args, kwargs):
        loss, output = self._train(args, kwargs, return_output=True)
        self._note(args, kwargs, loss=loss, output=output)

    def evaluate(self, args, kwargs):
        loss, output = self._evaluate(args, kwargs)
        self._note(args, kwargs, loss=loss, output=output)

    def decode(self, args, kwargs):
        """As `generate` calls a model, twice over. The loss passes through the key-value cache."""
        for output in self._decode(args, kwargs):
            self._note(args, kwargs, output=output)

    def backward(self, args, kwargs):
        output = self._forward(args, kwargs)
        _loss(output).backward()
        self._note(args, kwargs, output=output)

    @torch.no_grad()
    def update(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.sub_(0.05 * parameter.grad.tanh())
                parameter.grad = None

    def _forward(self, args, kwargs):
        return self.model(*args, **kwargs)

    def _note(self, args, kwargs, **results):
        arguments = dict(_leaves("arguments", [args, kwargs]))
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        parameters = dict(sorted(self.model.named_parameters()))
        found = {
            **dict(_leaves("result", results)),
            **arguments,
            **{f"the memory around {name}": x._base for name, x in tensors.items()},
            **{f"the gradient of {name}": x.grad for name, x in (tensors | parameters).items() if x.is_leaf},
            **parameters,
            **dict(self.model.named_buffers()),
        }
        for name, x in found.items():
            self.seen[f"call {self.calls}, {name}"] = x.detach().clone() if isinstance(x, torch.Tensor) else x
        self.calls += 1


class CompiledRun(Run):
    def _train(self, args, kwargs, return_output):
        return self.model.step(*args, return_output=return_output, **kwargs)

    def _evaluate(self, args, kwargs):
        return self.model.evaluate(*args, return_output=True, **kwargs)

    def _decode(self, args, kwargs):
        from autopar.frontend.generation.ranks import GENERATING, ranks_of  # imports transformers, which takes seconds

        launcher = self.model._launcher
        ranks, dispatcher = ranks_of(launcher), launcher.dispatcher
        cache = ShardedCache(ranks.mesh, ranks.run)
        for _ in range(2):
            call = dispatcher.open("generate", dispatcher.arguments(args, kwargs | {ENTRY: _Caching()}), GENERATING)
            ranks.connect(call)
            with torch.no_grad():
                outputs = ranks.forward(call, cache)
            tensors = {name: x.clone() for (kind, name), x in outputs.items() if kind == "output"}
            launcher.write_back(call, outputs)
            yield unflatten(call.bound.executable.captured.template, tensors)
        ranks.release()


@dataclasses.dataclass(frozen=True)
class _Caching(Entry):
    def call(self, model, args, kwargs):
        output = traced_call(model, *args, **kwargs)
        loss = _loss(output).reshape(1, 1, 1)
        if torch.is_grad_enabled():  # the trace that a first call is planned from
            return (output, loss), {}
        cached = cache_append(loss, "loss", 1)
        return (output, cached), {"loss": cached}


class EagerRun(Run):
    """`noise` disturbs the result of each op by about that share, as another order of summation would."""

    def __init__(self, model, noise):
        super().__init__(model)
        self.noise = noise

    def _forward(self, args, kwargs):
        if not self.noise:
            return super()._forward(args, kwargs)
        with _Disturbed(self.noise):
            return super()._forward(args, kwargs)

    def _train(self, args, kwargs, return_output):
        output = self._forward(args, kwargs)
        _loss(output).backward()
        return (_loss(output), output) if return_output else _loss(output)

    @torch.no_grad()
    def _evaluate(self, args, kwargs):
        output = self._forward(args, kwargs)
        return _loss(output), output

    def _decode(self, args, kwargs):
        for _ in range(2):
            loss, output = self._evaluate(args, kwargs)
            yield output, loss.reshape(1, 1, 1)


class _Disturbed(TorchDispatchMode):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.generator = noise, torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sums = torch.Tag.reduction in op.tags or op.overloadpacket.__name__.endswith(("mm", "mv", "cumsum", "softmax"))
        if sums and isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            result += self.noise * torch.randn(result.shape, dtype=result.dtype, generator=self.generator)
        return result


def _leaves(path, tree):
    """With each container's type and the order of its keys. autopar's own flattening is under test, so is not used."""
    if dataclasses.is_dataclass(tree):
        items = vars(tree)
    elif isinstance(tree, Mapping | list | tuple | deque):
        items = tree if isinstance(tree, Mapping) else dict(enumerate(tree))
    else:
        yield path, repr(tree) if callable(tree) else tree
        return
    yield path, (type(tree).__name__, list(items))
    for key, item in items.items():
        yield from _leaves(f"{path}[{key!r}]", item)


def _difference(found, wanted):
    if not isinstance(wanted, torch.Tensor) or not isinstance(found, torch.Tensor):
        return None if type(found) is type(wanted) and found == wanted else f"{found} in place of {wanted}"
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"{found.dtype} {list(found.shape)} in place of {wanted.dtype} {list(wanted.shape)}"
    if torch.equal(found, wanted):
        return None
    error, scale = (found.double() - wanted.double()).abs().max(), wanted.double().abs().max()
    return None if error <= TOLERANCE * (1 + scale) else f"off by {error:.3g}, where the largest value is {scale:.3g}"
