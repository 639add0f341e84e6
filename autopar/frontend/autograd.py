"""`model(...)` as one node of autograd's graph.

Which outputs will get a gradient is not known until the backward pass. The forward guesses (the same as last time, at
first the loss) and saves what that backward needs. If the guess was wrong, or the graph is walked twice, the right
program runs both passes, from the same inputs, buffers and seed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.capture.derivatives import first_derivative
from autopar.errors import ExecutionError
from autopar.frontend.arguments import Mode
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.interrupts import uninterrupted
from autopar.frontend.launcher import Launcher, Sources
from autopar.frontend.padding import skip_padding
from autopar.ops.host import cloned
from autopar.passes.lowered import CHEAP_OPS
from autopar.passes.recompute_ops import read_in_backward
from autopar.runtime.executor import StepExecutor
from autopar.torch_private import version_of


class Invocation:
    def __init__(
        self, launcher: Launcher, call: BoundCall, reopen: Callable[[Mode, Sequence[Tensor]], BoundCall]
    ) -> None:
        self.launcher, self.call, self.reopen = launcher, call, reopen
        self.captured, weights = call.bound.executable.captured, launcher.weights
        self.sources = launcher.sources(call)
        self.keys = [key for key in self.captured.graph.outputs if key[0] == "output"]
        self.parameters = [name for name in weights.own_dtypes if weights.get(name).requires_grad]
        self.inputs = [name for name, tensor in call.arguments.tensors.items() if tensor.requires_grad]
        self.leaves = [*map(weights.get, self.parameters), *(call.arguments.tensors[name] for name in self.inputs)]
        self.runs: dict[int, StepExecutor] | None = None
        self.bound = call.bound  # what the forward pass ran, which may be the packed form
        self.storage = weights.storage

    def outputs(self) -> dict[str, Tensor]:
        results = _Node.apply(self, *self.leaves) if self.captured.differentiated else self.forward()
        return {name: tensor for (_, name), tensor in zip(self.keys, results)}

    def forward(self) -> tuple[Tensor, ...]:
        if self.captured.differentiated:  # The backward pass needs them as they are now.
            self.sources = {key: cloned(tensor) for key, tensor in self.sources.items()}
        call, sources = skip_padding(self.call, self.sources, self.launcher.compiler.strategy)
        self.bound, self.runs = call.bound, self.launcher.start(call, sources)
        outputs = self.launcher.forward(call, self.runs)
        results = tuple(outputs[key].clone(memory_format=torch.contiguous_format) for key in self.keys)
        self.launcher.write_back(self.call, outputs)
        self.versions = self._versions()
        return results

    def _versions(self) -> dict[str, int]:
        return {name: version_of(self.launcher.weights.get(name)) for name in self.launcher.weights.own_dtypes}

    def _check_parameters(self, recomputes: bool) -> None:
        """A frozen one may change if the backward pass does not read it, as a teacher's that follows the student."""
        graph = self.captured.graph
        for name, version in self._versions().items():
            if version != self.versions[name] and (
                name in self.parameters
                or recomputes
                or any(op.checkpoint for op in graph.ops)
                or read_in_backward(graph.parameters[name])
            ):
                raise ExecutionError(
                    f"The parameter {name!r} was changed in place between a forward and its backward. Update after it."
                )

    def _constants(self, call: BoundCall) -> Sources:
        """Those of another program, which may name them differently, with the values that the forward saw."""
        seen = {id(x): self.sources["constant", name] for name, x in self.captured.graph.constants.items()}
        constants = call.bound.executable.graph.constants
        return {("constant", name): seen.get(id(x), x.detach()) for name, x in constants.items()}

    @uninterrupted
    def backward(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        launcher, call, runs, plan = self.launcher, self.call, self.runs, self.launcher.compiler.plan
        given = {key: cotangent for key, cotangent in zip(self.keys, cotangents) if cotangent is not None}
        mode = Mode(False, True, tuple(given), True)
        # After a new plan, what the forward saved is of no use either.
        guessed = tuple(given) == self.captured.differentiated and self.storage is launcher.weights.storage
        # Cheap ops are never recomputed from a frozen parameter that the backward pass would not read anyway.
        modules = plan is not None and plan.strategy.recompute not in (False, (CHEAP_OPS,))
        self._check_parameters(runs is None or not guessed or modules)
        self.runs = None
        if runs is None or not guessed:
            call, part = self.reopen(mode, list(given.values())), StepExecutor.step
            sources = self.sources | self._constants(call) | launcher.cotangents(call, given)
            ran, sources = skip_padding(call, sources, launcher.compiler.strategy)
            runs = launcher.start(ran, sources)
        else:
            ran = call = launcher.dispatcher.confirm(call, mode, list(given.values()))
            part = StepExecutor.backward
            for run in runs.values():
                run.rank.sources.update(launcher.cotangents(call, given))
        outputs, gradients = launcher.complete(ran, runs, part)
        found = {
            name: launcher.local_part(call, name, x) for (kind, name), x in outputs.items() if kind == "input_gradient"
        }
        return [*map(gradients.get, self.parameters), *map(found.get, self.inputs)]


def _second_derivative() -> ExecutionError:
    return ExecutionError(
        "A gradient that was taken through a compiled model with create_graph=True is differentiated again, and the "
        "model's backward pass has no derivative. Call torch.autograd.grad(..., create_graph=True) inside forward, "
        "and return the gradient or the penalty from there."
    )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.invocation, results = invocation, invocation.forward()
        differentiable = invocation.captured.differentiable
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for key, x in zip(invocation.keys, results) if key not in differentiable))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        invocation = ctx.invocation
        depends_on = [*invocation.leaves, *cotangents]
        return None, *first_derivative(lambda: invocation.backward(cotangents), depends_on, _second_derivative)
