"""The compiled model."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from autopar.capture.request import LOSS, Key
from autopar.capture.trees import unflatten
from autopar.errors import ExecutionError, PlanError
from autopar.planner.plan import Plan
from autopar.runtime.calls import Bound, Dispatcher, Mode
from autopar.runtime.differentiable import Invocation, input_gradients
from autopar.runtime.executor import Run
from autopar.runtime.session import Session


class CompiledModel(nn.Module):
    """Has the original's parameters, buffers and children under their own names; its other attributes show through."""

    module: nn.Module
    metrics: dict[str, Tensor]
    _dispatcher: Dispatcher
    _session: Session
    _latest: Bound | None
    _guess: tuple[Key, ...] | None

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        module = dispatcher.compiler.module
        shared = {name: vars(module)[name] for name in ("_parameters", "_buffers", "_modules", "training")}
        own = {"_dispatcher": dispatcher, "_session": Session(dispatcher.compiler), "_latest": None, "_guess": None}
        vars(self).update(shared, **own, module=module, metrics={})

    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_output: bool = False,
        loss_scale: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Forward and backward under the schedule, adding into `.grad`. Returns the unscaled whole-batch loss."""
        if not torch.is_grad_enabled():
            raise ExecutionError("step() computes gradients, but they are turned off. Under no_grad, use evaluate().")
        return self._run(args, kwargs, target, Mode(True, return_output, (LOSS,), True), losses, loss_scale)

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
        return self._run(args, kwargs, target, Mode(True, return_output, (), False), losses, None)

    def prepare(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_output: bool = False,
        loss_scale: Any = None,
        **kwargs: Any,
    ) -> Plan:
        """Compiles for `step` with these arguments, without running."""
        arguments = self._dispatcher.arguments(args, kwargs, target)
        self._latest = self._dispatcher.bind(arguments, Mode(True, return_output, (LOSS,), True))
        return self.plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dispatcher, enabled = self._dispatcher, torch.is_grad_enabled()
        arguments = dispatcher.arguments(args, kwargs)
        bound = self._latest = dispatcher.bind(arguments, Mode(False, True, self._guess if enabled else (), enabled))
        rebind = dispatcher.as_now(arguments)

        def differentiate(keys: tuple[Key, ...]) -> Bound:
            self._guess = keys
            return rebind(Mode(False, True, keys, True))

        return self._output(bound, Invocation(self._session, arguments, bound, differentiate).call())

    def _run(self, args: Any, kwargs: Any, target: Any, mode: Mode, losses: list[Tensor] | None, scale: Any) -> Any:
        session, arguments = self._session, self._dispatcher.arguments(args, kwargs, target)
        bound = self._latest = self._dispatcher.bind(arguments, mode)
        sources, graph = session.sources(bound, arguments), bound.executable.graph
        if mode.differentiate:
            one = torch.ones(graph.outputs[LOSS].shape, dtype=graph.outputs[LOSS].dtype, device=session.weights.device)
            scaled = one if scale is None else scale.scale(one) if hasattr(scale, "scale") else one * scale
            sources["cotangent", ":".join(LOSS)] = scaled.detach().to(one.dtype)
        outputs, gradients = session.complete(session.start(bound, sources), Run.whole)
        output = {name: tensor.clone() for (kind, name), tensor in outputs.items() if kind == "output"}
        session.write_back(outputs, arguments)
        session.weights.add_gradients(gradients)
        names = [name for kind, name in outputs if kind == "input_gradient"]
        if names:
            torch.autograd.backward([arguments.tensors[n] for n in names], input_gradients(outputs, arguments, names))  # type: ignore[arg-type]
        shares, count = outputs.get(("losses", "")), bound.grid.axes[-1].size
        loss = outputs[LOSS].clone() if shares is None else shares.sum().reshape(graph.outputs[LOSS].shape)
        if losses is not None:
            losses[:] = [loss / count for _ in range(count)] if shares is None else shares.unbind()
        self.metrics = {name: tensor for (kind, name), tensor in outputs.items() if kind == "metric"}
        return (loss, self._output(bound, output)) if mode.output else loss

    def _output(self, bound: Bound, tensors: dict[str, Tensor]) -> Any:
        assert bound.executable.captured.template is not None
        return unflatten(bound.executable.captured.template, tensors)

    @property
    def plan(self) -> Plan:
        plan = self._dispatcher.compiler.plan
        if plan is None:
            raise PlanError("There is no plan yet: it depends on the inputs. Call prepare() with a batch first.")
        return plan

    def program(self, rank: int) -> dict[str, fx.GraphModule]:
        """That rank's programs for the latest call, by name."""
        if self._latest is None:
            raise PlanError("There are no programs yet. Call prepare() with a batch first.")
        executable, grid = self._latest
        modules = executable.for_rank(rank).modules(grid)
        return {program.name: modules[place][0][0] for place in modules if (program := executable.program(place))}

    def defer(self, fill: Callable[[], None], names: Collection[str] = ()) -> bool:
        """For a model without memory, has `fill` called once it has some, to write `names`. Else returns False."""
        return self._session.weights.defer(fill, names)

    def materialize(self) -> None:
        """Gives a deferred model its values now. Before the first plan, every rank then holds all of them."""
        self._session.weights.materialize()

    def train(self, mode: bool = True) -> Self:
        vars(self)["training"] = self.module.train(mode).training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)
