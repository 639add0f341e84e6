"""`model(...)` as one node of autograd's graph.

Which outputs will get a gradient is not known until the backward pass. The forward guesses (the same as last time, at
first the loss) and saves what that backward needs. If the guess was wrong, or the graph is walked twice, the right
program runs both passes, from the same inputs, buffers and seed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.capture.request import Key
from autopar.errors import ExecutionError
from autopar.runtime.calls import Arguments, Bound
from autopar.runtime.executor import Run
from autopar.runtime.session import Session


class Invocation:
    def __init__(
        self, session: Session, arguments: Arguments, bound: Bound, rebind: Callable[[tuple[Key, ...]], Bound]
    ):
        self.session, self.arguments, self.bound, self.rebind = session, arguments, bound, rebind
        self.sources = session.sources(bound, arguments)
        for key in self.sources.keys() & bound.executable.graph.outputs.keys():
            self.sources[key] = self.sources[key].clone()  # the backward pass needs it as it was
        self.keys = [key for key in bound.executable.graph.outputs if key[0] == "output"]
        self.parameters = [name for name in session.weights.own_dtypes if session.weights.get(name).requires_grad]
        self.inputs = [name for name, tensor in arguments.tensors.items() if tensor.requires_grad]
        self.runs: dict[int, Run] | None = None

    def leaves(self) -> list[Tensor]:
        return [
            *map(self.session.weights.get, self.parameters),
            *(self.arguments.tensors[name] for name in self.inputs),
        ]

    def call(self) -> dict[str, Tensor]:
        results = _Node.apply(self, *self.leaves()) if self.bound.executable.captured.differentiated else self.forward()
        return {name: tensor for (_, name), tensor in zip(self.keys, results)}

    def forward(self) -> tuple[Tensor, ...]:
        self.runs = self.session.start(self.bound, self.sources)
        outputs = self.session.forward(self.runs)
        self.session.write_back(outputs, self.arguments)
        self.versions = self._versions()
        return tuple(outputs[key].clone(memory_format=torch.contiguous_format) for key in self.keys)

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in self.leaves() if not tensor.is_inference()]

    def backward(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        if self.versions != self._versions():
            raise ExecutionError(
                "A parameter was changed in place between a forward and its backward. Update after it."
            )
        given = {key: cotangent for key, cotangent in zip(self.keys, cotangents) if cotangent is not None}
        self.sources |= {("cotangent", ":".join(key)): cotangent for key, cotangent in given.items()}
        runs, self.runs, part = self.runs, None, Run.backward
        if runs is None or tuple(given) != self.bound.executable.captured.differentiated:
            runs, part = self.session.start(self.rebind(tuple(given)), self.sources), Run.whole
        outputs, gradients = self.session.complete(runs, part)
        return [*map(gradients.get, self.parameters), *input_gradients(outputs, self.arguments, self.inputs)]


def input_gradients(outputs: dict[Key, Tensor], arguments: Arguments, names: Sequence[str]) -> list[Tensor | None]:
    found = [outputs.get(("input_gradient", name)) for name in names]
    return [None if x is None else x.to(arguments.tensors[name].device) for name, x in zip(names, found)]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.invocation, results = invocation, invocation.forward()
        differentiable = invocation.bound.executable.captured.differentiable
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for key, x in zip(invocation.keys, results) if key not in differentiable))
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, *ctx.invocation.backward(cotangents)
