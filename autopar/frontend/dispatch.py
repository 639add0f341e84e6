"""Finds the executable for a call, compiling one if there is none, with all ranks in agreement.

Programs are keyed on everything that a trace freezes. Calls that differ in sizes alone are one `ShapeVariants`.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.capture import capture
from autopar.capture.guards.checks import Guards
from autopar.capture.request import Request
from autopar.compiler import Compiler
from autopar.completion import batch_dims
from autopar.distributed.agreement import Exchange, digest
from autopar.distributed.peers import peers
from autopar.errors import Error, ExecutionError, PlanError
from autopar.frontend.announcement import announce, check_shared_inputs
from autopar.frontend.arguments import ArgumentReader, CallArguments, Mode
from autopar.frontend.batch_split import BatchSplit, data_ranks, split_batch
from autopar.frontend.compile_log import LOG, Circumstances, CompileLog
from autopar.frontend.input_strides import StridePattern, example_input
from autopar.frontend.interrupts import interruptible
from autopar.frontend.numbers import may_be_tensor, numbers_in
from autopar.frontend.sample_order import check_sample_order
from autopar.frontend.shape_variants import Bound, ShapeVariants
from autopar.ir.mesh import FakeMesh
from autopar.runtime.anomalies import detecting_anomalies
from autopar.runtime.executable import Executable
from autopar.runtime.per_rank import Joint

_REMEMBERED = 64
_SIMPLIFIED = (0, 1, 2)  # Ops on these numbers may be traced as simpler ones.


class BoundCall(NamedTuple):
    """A call that is ready to run."""

    arguments: CallArguments
    bound: Bound
    batch_split: BatchSplit
    seed: int  # this process's draw
    exchange: Exchange | None  # on real ranks; it may still be on its way
    joints: Mapping[int, Joint] = {}  # with inputs="per_rank", for each rank of this process
    detects_anomalies: bool = False


class Dispatcher:
    """Keeps a model's programs, and turns each call into a `BoundCall`."""

    def __init__(
        self, compiler: Compiler, loss_fn: Callable[..., Tensor] | None, metrics: Mapping[str, Callable[..., Tensor]]
    ) -> None:
        self.compiler, self.loss_fn, self.metrics = compiler, loss_fn, metrics
        module = compiler.module
        self.arguments = ArgumentReader(module, loss_fn is not None, bool(metrics), bool(compiler.strategy.param_dtype))
        self._modules = [*module.modules(), *(loss_fn.modules() if isinstance(loss_fn, torch.nn.Module) else ())]
        self._guards = Guards(module)
        self._log = CompileLog(compiler, self._guards)
        self._variants: dict[Hashable, ShapeVariants] = {}
        self._varied: dict[Hashable, list[BatchSplit]] = {}
        self._numbers: dict[str, Any] = {}  # each numeric argument's value at the latest compile
        self._strides: dict[Hashable, dict[str, StridePattern]] = {}  # of the global batch, by the ranks' checksums
        self.real = not isinstance(compiler.mesh, FakeMesh)
        ranks = data_ranks(compiler.mesh) if self.real else [0]
        self.data_rank, self.data_size = ranks[peers().rank if self.real else 0], max(ranks) + 1
        self.local = compiler.strategy.inputs == "local" and self.data_size > 1
        self.leaders = [ranks.index(index) for index in range(self.data_size)]  # each data rank's first process
        self.rank = peers().rank if self.real else compiler.mesh.process_ids[0]
        self.seed_rank = 0  # whose draw seeds this rank's random ops
        self._alike = [self.leaders[index] for index in ranks] if self.local else None

    def open(
        self, what: str, arguments: CallArguments, mode: Mode, factors: Sequence[Tensor] = (), checked: bool = False
    ) -> BoundCall:
        """`what` is the user's name for the call, and `factors` are the cotangents or the loss's scale.

        With `checked`, it is already decided which numbers are passed as tensors.
        """
        tensors = arguments.tensors
        key: Hashable = (
            mode,
            arguments.template,
            arguments.positional,
            types := arguments.types(),
            state := self.state(),
        )
        variants = self._variants.get(key)
        if variants and not variants.serves(self.compiler.module, arguments.order, arguments.in_callers_order()):
            variants = self._variants.get(key := (key, arguments.order))
        variants = variants or ShapeVariants(self._varied.setdefault(types, []), self.data_rank)
        draws = what not in ("prepare", "backward")
        seed = _draw() if draws and variants.random else 0
        exchange = self._announce(what, arguments, mode, factors, variants.digest, seed)
        sizes, strides = self._passed_sizes(arguments, exchange)
        passed = sizes, *strides.items()
        if found := variants.bound.get(passed):
            bound, batch_split = found
        else:
            batch_split = replace(self._split_batch(tensors, sizes), strides=strides)
            if self._outgrows_plan(what, batch_split):
                return self._plan_again(exchange, partial(self.open, what, arguments, mode, factors))
            bound = variants.find(passed, batch_split)  # type: ignore[assignment]
        if self.local and exchange and len(batch_split.dims) < len(tensors):
            check_shared_inputs(tensors, batch_split, exchange)
        if bound is None:
            if exchange:
                exchange.check()
            if what != "backward" and not checked:
                lifted = self._lift(arguments, mode, batch_split)
                if set(lifted) != numbers_in(arguments.named).keys() & tensors.keys():
                    return self.open(what, arguments.with_lifted(lifted), mode, factors, checked=True)
            drawn = variants.random
            now = Circumstances(mode, (arguments.template, arguments.positional), types, *state, arguments.named)
            with self._log.compiling(what, now, variants, batch_split, self.rank):
                self._compile(variants, self._request(arguments, mode, batch_split), batch_split, arguments.order)
            if key not in self._variants and len(self._variants) == _REMEMBERED:
                del self._variants[next(iter(self._variants))]
            self._variants[key], bound = variants, variants.find(passed, batch_split)
            if draws and variants.random and not drawn:
                seed = _draw()
                exchange = self._announce(what, arguments, mode, factors, variants.digest, seed)
        if bound.executable.written_inputs:
            arguments = arguments.without_repeats()
        return BoundCall(arguments, bound, batch_split, seed, exchange, detects_anomalies=detecting_anomalies())

    def state(self) -> tuple[Hashable, Hashable, int]:
        """What a trace freezes besides the call's arguments."""
        weights = self.compiler.weights
        autocast = torch.is_autocast_enabled(weights.device.type) and torch.get_autocast_dtype(weights.device.type)
        return weights.signature(), autocast, self._guards.fingerprint()

    def expect(self, arguments: CallArguments, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Says that such calls will also come with these shapes, so that their first program is not for one alone."""
        if not (varied := self._varied.setdefault(arguments.types(), [])):
            varied.append(BatchSplit((shapes,), {}))

    def confirm_repeat(self, call: BoundCall, mode: Mode) -> BoundCall:
        """For a call of `generate` that has found its program without `open`: all ranks must make the same."""
        if not self.real or peers().size == 1:
            return call
        exchange = self._announce("generate", call.arguments, mode, (), call.bound.executable.digest, 0)
        return call._replace(exchange=exchange)

    def _announce(
        self, what: str, arguments: CallArguments, mode: Mode, factors: Sequence[Tensor], programs: int, seed: int
    ) -> Exchange | None:
        if not self.real:
            return None
        training = self.compiler.module.training
        if self.local:  # Strides may differ, as sizes may. Their checksum travels as the first size.
            carrier = torch.empty(digest(arguments.strides), device="meta")
            arguments = arguments._replace(tensors={"": carrier} | arguments.tensors)
        elif arguments.strides:
            flags = {f"{name}.stride()": digest(pattern) for name, pattern in arguments.strides.items()}
            arguments = arguments._replace(named=arguments.named | flags)
        return announce(what, arguments, mode, training, factors, programs, seed, self._alike)

    def confirm(self, call: BoundCall, mode: Mode, cotangents: Sequence[Tensor]) -> BoundCall:
        """Before the backward pass of an earlier call: all ranks must have come for that one."""
        exchange = self._announce("backward", call.arguments, mode, cotangents, call.bound.executable.digest, 0)
        if exchange:
            exchange.sizes()
        return call._replace(exchange=exchange, detects_anomalies=detecting_anomalies())

    def _passed_sizes(
        self, arguments: CallArguments, exchange: Exchange | None
    ) -> tuple[tuple[tuple[int, ...], ...], dict[str, StridePattern]]:
        """Each data rank's sizes, end to end, and the strides of the global batch."""
        mine = tuple([size for tensor in arguments.tensors.values() for size in tensor.shape])
        if not (self.local and exchange):
            return (mine,), arguments.strides
        sizes = exchange.sizes()
        checksums = tuple([each[0] for each in sizes])
        if checksums not in self._strides:
            # A part with one sample, or a slice that takes everything, is contiguous by chance. The others decide.
            parts = peers().objects(arguments.strides)
            self._strides[checksums] = {name: pattern for part in parts for name, pattern in part.items()}
        return tuple([tuple(sizes[leader][1 : 1 + len(mine)]) for leader in self.leaders]), self._strides[checksums]

    def _split_batch(self, tensors: Mapping[str, Tensor], passed: Sequence[Sequence[int]]) -> BatchSplit:
        given = self.compiler.pins.batch_dims
        shapes = [
            {name: tuple(itertools.islice(sizes, tensor.ndim)) for name, tensor in tensors.items()}
            for sizes in map(iter, passed)
        ]
        return split_batch(shapes, given) if self.local else BatchSplit(tuple(shapes), batch_dims(shapes[0], given))

    def _lift(self, arguments: CallArguments, mode: Mode, batch_split: BatchSplit) -> list[str]:
        """The numbers to pass as tensors. Each new program is checked, as it may take another path through Python."""
        numbers, module = numbers_in(arguments.named), self.compiler.module
        changing = [n for n, x in numbers.items() if self.arguments.lifted.get(n, self._numbers.get(n, x) != x)]
        self._numbers |= numbers
        if not changing:
            return []
        try:
            plain = capture(module, self._request(arguments.with_lifted([]), mode, batch_split))
        except Error:  # The compile raises it again, on all ranks.
            return []
        for name in changing:
            request = self._request(arguments.with_lifted([name]), mode, batch_split)
            self.arguments.lifted[name] = may_be_tensor(module, plain, request, name, numbers[name])
            if not self.arguments.lifted[name] and numbers[name] in _SIMPLIFIED:
                del self.arguments.lifted[name]  # The next value is tried again.
        return [name for name in changing if self.arguments.lifted.get(name)]

    def _outgrows_plan(self, what: str, batch_split: BatchSplit) -> bool:
        """Not in a backward pass, nor in `generate`, whose cache lies as the plan has it."""
        larger = batch_split.samples > (self.data_size if self.local else 1)
        return self.compiler.provisional and larger and what not in ("backward", "generate")

    def _plan_again(self, exchange: Exchange | None, open_again: Callable[[], BoundCall]) -> BoundCall:
        """A plan for one sample has no batch to split, so the first larger batch gets a new one."""
        if exchange:
            exchange.check()
        compiler, weights = self.compiler, self.compiler.weights
        before = compiler.plan, weights.storage, self._variants
        compiler.plan, weights.storage, self._variants, compiler.provisional = None, {}, {}, False
        try:
            with self._log.because("the plan was for a batch of one sample, and is made again"):
                return open_again()
        except BaseException as error:
            if compiler.plan is not None:
                raise
            compiler.plan, weights.storage, self._variants = before
            if not isinstance(error, PlanError):  # The batch was at fault, or the user has interrupted.
                compiler.provisional = True
                raise
            LOG.warning("autopar keeps the plan that it made for a batch of one sample. %s", error)
        return open_again()

    @interruptible
    def _compile(
        self, variants: ShapeVariants, request: Request, batch_split: BatchSplit, order: tuple[str, ...]
    ) -> None:
        """Compiles a program. If that fails on one rank, or gives another program there, all ranks raise."""
        compiler, weights = self.compiler, self.compiler.weights
        before = compiler.plan, weights.storage, compiler.compiles
        request = replace(request, guards=self._guards)
        weights.refresh()
        try:
            executable, request = self._agreed_program(variants, request, batch_split)
        except BaseException:
            compiler.plan, weights.storage, compiler.compiles = before
            raise
        weights.arrange()
        if before[0] is None:
            compiler.provisional = batch_split.samples <= (self.data_size if self.local else 1)
        variants.add(executable, request, batch_split, order)
        variants.digest = digest(variants.digest, executable.digest) if self.real else 0

    def _agreed_program(
        self, variants: ShapeVariants, request: Request, batch_split: BatchSplit
    ) -> tuple[Executable, Request]:
        compiler, planned = self.compiler, bool(self.compiler.weights.storage)
        try:
            executable, request = variants.compile(compiler, request, batch_split, self.rank)
            check_sample_order(executable.context)
        except Exception as error:
            if self.real:
                peers().objects((str(error) if isinstance(error, Error) else repr(error), None, None))
            raise
        if self.real:
            assert compiler.plan is not None
            _check_compiled(peers().objects((None, executable.digest, "" if planned else compiler.plan.digest())))
        return executable, request

    def as_now(self, arguments: CallArguments) -> Callable[[Mode, Sequence[Tensor]], BoundCall]:
        """Returns a function that opens the call again in the backward pass, under the present flags."""
        device = self.compiler.weights.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        training, state = [module.training for module in self._modules], self._guards.fingerprint()

        def reopen(mode: Mode, cotangents: Sequence[Tensor]) -> BoundCall:
            current = [module.training for module in self._modules]
            try:
                self._set_training(training)
                if self._guards.fingerprint() != state:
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

    def _request(self, arguments: CallArguments, mode: Mode, batch_split: BatchSplit) -> Request:
        inputs = {
            name: example_input(x, batch_split.longest.get(name, x.shape), batch_split.strides.get(name, ()))
            for name, x in arguments.tensors.items()
        }
        template, compiler = arguments.in_callers_order(), self.compiler
        options = self.loss_fn, self.metrics, compiler.strategy.param_dtype
        return Request(template, arguments.positional, inputs, compiler.weights.device, *mode, *options)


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
