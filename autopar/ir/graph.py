"""The joint graph: forward, loss and backward as functional ATen ops, in an order that can run.

It is the traced fx graph with what the compiler needs made plain: an op has a list of results instead of `getitem`
nodes, and symbolic sizes are sympy expressions instead of nodes.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from autopar.ir.layout import Size
from autopar.torch_private import named_arguments, schema_of

# The views that cover each element of their operand exactly once.
DENSE_VIEWS = (torch.ops.aten.reshape.default, torch.ops.aten.permute.default)


class Source(enum.Enum):
    """Where a value that no op produces comes from."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    INPUT = "input"
    CONSTANT = "constant"
    SEED = "seed"
    COTANGENT = "cotangent"


@dataclass(eq=False, slots=True, repr=False)
class Value:
    name: str
    shape: tuple[Size, ...]
    dtype: Any  # a torch.dtype; None for a Python number that depends on data
    source: Source | None = None
    producer: "Op | None" = None
    users: "list[Op]" = field(default_factory=list)
    contiguous: bool = True  # as traced
    index: int = -1

    def __repr__(self) -> str:
        return f"%{self.name}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True, repr=False)
class Op:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Value]  # the values in args and kwargs, in order
    results: list[Value]  # the tensors returned, in order
    slots: tuple[int, ...] | None  # each result's place in the returned tuple; None if it returns one value
    signature: Hashable  # equal for ops that differ only in which values they take
    module: str = ""
    line: str = ""
    backward: bool = False
    checkpoint: int = 0  # which call of torch.utils.checkpoint it ran under, counting from 1
    origins: "tuple[Op, ...]" = ()  # of a backward op, the forward ops that it differentiates
    guard: Value | None = None  # in a branch, whether that is taken; if it is not, the op's results are zeros
    loops: tuple[int, ...] = ()  # the loops that it is in, outermost first
    ranges: tuple[str, ...] = ()  # for a profiler: the modules and `record_function` blocks around it
    index: int = -1

    def __repr__(self) -> str:
        return f"{self.name}{tuple(self.operands)}"

    @property
    def name(self) -> str:
        return str(self.target) if hasattr(self.target, "overloadpacket") else self.target.__name__

    @property
    def dependencies(self) -> list[Value]:
        return self.operands if self.guard is None else [*self.operands, self.guard]

    @property
    def where(self) -> str:
        return where(self.module, self.line)

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument by its name in the op's schema, defaults included."""
        return named_arguments(self.target, self.args, self.kwargs)


@dataclass(eq=False)
class Graph:
    ops: list[Op]
    values: list[Value]
    sources: dict[Source, dict[str, Value]]
    outputs: dict[tuple[str, str], Value]  # by kind ("loss", "metric", "output", "buffer", ...) and name
    gradients: dict[str, list[Value]]  # per parameter, the terms whose sum is its gradient
    gradient_of: dict[Value, Value]  # from a gradient to its forward value
    constants: dict[str, torch.Tensor]
    hints: dict[Any, int]  # the traced value of each symbolic size
    modules: tuple[str, ...]  # every module's name
    device: torch.device
    limits: dict[Size, int] = field(default_factory=dict)  # sizes, and the values from which a new trace does better

    @property
    def parameters(self) -> dict[str, Value]:
        return self.sources[Source.PARAMETER]

    @property
    def inputs(self) -> dict[str, Value]:
        return self.sources[Source.INPUT]

    @property
    def gradient_terms(self) -> list[Value]:
        return [term for terms in self.gradients.values() for term in terms]

    def hint(self, size: Size, symbols: dict[Any, int] | None = None) -> int:
        """A size at the traced shapes, or at those of `symbols`. One that depends on data counts as 1."""
        if isinstance(size, int):
            return size
        return int(size.xreplace({symbol: (symbols or self.hints).get(symbol, 1) for symbol in size.free_symbols}))

    def limit(self, size: Size, value: int) -> None:
        self.limits[size] = min(self.limits.get(size, value), value)

    def is_outgrown(self, symbols: dict[Any, int]) -> bool:
        return any(self.hint(size, symbols) >= limit for size, limit in self.limits.items())

    def nbytes(self, value: Value) -> int:
        return self.hint(value.numel) * (value.dtype.itemsize if value.dtype else 0)

    def data_sized(self, value: Value) -> bool:
        """Whether the value is a number read from a tensor, or its shape depends on one."""
        for size in value.shape:
            if type(size) is not int and size.free_symbols - self.hints.keys():
                return True
        return value.dtype is None


def where(module: str, line: str) -> str:
    """A place in the user's model, for a message."""
    return (f"module {module!r}" if module else "the model") + (f" at {line}" if line else "")


def substitute(argument: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """`argument` with each `kind` inside its lists, tuples and dicts replaced."""
    if isinstance(argument, kind):
        return replace(argument)
    if type(argument) is tuple or isinstance(argument, list):
        # Every pass comes through here for every argument, so the leaves are dealt with in place.
        items = list(argument)
        for index, item in enumerate(argument):
            if isinstance(item, kind):
                items[index] = replace(item)
            elif isinstance(item, (tuple, list, dict)):
                items[index] = substitute(item, kind, replace)
        return tuple(items) if type(argument) is tuple else items
    if isinstance(argument, dict):
        return {key: substitute(item, kind, replace) for key, item in argument.items()} if argument else {}
    return argument


def ancestors(values: Iterable[Value]) -> set[Op]:
    """The ops that `values` depend on."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        op = pending.pop().producer
        if op is not None and op not in found:
            found.add(op)
            pending += op.dependencies
    return found


def aliased(target: Any) -> bool:
    """Whether an op's result shares its first operand's memory, by its schema."""
    return hasattr(target, "overloadpacket") and _returns_alias(target)


@cache
def _returns_alias(target: Any) -> bool:
    returns = schema_of(target).returns
    return bool(returns and returns[0].alias_info)


def is_view(op: Op) -> bool:
    copies = op.target is torch.ops.aten.reshape.default and op.results[0].contiguous and not op.operands[0].contiguous
    return aliased(op.target) and not copies


def name_of(op: Op) -> str:
    """An ATen op's name without its overload; empty for any other op."""
    return op.target.overloadpacket.__name__ if getattr(op.target, "namespace", None) == "aten" else ""


def made_by(value: Any, *targets: Any) -> Op | None:
    op = value.producer if isinstance(value, Value) else None
    return op if op is not None and op.target in targets else None
