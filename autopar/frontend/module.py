"""The compiled model."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, fx, nn

from autopar.capture.derivatives import is_transformed
from autopar.capture.refusals import check_unshared
from autopar.capture.request import LOSS, Key
from autopar.capture.trees import unflatten
from autopar.compiler import Compiler
from autopar.distributed.peers import peers
from autopar.errors import CheckpointError, ExecutionError, PlanError
from autopar.frontend.arguments import Mode
from autopar.frontend.autograd import Invocation
from autopar.frontend.batch_split import data_group
from autopar.frontend.dispatch import BoundCall, Dispatcher
from autopar.frontend.interrupts import uninterrupted
from autopar.frontend.launcher import Launcher
from autopar.frontend.padding import skip_padding
from autopar.frontend.per_rank import PerRankDispatcher, PerRankLauncher
from autopar.frontend.replicas import Replicas
from autopar.frontend.shape_variants import Bound
from autopar.frontend.wrappers import (
    WithOriginalSignature,
    check_asked_for,
    check_assigned,
    check_outside_ddp,
    config_kept,
    is_for_lightning,
)
from autopar.ir.graph import Source
from autopar.planner.plan import Plan
from autopar.runtime.executable import Executable
from autopar.runtime.executor import StepExecutor

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class CompiledModel(nn.Module):
    """A model on a mesh. It shares the original's parameters, buffers and children; other attributes show through."""

    module: nn.Module
    metrics: dict[str, Tensor]
    compiler: Compiler
    data_rank: int
    data_size: int
    data_group: Any  # None on a fake mesh, where this one process feeds all ranks
    _dispatcher: Dispatcher
    _launcher: Launcher
    _latest: Bound | None
    _ran: Bound | None  # that, or its form that skips padding
    _guess: tuple[Key, ...] | None
    _generation: Any

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        compiler, own = dispatcher.compiler, vars(self)
        del own["training"]
        launcher = (PerRankLauncher if isinstance(dispatcher, PerRankDispatcher) else Launcher)(dispatcher)
        own.update({name: vars(compiler.module)[name] for name in _SHARED})
        own.update(module=compiler.module, compiler=compiler, metrics={}, _generation=None)
        own.update(_dispatcher=dispatcher, _launcher=launcher, _latest=None, _ran=None, _guess=None)
        group = data_group(compiler.mesh, peers()) if dispatcher.real else None
        own.update(data_rank=dispatcher.data_rank, data_size=dispatcher.data_size, data_group=group)

    @uninterrupted
    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_output: bool = False,
        loss_scale: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Forward and backward under the schedule, adding into `.grad`. Returns the global batch's unscaled loss."""
        if not torch.is_grad_enabled():
            raise ExecutionError("step() computes gradients, but they are turned off. Under no_grad, use evaluate().")
        factors = () if loss_scale is None else (self._scale(loss_scale),)
        call = self._open("step", args, kwargs, target, Mode(True, return_output, (LOSS,), True), factors)
        loss, device = call.bound.executable.graph.outputs[LOSS], self.compiler.weights.device
        one = torch.ones(loss.shape, dtype=loss.dtype, device=device)
        scale = one.fill_(factors[0].reshape(()).to(loss.dtype)) if factors else one  # a copy would wait for a GPU
        return self._run(call, {LOSS: scale}, losses, return_output)

    def _scale(self, scale: Any) -> Tensor:
        if hasattr(scale, "scale"):
            return scale.scale(torch.ones((), dtype=torch.float64, device=self.compiler.weights.device))
        if isinstance(scale, Real) or (isinstance(scale, Tensor) and scale.numel() == 1 and not scale.requires_grad):
            return torch.as_tensor(scale, dtype=torch.float64).reshape(())
        raise ExecutionError(f"loss_scale must be one number that needs no gradient, or a GradScaler, not {scale!r}.")

    @uninterrupted
    def evaluate(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_output: bool = False,
        loss_scale: Any = None,
        **kwargs: Any,
    ) -> Any:
        """As `step`, without gradients."""
        call = self._open("evaluate", args, kwargs, target, Mode(True, return_output, (), False))
        return self._run(call, {}, losses, return_output)

    def prepare(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_output: bool = False,
        loss_scale: Any = None,
        **kwargs: Any,
    ) -> Plan:
        """Compiles for `step` with these arguments, without running. On a fake mesh, it allocates nothing."""
        call = self._open("prepare", args, kwargs, target, Mode(True, return_output, (LOSS,), True))
        if call.exchange:
            call.exchange.check()
            if not self.compiler.weights.lacking():
                self.materialize()
        return self.plan

    @WithOriginalSignature
    @uninterrupted
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._dispatcher.real:
            check_outside_ddp(self)
        enabled = torch.is_grad_enabled()
        call = self._open("forward", args, kwargs, None, Mode(False, True, self._guess if enabled else (), enabled))
        as_now: Any = self._dispatcher.as_now(call.arguments) if enabled else None

        def reopen(mode: Mode, cotangents: Sequence[Tensor]) -> BoundCall:
            self._guess = mode.differentiate
            return as_now(mode, cotangents)

        outputs = (invocation := Invocation(self._launcher, call, reopen)).outputs()
        self._ran = invocation.bound
        return self._output(call, outputs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The original's `generate`, run by compiled programs, with a key-value cache that stays sharded."""
        from autopar.frontend.generation import Generation  # it needs transformers, which autopar does not

        self.materialize()  # it asks the parameters for their device
        self._generation = self._generation or Generation(self._launcher)
        result = self._generation.run(args, kwargs)
        self._latest = self._generation.latest or self._latest
        return result

    def module_outputs(self, *names: str) -> AbstractContextManager[dict[str, Any]]:
        """Within this block, each call fills a dict with the outputs of these modules. A name may have `*` in it."""
        return self._launcher.module_outputs.reading(names)

    def _open(
        self, what: str, args: Any, kwargs: Any, target: Any, mode: Mode, factors: Sequence[Tensor] = ()
    ) -> BoundCall:
        if what != "forward" and "forward" in vars(self):
            raise ExecutionError(
                f"The compiled model's forward was wrapped, and {what}() would go past the wrapper. Call the model and "
                "then backward(), or wrap the original's forward before compile."
            )
        arguments = self._dispatcher.arguments(args, kwargs, target)
        for name, tensor in arguments.tensors.items() if what != "prepare" else ():
            if tensor.is_meta:
                raise ExecutionError(f"The argument {name!r} is a meta tensor. Only prepare() takes those.")
            if is_transformed(tensor):
                raise ExecutionError(
                    f"The argument {name!r} comes from forward-mode autograd or a torch.func transform, and a compiled "
                    "model has only a backward pass. Use torch.autograd.grad, or apply the transform inside forward."
                )
        if watched := self._launcher.module_outputs.names:
            mode = mode._replace(watched=watched)
        call = self._dispatcher.open(what, arguments, mode, factors)
        vars(self).update(_latest=call.bound, _ran=None)
        self._check_written_buffers(call)
        return call

    def _check_written_buffers(self, call: BoundCall) -> None:
        """A program would not show a write to a buffer in an argument that is that buffer, or a view of it."""
        inputs = {(Source.INPUT, name): x for name, x in call.arguments.tensors.items() if type(x) is Tensor}
        memory = {x.untyped_storage().data_ptr() for x in inputs.values()}
        for (kind, name), value in call.bound.executable.graph.outputs.items():
            buffer = self.compiler.weights.get(name) if kind == "buffer" else None
            if type(buffer) is Tensor and buffer.untyped_storage().data_ptr() in memory:
                place = value.producer.where if value.producer else "The model"
                check_unshared((Source.BUFFER, name), inputs | {(Source.BUFFER, name): buffer}, place)

    def _run(
        self, call: BoundCall, cotangents: Mapping[Key, Tensor], losses: list[Tensor] | None, with_output: bool
    ) -> Any:
        launcher, (executable, grid) = self._launcher, call.bound
        # The caller can tell from `losses` which samples each micro-batch had.
        sources = launcher.sources(call) | launcher.cotangents(call, cotangents)
        packed, sources = skip_padding(call, sources, self.compiler.strategy, deals=losses is None)
        self._ran = packed.bound
        outputs, gradients = launcher.complete(packed, launcher.start(packed, sources), StepExecutor.step)
        # A result may be a view of an input, a buffer or a parameter, or lie in memory that the next call uses again.
        kept = {key: x.clone() for key, x in outputs.items() if key[0] in ("output", "metric", "loss", "losses")}
        found = {n: launcher.local_part(call, n, x) for (kind, n), x in outputs.items() if kind == "input_gradient"}
        launcher.write_back(call, outputs)
        launcher.weights.add_gradients(gradients)
        if found:
            torch.autograd.backward([call.arguments.tensors[name] for name in found], list(found.values()))
        shares, count = kept.get(("losses", "")), grid.axes[-1].size
        loss = kept[LOSS] if shares is None else shares.sum().reshape(executable.graph.outputs[LOSS].shape)
        if losses is not None:
            losses[:] = [loss / count for _ in range(count)] if shares is None else shares.unbind()
        vars(self)["metrics"] = {name: x for (kind, name), x in kept.items() if kind == "metric"}
        if not with_output:
            return loss
        return loss, self._output(call, {name: x for (kind, name), x in kept.items() if kind == "output"})

    def _output(self, call: BoundCall, tensors: dict[str, Tensor]) -> Any:
        assert call.bound.executable.captured.template is not None
        return unflatten(call.bound.executable.captured.template, tensors)

    @property
    def plan(self) -> Plan:
        if self.compiler.plan is None:
            raise PlanError("There is no plan yet: it depends on the inputs. Call prepare() with a batch first.")
        return self.compiler.plan

    @property
    def compiles(self) -> int:
        """How many programs have been traced and compiled so far."""
        return self.compiler.compiles

    @property
    def executable(self) -> Executable:
        """What the latest call ran."""
        return self._bound().executable

    def _bound(self) -> Bound:
        if self._latest is None:
            raise PlanError("There are no programs yet. Call prepare() with a batch first.")
        return self._latest

    def program(self, rank: int) -> dict[str, fx.GraphModule]:
        """That rank's programs for the latest call, by name."""
        executable, grid = self._ran or self._bound()
        modules = executable.for_rank(rank).modules(grid)
        return {program.name: modules[place][0][0] for place in modules if (program := executable.program(place))}

    def defer(self, fill: Callable[[], None], names: Collection[str] = ()) -> bool:
        """For a model without memory, has `fill` called once it has some, to write `names`. Else returns False."""
        return self.compiler.weights.defer(fill, names)

    def materialize(self) -> None:
        """Gives a deferred model its values now. Before the first plan, real ranks share them out evenly."""
        self.compiler.weights.materialize()

    @property
    def _replicas(self) -> Replicas | None:
        """What keeps the data ranks' buffers equal, with `inputs="per_rank"` on real ranks."""
        return getattr(self._dispatcher, "replicas", None)

    def no_sync(self) -> AbstractContextManager[None]:
        """As DDP's, but it saves no communication: gradients are averaged in every backward pass."""
        return self._replicas.no_sync() if self._replicas else nullcontext()

    def as_one_forward(self, broadcast: bool = True) -> AbstractContextManager[None]:
        """With `inputs="per_rank"`, no call within gets rank 0's buffers. With `broadcast`, they come at the start."""
        return self._replicas.as_one_forward(broadcast) if self._replicas else nullcontext()

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        weights = self.compiler.weights
        if not kwargs.get("keep_vars") and not weights.lacking():
            weights.materialize()
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Always copies, whatever `assign` says: optimizers and programs hold on to the parameters."""
        self.compiler.weights.make_room(state_dict)
        self.compiler.weights.give_masters()
        return self.module.load_state_dict(state_dict, strict)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.compiler.weights.convert(fn)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModel":
        """A model with its own parameters, on the same mesh and plan."""
        self.materialize()
        compiler, dispatcher = copy.copy(self.compiler), self._dispatcher
        compiler.module, compiler.compiles = copy.deepcopy(self.module, memo), 0
        compiler.weights = compiler.weights.of_copy(compiler.module)
        return CompiledModel(type(dispatcher)(compiler, dispatcher.loss_fn, dispatcher.metrics))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise CheckpointError("A compiled model cannot be pickled. Use autopar.save or autopar.full_state_dict.")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes Lightning's test of the class, so that its Trainer gets an error that names the way out."""
        module = vars(self).get("module")
        return type(module) if module is not None and is_for_lightning(module) else type(self)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            raise AttributeError(name)
        try:
            found = getattr(self.module, name)
            return config_kept(self.module)(found) if name == "save_pretrained" else found
        except AttributeError:
            pass
        check_asked_for(name, self._dispatcher.real)
        raise AttributeError(f"Neither the compiled model nor its {type(self.module).__name__} has {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":  # The original's is for tracing, and must not call this one.
            vars(self).pop(name, None)
            vars(self).update({} if value == self.forward else {name: value})
        elif name in vars(self):
            vars(self)[name] = value
        else:
            check_assigned(name, self.module)
            setattr(self.module, name, value)
