"""Makes what `compile` leaves behind raise when used: replaced parameters, their views, and the old `forward`."""

import inspect
from functools import cache
from typing import Any, NoReturn

from torch import Tensor, jit, nn

from autopar.capture.annotations import TRACING
from autopar.errors import ExecutionError, PlanError
from autopar.parameters.deferred import is_deferred
from autopar.torch_private import HOOKS, DisableTorchFunctionSubclass, make_wrapper_subclass, tree_leaves


def _no_gradient(*_: Any) -> NoReturn:
    raise ExecutionError(
        "This parameter was replaced by autopar.compile and gets no gradient, so an optimizer that holds it would "
        "train nothing. Make the optimizer after compile, from the compiled model's parameters()."
    )


@cache
def _stale(kind: type) -> type:
    return type(f"Stale{kind.__name__}", (kind,), {"grad": property(_no_gradient, _no_gradient), "is_stale": True})


def supersede(old: Tensor, new: Any) -> Any:
    """Gives `new` the hooks and attributes of `old`, whose `.grad` then raises: an optimizer would skip a None."""
    for table in HOOKS:
        if getattr(old, table):
            setattr(new, table, getattr(old, table))
    internal = {*getattr(type(old), "__annotations__", ()), *vars(new)}
    vars(new).update({name: value for name, value in vars(old).items() if name not in internal})
    if old.grad is not None and not old.is_meta:
        new.grad = old.grad.to(new.device, new.dtype)
    old.__class__, vars(old)["successor"] = _stale(type(old)), new
    return new


class Detached(Tensor):
    """Stands where an attribute was a view of a parameter that has since moved to other memory. Any op on it raises."""

    message: str

    @staticmethod
    def of(view: Tensor, attribute: str, parameter: str) -> "Detached":
        tensor = make_wrapper_subclass(Detached, view.shape, dtype=view.dtype, device=view.device)
        tensor.message = (
            f"{attribute!r} is a view of the parameter {parameter!r}, which autopar.compile has sharded or cast, so it "
            "would not follow the parameter's updates. Take the view in forward, or clone it before compile."
        )
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_in = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Detached))
        if function.__name__ != "__get__":  # its shape and type may be read
            raise ExecutionError(stand_in.message)
        with DisableTorchFunctionSubclass():
            return function(*args)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise ExecutionError(next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Detached)).message)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Detached":
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.message}>"


def check_replaceable(module: nn.Module) -> None:
    for name, inner in module.named_modules():
        if isinstance(inner, jit.ScriptModule):
            raise PlanError(
                f"{f'The module {name!r}' if name else 'The model'} ({inner.original_name}) is TorchScript, whose "
                "parameters cannot be replaced by sharded ones. Use the nn.Module that it was made from, without "
                "torch.jit.script or torch.jit.trace; load_state_dict gives that the scripted one's weights."
            )
    if isinstance(vars(module).get("forward"), GuardedForward):
        raise PlanError("This model is compiled already, and its parameters are sharded. Build a new one.")
    for name, parameter in module.named_parameters():
        if is_deferred(parameter) and not parameter.is_meta:  # it says that it has values until the block ends
            raise PlanError("compile() was called inside autopar.deferred_init(). Call it after that block.")
        if hasattr(parameter, "is_stale"):
            raise PlanError(
                f"{name!r} is shared with a model that was compiled before, which replaced it. Put both models in one "
                "nn.Module, and compile that."
            )


class GuardedForward:
    """The original's `forward`, for tracing alone: run eagerly, it would not add up the data ranks' gradients."""

    def __init__(self, module: nn.Module) -> None:
        self.__wrapped__, self.__signature__ = module.forward, inspect.signature(module.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not TRACING.get():
            raise ExecutionError(
                "The original model was called, but autopar.compile has taken it over. Call the model that compile "
                "returned, or that model's step(), evaluate() or generate()."
            )
        return self.__wrapped__(*args, **kwargs)
