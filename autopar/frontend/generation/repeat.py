"""The quick way to a program that has run before: compare the arguments with that call's, and bind the new sizes.

The dispatcher takes about a millisecond, as much as two tokens of a small model.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from autopar.capture.entry import ENTRY
from autopar.capture.trees import flatten
from autopar.frontend.arguments import CallArguments
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.generation.kept import Lent
from autopar.frontend.shape_variants import Bound
from autopar.ops.cache import CACHED
from autopar.runtime.growing import REMEMBERED_LENGTHS

_PLAIN = (type(None), bool, int, float, str)


class Repeat:
    """A call with a cache that holds keys and values alone. `state` is the model's and its plan's."""

    def __init__(self, call: BoundCall, kwargs: Mapping[str, Any], lent: Lent, state: Any) -> None:
        self.lent, self.state = replace(lent, carriers={}), state
        self._types = {name: _type(x) for name, x in kwargs.items() if isinstance(x, Tensor)}
        self._others = {name: x for name, x in kwargs.items() if name not in self._types}
        # Anything else, such as an encoder's output, must be the very same object, and so serves one `generate`.
        self.lasting = all(type(x) in _PLAIN for x in self._others.values())
        tensors = call.arguments.tensors
        self._shapes: dict[str, Any] = {name: x.shape for name, x in tensors.items()}
        self._bound: dict[Hashable, Bound] = {}  # by the shapes
        kept = {name: x for name, x in tensors.items() if name not in self._types and not name.startswith(ENTRY)}
        self._call = call._replace(arguments=call.arguments._replace(tensors=kept, named=self._others))

    @staticmethod
    def suits(call: BoundCall, kwargs: Mapping[str, Any], lent: Lent) -> bool:
        executable, tensors = call.bound.executable, call.arguments.tensors
        return not (
            executable.random
            or executable.sharded_inputs
            or any(kind not in ("output", "check", CACHED) for kind, _ in executable.graph.outputs)
            or any(isinstance(x, Tensor) and _type(x) is None for x in kwargs.values())
            or len(set(map(id, tensors.values()))) < len(tensors)
            or flatten({"": lent.shell})[0]
        )

    def bind(self, kwargs: Mapping[str, Any], carriers: Mapping[str, tuple[int, ...]]) -> BoundCall | None:
        """The call with these arguments, if its program holds for them. `carriers` has the cache's lengths."""
        types, others, tensors = self._types, self._others, {}
        if len(kwargs) != len(types) + len(others):
            return None
        for name, value in kwargs.items():
            if name in types:
                if _type(value) != types[name]:
                    return None
                tensors[name] = value
            elif (old := others.get(name, self)) is not value and not (
                type(old) is type(value) and type(old) in _PLAIN and repr(old) == repr(value)
            ):
                return None
        key = *[tensors[name].shape for name in types], *carriers.values()
        if (bound := self._bound.get(key) or self._bind(key, carriers)) is None:
            return None
        arguments, _, *rest = cast(Any, self._call)
        return BoundCall(CallArguments(arguments.tensors | tensors, *arguments[1:]), bound, *rest)

    def _bind(self, key: tuple[Any, ...], carriers: Iterable[str]) -> Bound | None:
        executable, names = self._call.bound.executable, (*self._types, *(f"{ENTRY}.carriers.{x}" for x in carriers))
        if (symbols := executable.captured.shapes.bind(self._shapes | dict(zip(names, key)))) is None:
            return None
        if len(self._bound) == REMEMBERED_LENGTHS:
            self._bound.clear()
        return self._bound.setdefault(key, Bound(executable, executable.bound(symbols)))


def _type(x: Any) -> Hashable:
    """None for what the dispatcher must look at."""
    return (x.dtype, x.ndim) if type(x) is Tensor and x.is_contiguous() and not (x.requires_grad or vars(x)) else None
