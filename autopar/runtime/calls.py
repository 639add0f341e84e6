"""Finds the executable for a call, compiling one if there is none.

Programs are keyed on everything that a trace freezes.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.capture.request import TARGET, Key, Request
from autopar.capture.state import fingerprint
from autopar.capture.trees import Template, flatten
from autopar.errors import ExecutionError
from autopar.ir.geometry import Grid
from autopar.runtime.compiler import Compiler
from autopar.runtime.executable import Executable

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_REMEMBERED = 64


class Arguments(NamedTuple):
    tensors: dict[str, Tensor]
    template: Template
    positional: tuple[str, ...]


class Mode(NamedTuple):
    """What is asked of a call."""

    loss: bool
    output: bool
    differentiate: tuple[Key, ...] | None
    grad_enabled: bool


class Bound(NamedTuple):
    executable: Executable
    grid: Grid


class Dispatcher:
    def __init__(
        self, compiler: Compiler, loss_fn: Callable[..., Tensor] | None, metrics: Mapping[str, Callable[..., Tensor]]
    ) -> None:
        self.compiler, self.loss_fn, self.metrics = compiler, loss_fn, metrics
        module = compiler.module
        self._names = [p.name for p in inspect.signature(module.forward).parameters.values() if p.kind in _POSITIONAL]
        self._modules = [*module.modules(), *(loss_fn.modules() if isinstance(loss_fn, torch.nn.Module) else ())]
        self._executables: dict[Hashable, list[Executable]] = {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any = None) -> Arguments:
        names = (*self._names[: len(args)], *(f"arg{index}" for index in range(len(self._names), len(args))))
        names = tuple(f"{name}_" if name == TARGET else name for name in names)
        named = dict(zip(names, args)) | dict(sorted(kwargs.items()))
        return Arguments(*flatten(named if target is None else named | {TARGET: target}), names)

    def bind(self, arguments: Arguments, mode: Mode) -> Bound:
        weights = self.compiler.weights
        device = weights.device.type
        key = (
            mode,
            arguments.template,
            arguments.positional,
            tuple([(tensor.dtype, tensor.ndim, tensor.requires_grad) for tensor in arguments.tensors.values()]),
            tuple([weights.get(name).requires_grad for name in weights.own_dtypes]),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            fingerprint(self._modules),
        )
        shapes = {name: tensor.shape for name, tensor in arguments.tensors.items()}
        if key not in self._executables and len(self._executables) == _REMEMBERED:
            del self._executables[next(iter(self._executables))]
        known = self._executables.setdefault(key, [])
        for executable in known:
            if (symbols := executable.captured.shapes.bind(shapes)) is not None:
                return Bound(executable, executable.bound(symbols))
        known.append(self.compiler.compile(self._request(arguments, mode)))
        return Bound(known[-1], known[-1].bound(known[-1].graph.hints))

    def as_now(self, arguments: Arguments) -> Callable[[Mode], Bound]:
        """A way to bind later, in the backward pass, under the autocast and training flags that hold now."""
        device = self.compiler.weights.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        training, state = [module.training for module in self._modules], fingerprint(self._modules)

        def bind(mode: Mode) -> Bound:
            current = [module.training for module in self._modules]
            try:
                self._set_training(training)
                if fingerprint(self._modules) != state:
                    raise ExecutionError(
                        "A module's attribute changed between a forward and its backward. Set it after."
                    )
                with autocast:
                    return self.bind(arguments, mode)
            finally:
                self._set_training(current)

        return bind

    def _set_training(self, flags: list[bool]) -> None:
        for module, flag in zip(self._modules, flags):
            module.training = flag

    def _request(self, arguments: Arguments, mode: Mode) -> Request:
        return Request(
            arguments.template,
            arguments.positional,
            arguments.tensors,
            self.compiler.weights.device,
            *mode,
            loss_fn=self.loss_fn,
            metrics=self.metrics,
            param_dtype=self.compiler.strategy.param_dtype,
        )
