"""The inputs' sizes, some of them symbolic, and whether a later call's sizes are ones that the trace holds for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic

from autopar.capture.request import Request
from autopar.capture.symbols import Symbols
from autopar.torch_private import ConstantSource


def innermost_first(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions in the order of memory. Equal strides go as in pointwise ops: by size, then from the end."""
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim], -dim * (shape[dim] != 1)))


class Shapes:
    def __init__(self, environment: Symbols, request: Request) -> None:
        self.environment = environment
        self._symbols: dict[int, Any] = {}
        self._numbers = dict(request.symbolic)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in request.inputs.items()}
        self._strides = {name: tensor.stride() for name, tensor in request.inputs.items()}
        self._guards: Any = None
        for (name, dim), number in request.symbolic.items():
            if number not in self._symbols:
                size, source = self._shapes[name][dim], ConstantSource(f"size{number}")
                symbol = environment.create_symbol(size, source, DimDynamic.DYNAMIC)
                made: Any = environment.create_symintnode(symbol, hint=size, source=source)
                self._symbols[number] = torch.SymInt(environment.shared(made.node))
        self.hints = {self._symbols[n].node.expr: self._shapes[name][dim] for (name, dim), n in self._numbers.items()}
        self._names = {number: size.node.expr for number, size in self._symbols.items()}

    def of(self, name: str) -> list[Any]:
        shape = self._shapes[name]
        return [self._symbols.get(self._numbers.get((name, dim), -1), size) for dim, size in enumerate(shape)]

    def strides(self, name: str) -> list[Any]:
        """Strides for `of(name)` with the example's order of dimensions, gaps and broadcasts.

        They decide whether `contiguous()` and `reshape()` copy or alias.
        """
        sizes, shape, example = self.of(name), self._shapes[name], self._strides[name]
        strides: list[Any] = list(example)
        if all(type(size) is int for size in sizes):
            return strides
        dense, dense_in_example = 1, 1  # the stride that the next dimension has if it leaves no gap
        known: dict[int, Any] = {}  # strides that are equal in the example stay so
        for dim in innermost_first(shape, example):
            if example[dim]:
                strides[dim] = known.get(example[dim], dense + abs(example[dim] - dense_in_example))
                if shape[dim] != 1:
                    known[example[dim]] = strides[dim]
                    dense, dense_in_example = strides[dim] * sizes[dim], example[dim] * shape[dim]
        return strides

    def bind(self, shapes: Mapping[str, torch.Size | tuple[int, ...]]) -> dict[Any, int] | None:
        """The symbols' values for inputs of these shapes, or None if the trace does not hold for them."""
        bound: dict[int, int] = {}
        for name, traced in self._shapes.items():
            for dim, (size, expected) in enumerate(zip(shapes[name], traced)):
                number = self._numbers.get((name, dim))
                if size != (expected if number is None else bound.setdefault(number, size)):
                    return None
        if bound:
            if min(bound.values()) < 2:  # a trace takes it for granted that no symbol broadcasts or is empty
                return None
            if self._guards is None:
                text = self.environment.produce_guards_expression(list(self._symbols.values())) or "True"
                self._guards = compile(text, "<guards>", "eval")  # `generate` binds new sizes for every token
            if not self.environment.evaluate_guards_expression(self._guards, [bound[n] for n in self._symbols]):
                return None
        return {self._names[number]: size for number, size in bound.items()}

    def excluded_by(self, shapes: Mapping[str, tuple[int, ...]]) -> str:
        """The place in the model that keeps the trace from holding for these shapes, if there is one."""
        sizes = {self._names[number]: shapes[name][dim] for (name, dim), number in self._numbers.items()}
        return self.environment.excluded_by(sizes) if min(sizes.values(), default=0) >= 2 else ""
