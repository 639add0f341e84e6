"""Names a call's arguments as the forward does, and takes out their tensors."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from autopar.capture.request import TARGET, Key
from autopar.capture.trees import Template, flatten, reordered, unflatten
from autopar.errors import ExecutionError
from autopar.frontend.input_strides import StridePattern, stride_pattern
from autopar.frontend.numbers import as_tensors

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class CallArguments(NamedTuple):
    """A call's arguments, with the keywords sorted by name. `order` is the caller's, in which the forward gets them."""

    tensors: dict[str, Tensor]
    template: Template
    positional: tuple[str, ...]
    named: dict[str, Any]  # as they were passed
    order: tuple[str, ...]
    strides: dict[str, StridePattern]  # of the tensors that are not contiguous

    def types(self) -> tuple[tuple[Any, ...], ...]:
        return tuple([(name, x.dtype, x.ndim, x.requires_grad) for name, x in self.tensors.items()])

    def in_callers_order(self) -> Template:
        return reordered(self.template, self.order)

    def with_lifted(self, lifted: Sequence[str]) -> "CallArguments":
        """With those numbers as tensors, and no others."""
        return _flattened(self.named, self.positional, self.order, lifted)

    def without_repeats(self) -> "CallArguments":
        """Programs read a tensor that was passed twice by its first name, so a write to it cannot be missed."""
        first = {id(x): name for name, x in reversed(self.tensors.items())}
        return self._replace(
            tensors={name: x if first[id(x)] == name else x.clone() for name, x in self.tensors.items()}
        )


class Mode(NamedTuple):
    """What is asked of a call."""

    loss: bool
    output: bool
    differentiate: tuple[Key, ...] | None
    grad_enabled: bool
    generates: bool = False
    watched: tuple[str, ...] = ()


class ArgumentReader:
    """Called with what the user passed, it returns the `CallArguments`. With `casts`, inputs get `param_dtype`."""

    def __init__(self, module: nn.Module, has_loss_fn: bool, has_metrics: bool, casts: bool) -> None:
        self._has_loss_fn, self._has_metrics, self._casts = has_loss_fn, has_metrics, casts
        parameters = inspect.signature(module.forward).parameters.values()
        self._defaults = {p.name: p.default for p in parameters if p.kind in _POSITIONAL}
        self._names = [f"{name}_" if name == TARGET else name for name in self._defaults]
        self.lifted: dict[str, bool] = {}  # for the numbers that have changed, whether they are passed as tensors

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any = None) -> CallArguments:
        if target is not None and not self._has_loss_fn:
            args, kwargs = self._with_target(args, kwargs, target)
        names = (*self._names[: len(args)], *(f"arg{index}" for index in range(len(self._names), len(args))))
        named = dict(zip(names, args)) | dict(sorted(kwargs.items()))
        if len(named) < len(args) + len(kwargs):
            raise ExecutionError(f"{min(kwargs.keys() & names)!r} was passed both by position and by name. Drop one.")
        if target is not None and (self._has_loss_fn or self._has_metrics):
            named[TARGET] = self._kept_apart(target) if self._casts else target
        order = tuple(dict.fromkeys([*names, *kwargs, *named]))
        return _flattened(named, names, order, [name for name, lifted in self.lifted.items() if lifted])

    def _kept_apart(self, target: Any) -> Any:
        """The forward's inputs are cast to `param_dtype` and the target is not, even if it is one of them."""
        tensors, template = flatten({TARGET: target})
        return unflatten(template, {name: x.view_as(x) for name, x in tensors.items()})[TARGET]

    def _with_target(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> tuple[Any, Any]:
        """Without a loss_fn, `target=` is for a forward that has an argument of that name."""
        rest = list(self._defaults)[len(args) :]
        if TARGET not in rest:
            if self._has_metrics:
                return args, kwargs
            raise ExecutionError("target= is for loss_fn and metrics, but there are none. Compile with loss_fn=.")
        kwargs = dict(kwargs)
        between = [kwargs.pop(name, self._defaults[name]) for name in rest[: rest.index(TARGET)]]
        return (*args, *between, target), kwargs


def _flattened(
    named: dict[str, Any], positional: tuple[str, ...], order: tuple[str, ...], lifted: Sequence[str]
) -> CallArguments:
    tensors, template = flatten(as_tensors(named, lifted) if lifted else named)
    strides = {name: pattern for name, x in tensors.items() if (pattern := stride_pattern(x))}
    return CallArguments(tensors, template, positional, named, order, strides)
