"""Finds the executable for a call, compiling one if there is none, with all ranks in agreement.

Programs are keyed on everything that a trace freezes. Calls that differ in sizes alone are one `Family`.
"""

import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.capture.request import TARGET, Key, Request
from autopar.capture.trees import Template, flatten
from autopar.capture.watch import Watch
from autopar.completion import batch_dims
from autopar.errors import Error, ExecutionError
from autopar.ir.mesh import FakeMesh
from autopar.runtime.agreement import Exchange, digest
from autopar.runtime.announcement import announce, check_whole_inputs
from autopar.runtime.compiler import Compiler
from autopar.runtime.families import Bound, Family
from autopar.runtime.feeding import Deal, data_ranks, deal, row_dims
from autopar.runtime.numbers import as_tensors, may_be_tensors, numbers_in
from autopar.runtime.peers import peers

__all__ = ["Arguments", "Bound", "Call", "Dispatcher", "Mode"]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_REMEMBERED = 64


class Arguments(NamedTuple):
    tensors: dict[str, Tensor]
    template: Template
    positional: tuple[str, ...]
    named: dict[str, Any]  # as they were passed


class Mode(NamedTuple):
    """What is asked of a call."""

    loss: bool
    output: bool
    differentiate: tuple[Key, ...] | None
    grad_enabled: bool


class Call(NamedTuple):
    """A call that is ready to run."""

    arguments: Arguments
    bound: Bound
    deal: Deal
    seed: int  # this process's draw
    exchange: Exchange | None  # on real ranks; it may still be on its way


class Dispatcher:
    def __init__(
        self, compiler: Compiler, loss_fn: Callable[..., Tensor] | None, metrics: Mapping[str, Callable[..., Tensor]]
    ) -> None:
        self.compiler, self.loss_fn, self.metrics = compiler, loss_fn, metrics
        module = compiler.module
        parameters = inspect.signature(module.forward).parameters.values()
        self._defaults = {p.name: p.default for p in parameters if p.kind in _POSITIONAL}
        self._names = [f"{name}_" if name == TARGET else name for name in self._defaults]
        self._modules = [*module.modules(), *(loss_fn.modules() if isinstance(loss_fn, torch.nn.Module) else ())]
        self._watch = Watch(module)
        self._families: dict[Hashable, Family] = {}
        self._varied: dict[Hashable, list[Deal]] = {}
        self._numbers: dict[str, Any] = {}  # each numeric argument's value at the latest compile
        self._lifted: dict[str, bool] = {}  # for those that have changed, whether they are passed as tensors
        self.real = not isinstance(compiler.mesh, FakeMesh)
        ranks = data_ranks(compiler.mesh) if self.real else [0]
        self.data_rank, self.data_size = ranks[peers().rank if self.real else 0], max(ranks) + 1
        self.local = compiler.strategy.inputs == "local" and self.data_size > 1
        self.leaders = [ranks.index(index) for index in range(self.data_size)]  # each data rank's first process
        self._alike = [self.leaders[index] for index in ranks] if self.local else None

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any = None) -> Arguments:
        if target is not None and self.loss_fn is None:
            args, kwargs = self._with_target(args, kwargs, target)
        names = (*self._names[: len(args)], *(f"arg{index}" for index in range(len(self._names), len(args))))
        named = dict(zip(names, args)) | dict(sorted(kwargs.items()))
        if len(named) < len(args) + len(kwargs):
            raise ExecutionError(f"{min(kwargs.keys() & names)!r} was passed both by position and by name. Drop one.")
        if target is not None and (self.loss_fn or self.metrics):
            named[TARGET] = target
        return self._flattened(named, names)

    def _with_target(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> tuple[Any, Any]:
        """Without a loss_fn, `target=` is for a forward that has an argument of that name."""
        rest = list(self._defaults)[len(args) :]
        if TARGET not in rest:
            if self.metrics:
                return args, kwargs
            raise ExecutionError("target= is for loss_fn and metrics, but there are none. Compile with loss_fn=.")
        kwargs = dict(kwargs)
        between = [kwargs.pop(name, self._defaults[name]) for name in rest[: rest.index(TARGET)]]
        return (*args, *between, target), kwargs

    def _flattened(self, named: dict[str, Any], positional: tuple[str, ...]) -> Arguments:
        lifted = [name for name, is_tensor in self._lifted.items() if is_tensor]
        return Arguments(*flatten(as_tensors(named, lifted) if lifted else named), positional, named)

    def open(self, what: str, arguments: Arguments, mode: Mode, factors: Sequence[Tensor] = ()) -> Call:
        """`what` is the user's name for the call, and `factors` are the cotangents or the loss's scale."""
        weights, tensors = self.compiler.weights, arguments.tensors
        device = weights.device.type
        key = (
            mode,
            arguments.template,
            arguments.positional,
            types := tuple([(name, x.dtype, x.ndim, x.requires_grad) for name, x in tensors.items()]),
            weights.signature(),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            self._watch.fingerprint(),
        )
        family = self._families.get(key) or Family(self._varied.setdefault(types, []), self.data_rank)
        draws = what not in ("prepare", "backward")
        seed = _draw() if draws and family.random else 0
        exchange = self._announce(what, arguments, mode, factors, family.digest, seed)
        brought = self._brought(arguments, exchange)
        if found := family.bound.get(brought):
            bound, dealt = found
        else:
            dealt = self._deal(tensors, brought)
            bound = family.find(brought, dealt)  # type: ignore[assignment]
        if self.local and exchange and len(dealt.dims) < len(tensors):
            check_whole_inputs(tensors, dealt, exchange)
        if bound is None:
            if exchange:
                exchange.check()
            request = self._request(arguments, mode, dealt)
            if not family.executables and what != "backward" and self._lift(arguments, request):
                return self.open(what, self._flattened(arguments.named, arguments.positional), mode, factors)
            drawn = family.random
            self._compile(family, request, dealt)
            if key not in self._families and len(self._families) == _REMEMBERED:
                del self._families[next(iter(self._families))]
            self._families[key], bound = family, family.find(brought, dealt)
            if draws and family.random and not drawn:
                seed = _draw()
                exchange = self._announce(what, arguments, mode, factors, family.digest, seed)
        return Call(arguments, bound, dealt, seed, exchange)

    def _announce(
        self, what: str, arguments: Arguments, mode: Mode, factors: Sequence[Tensor], programs: int, seed: int
    ) -> Exchange | None:
        if not self.real:
            return None
        training = self.compiler.module.training
        return announce(what, arguments, mode, training, factors, programs, seed, self._alike)

    def confirm(self, call: Call, mode: Mode, cotangents: Sequence[Tensor]) -> Exchange | None:
        """Before the backward pass of an earlier call: all ranks must have come for that one."""
        exchange = self._announce("backward", call.arguments, mode, cotangents, call.bound.executable.digest, 0)
        if exchange:
            exchange.sizes()
        return exchange

    def _brought(self, arguments: Arguments, exchange: Exchange | None) -> tuple[tuple[int, ...], ...]:
        """Each data rank's sizes, end to end."""
        mine = tuple([size for tensor in arguments.tensors.values() for size in tensor.shape])
        if not (self.local and exchange):
            return (mine,)
        sizes = exchange.sizes()
        return tuple([tuple(sizes[leader][: len(mine)]) for leader in self.leaders])

    def _deal(self, tensors: Mapping[str, Tensor], brought: Sequence[Sequence[int]]) -> Deal:
        given = self.compiler.pins.batch_dims
        shapes = [
            {name: tuple(itertools.islice(sizes, tensor.ndim)) for name, tensor in tensors.items()}
            for sizes in map(iter, brought)
        ]
        if self.local:
            return deal(shapes, row_dims(tensors, given), given)
        return Deal(tuple(shapes), batch_dims(shapes[0], given))

    def _lift(self, arguments: Arguments, request: Request) -> bool:
        """Decides which of the numbers that have changed are passed as tensors. Says whether that is news."""
        numbers, before = numbers_in(arguments.named), dict(self._lifted)
        changing = [n for n, x in numbers.items() if self._lifted.get(n, self._numbers.get(n, x) != x)]
        self._numbers |= numbers
        for name in changing:
            self._lifted[name] = may_be_tensors(self.compiler.module, request, arguments.named, [name])
        return any(self._lifted[name] != before.get(name, False) for name in changing)

    def _compile(self, family: Family, request: Request, dealt: Deal) -> None:
        """If it fails on one rank, or gives another program there, all ranks raise."""
        compiler, weights = self.compiler, self.compiler.weights
        before = compiler.plan, weights.storage, compiler.compiles
        rank = peers().rank if self.real else compiler.mesh.process_ids[0]
        weights.refresh()
        try:
            try:
                executable = family.compile(
                    compiler,
                    replace(request, watch=self._watch),
                    dealt,
                    lambda b: b.executable.for_rank(rank).sized(b.grid),
                )
            except Exception as error:
                if self.real:
                    peers().objects((str(error) if isinstance(error, Error) else repr(error), None, None))
                raise
            if self.real:
                assert compiler.plan is not None
                _check_compiled(
                    peers().objects((None, executable.digest, compiler.plan.digest() if not before[1] else ""))
                )
        except BaseException:
            compiler.plan, weights.storage, compiler.compiles = before
            raise
        weights.arrange()
        family.add(executable, dealt)
        family.digest = digest(family.digest, executable.digest) if self.real else 0

    def as_now(self, arguments: Arguments) -> Callable[[Mode, Sequence[Tensor]], Call]:
        """A way to open later, in the backward pass, under the autocast and training flags that hold now."""
        device = self.compiler.weights.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        training, state = [module.training for module in self._modules], self._watch.fingerprint()

        def reopen(mode: Mode, cotangents: Sequence[Tensor]) -> Call:
            current = [module.training for module in self._modules]
            try:
                self._set_training(training)
                if self._watch.fingerprint() != state:
                    raise ExecutionError(
                        "A module's attribute changed between a forward and its backward. Set it after."
                    )
                with autocast:
                    return self.open("backward", arguments, mode, cotangents)
            finally:
                self._set_training(current)

        return reopen

    def _set_training(self, flags: list[bool]) -> None:
        for module, flag in zip(self._modules, flags):
            module.training = flag

    def _request(self, arguments: Arguments, mode: Mode, dealt: Deal) -> Request:
        inputs = {
            name: torch.empty(dealt.longest[name], dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
            for name, x in arguments.tensors.items()
        }
        request = Request(arguments.template, arguments.positional, inputs, self.compiler.weights.device, *mode)
        return replace(
            request, loss_fn=self.loss_fn, metrics=self.metrics, param_dtype=self.compiler.strategy.param_dtype
        )


def _draw() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def _check_compiled(outcomes: Sequence[tuple[str | None, int | None, str | None]]) -> None:
    for rank, (error, _, _) in enumerate(outcomes):
        if error is not None:
            raise ExecutionError(f"Rank {rank} failed to compile the model: {error}")
    for rank, (_, program, plan) in enumerate(outcomes):
        if (program, plan) != outcomes[0][1:]:
            raise ExecutionError(
                f"Ranks 0 and {rank} made different {'programs' if plan == outcomes[0][2] else 'plans'} of one call. "
                "The model's attributes, constants and frozen parameters, autocast, the arguments that are no tensors "
                "and the options of compile must be the same on all ranks."
            )
