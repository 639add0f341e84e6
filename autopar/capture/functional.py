"""Functionalization: torch's mode, with a short cut for ops that write nothing, and with tensors from outside."""

from collections.abc import Callable
from functools import cache
from sys import gettrace, settrace  # the originals: a trace patches sys.settrace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from autopar.capture.constants import READS, Constants
from autopar.capture.overlap import overlaps_itself
from autopar.capture.provenance import users_line
from autopar.capture.recorder import Recorder
from autopar.errors import CaptureError
from autopar.ir.graph import where
from autopar.torch_private import (
    FunctionalTensor,
    FunctionalTensorMode,
    from_functional,
    functionalized_view,
    has_kernel,
    overwrite_functional,
    schema_of,
    share_storage,
    sync_functional,
    to_functional,
)

aten = torch.ops.aten
_PURE, _VIEW = "pure", "view"
_AS_THEY_ARE = frozenset({FunctionalTensor, int, float, bool})


@cache
def _short_cut(op: Any) -> str | None:
    if op.namespace != "aten" or op in FunctionalTensor.metadata_fns or op is aten.lift_fresh.default:
        return None
    schema = schema_of(op)
    if schema.is_mutable or not schema.returns or not all("Tensor" in str(each.type) for each in schema.returns):
        return None
    if has_kernel(op, "CompositeImplicitAutograd") or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if op.is_view or op is aten._unsafe_view.default:
        return _VIEW if len(schema.returns) == 1 and op is not aten.as_strided.default else None
    return None if has_kernel(op, "Functionalize") and op is not aten._to_copy.default else _PURE


@cache
def _writes_to_first(op: Any) -> bool:
    """To its elements: `t_` and the like change only sizes and strides."""
    aliases = [argument.alias_info for argument in schema_of(op).arguments[:1]]
    return torch.Tag.inplace_view not in op.tags and any(alias and alias.is_write for alias in aliases)


@cache
def _outputs(op: Any) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.is_out]


def _keep_strides(x: Tensor, old: Tensor) -> None:
    """A write leaves the strides alone, but its functional form, such as `tril` for `tril_`, may choose new ones."""
    new = _unwrapped(x)
    resized = not statically_known_true(sym_eq(new.shape, old.shape))  # by `out=`
    if not resized and not statically_known_true(sym_eq(new.stride(), old.stride())):
        overwrite_functional(x, aten.copy.default(old, new))


def _unwrapped(argument: Any) -> Any:
    if type(argument) is FunctionalTensor:
        sync_functional(argument.elem)
        return from_functional(argument.elem)
    return [_unwrapped(item) for item in argument] if type(argument) is list else argument


class Functionalizer(FunctionalTensorMode):
    def __init__(self, recorder: Recorder, constants: Constants) -> None:
        super().__init__()
        self.recorder, self.constants = recorder, constants
        # By id, each real tensor that the model used though it is no parameter, buffer or input; with what stands
        # for it, and the node that it began as.
        self.outside: dict[int, tuple[Tensor, Tensor, fx.Node]] = {}
        self._kinds: dict[int, str | None] = {}  # by id, as an op's hash is slow
        self._viewed: dict[int, tuple[Tensor, Tensor]] = {}  # by id, each view with the tensor that it was taken from
        # Set here and not on the class, where torch would wrap it in checks for Dynamo, which is not running.
        self.__torch_dispatch__ = self._dispatch  # type: ignore[method-assign,assignment]

    def _dispatch(self, op: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, trace_function = kwargs or {}, gettrace()
        if id(op) not in self._kinds:
            self._kinds[id(op)] = _short_cut(op)
        kind = self._kinds[id(op)]
        if kind or (op is not aten.lift_fresh.default and op not in FunctionalTensor.metadata_fns):
            args = tuple([x if type(x) in _AS_THEY_ARE else self._lifted(x) for x in args])
            kwargs = kwargs and {name: self._lifted(argument) for name, argument in kwargs.items()}
        if not kind and op.namespace != "aten":
            return super().__torch_dispatch__(op, classes, args, kwargs)
        # No code of the user's runs below an ATen op, and Python is much slower under a trace function.
        settrace(None)
        try:
            result = self._short(kind, op, args, kwargs) if kind else None
            result = self._long(op, classes, args, kwargs) if result is None else result
            if op.is_view and type(args[0]) is FunctionalTensor:
                views = result if isinstance(result, list | tuple) else [result]
                self._viewed.update({id(x.elem): (x.elem, args[0].elem) for x in views if x.elem is not args[0].elem})
            return result
        finally:
            settrace(trace_function)

    def _long(self, op: Any, classes: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten._linalg_check_errors.default:  # Functionalization has no place for its effect.
            with self:
                message = f"{args[1]} failed: a matrix is singular or not positive definite."
                return aten._assert_async.msg((args[0] == 0).all(), message)
        if op in READS and (value := self.constants.evaluate(op, args, self.node)) is not None:
            return value
        if _writes_to_first(op) and type(args[0]) is FunctionalTensor:
            self._check_write(op, args[0].elem)
        written = [args[0]] if _writes_to_first(op) else [kwargs.get(name) for name in _outputs(op)]
        before = [(x, _unwrapped(x)) for x in written if type(x) is FunctionalTensor]
        result = super().__torch_dispatch__(op, classes, args, kwargs)
        for x, old in before:
            _keep_strides(x, old)
        if op is aten.rand.default:
            self.constants.uniform.add(self.node(result))
        return result

    def _check_write(self, op: Any, x: Tensor) -> None:
        """Functionalization takes the copies of an element for separate ones, and adds up their changes."""
        while not overlaps_itself(x):
            if id(x) not in self._viewed:
                return
            x = self._viewed[id(x)][1]
        raise CaptureError(
            f"{where('', users_line())} writes with {op.overloadpacket.__name__} to a tensor whose elements "
            "share memory, as after expand() or unfold(). Clone it first, or write to the tensor that it was made from."
        )

    def _short(self, kind: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind is _VIEW and type(args[0]) is FunctionalTensor and not any(isinstance(x, Tensor) for x in args[1:]):
            result = self._wrapped(functionalized_view(op, [args[0].elem, *args[1:]], kwargs), lambda x: x)
            for each in result if isinstance(result, list) else [result] if op.is_view else ():
                share_storage(each, args[0])
            return result
        if kind is _PURE:
            result = self.recorder.repeat(op, _unwrapped(list(args)), {k: _unwrapped(x) for k, x in kwargs.items()})
            return None if result is None else self._wrapped(result, to_functional)
        return None

    def _wrapped(self, result: Any, convert: Callable[[Tensor], Tensor]) -> Any:
        if isinstance(result, Tensor):
            return FunctionalTensor(convert(result), self)
        return type(result)(self._wrapped(item, convert) for item in result)

    def _lifted(self, argument: Any) -> Any:
        """A real tensor as a functional one, so that a write to it is seen like any other."""
        if type(argument) is list:
            return [item if type(item) in _AS_THEY_ARE else self._lifted(item) for item in argument]
        if type(argument) is FunctionalTensor or not isinstance(argument, Tensor) or hasattr(argument, "fake_mode"):
            return argument
        if type(argument) not in (Tensor, torch.nn.Parameter):
            raise ValueError(
                f"it uses a {type(argument).__name__} that it does not reach as a parameter or buffer of a module. "
                "Read parameters from their modules, not from a list made before compile(); use no subclass."
            )
        if id(argument) not in self.outside:
            tensor = FunctionalTensor(to_functional(aten.alias.default(argument).requires_grad_(False)), self)
            self.outside[id(argument)] = argument, tensor, self.node(tensor)
        return self.outside[id(argument)][1]

    def node(self, tensor: Tensor) -> Any:
        """The node that a tensor now stands for, or None."""
        slot = self.recorder.tracer.tensor_tracker.get(_unwrapped(tensor))
        return slot and slot.proxy.node
