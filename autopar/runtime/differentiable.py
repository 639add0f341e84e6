"""`model(...)` as one node of autograd's graph.

Which outputs will get a gradient is not known until the backward pass. The forward guesses (the same as last time, at
first the loss) and saves what that backward needs. If the guess was wrong, or the graph is walked twice, the right
program runs both passes, from the same inputs, buffers and seed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.errors import ExecutionError
from autopar.runtime.calls import Call, Mode
from autopar.runtime.driver import Driver
from autopar.runtime.executor import Run


class Invocation:
    def __init__(self, driver: Driver, call: Call, reopen: Callable[[Mode, Sequence[Tensor]], Call]) -> None:
        self.driver, self.call, self.reopen = driver, call, reopen
        self.captured, weights = call.bound.executable.captured, driver.weights
        self.sources = driver.sources(call)
        self.keys = [key for key in self.captured.graph.outputs if key[0] == "output"]
        self.parameters = [name for name in weights.own_dtypes if weights.get(name).requires_grad]
        self.inputs = [name for name, tensor in call.arguments.tensors.items() if tensor.requires_grad]
        self.leaves = [*map(weights.get, self.parameters), *(call.arguments.tensors[name] for name in self.inputs)]
        self.runs: dict[int, Run] | None = None

    def outputs(self) -> dict[str, Tensor]:
        results = _Node.apply(self, *self.leaves) if self.captured.differentiated else self.forward()
        return {name: tensor for (_, name), tensor in zip(self.keys, results)}

    def forward(self) -> tuple[Tensor, ...]:
        for key, tensor in self.sources.items() if self.captured.differentiated else ():
            if key[0] == "input" or key in self.captured.graph.outputs:
                self.sources[key] = tensor.clone()  # the backward pass needs it as it was
        self.runs = self.driver.start(self.call, self.sources)
        outputs = self.driver.forward(self.call, self.runs)
        results = tuple(outputs[key].clone(memory_format=torch.contiguous_format) for key in self.keys)
        self.driver.write_back(self.call, outputs)
        self.versions = self._versions()
        return results

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in self.leaves[: len(self.parameters)]]

    def backward(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        if self.versions != self._versions():
            raise ExecutionError(
                "A parameter was changed in place between a forward and its backward. Update after it."
            )
        driver, call, runs, self.runs = self.driver, self.call, self.runs, None
        given = {key: cotangent for key, cotangent in zip(self.keys, cotangents) if cotangent is not None}
        mode = Mode(False, True, tuple(given), True)
        if runs is None or tuple(given) != self.captured.differentiated:
            call, part = self.reopen(mode, list(given.values())), Run.whole
            runs = driver.start(call, self.sources | driver.cotangents(call, given))
        else:
            call = call._replace(exchange=driver.dispatcher.confirm(call, mode, list(given.values())))
            part = Run.backward
            for run in runs.values():
                run.rank.sources.update(driver.cotangents(call, given))
        outputs, gradients = driver.complete(call, runs, part)
        found = {
            name: driver.as_brought(call, name, x) for (kind, name), x in outputs.items() if kind == "input_gradient"
        }
        return [*map(gradients.get, self.parameters), *map(found.get, self.inputs)]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.invocation, results = invocation, invocation.forward()
        differentiable = invocation.captured.differentiable
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for key, x in zip(invocation.keys, results) if key not in differentiable))
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, *ctx.invocation.backward(cotangents)
