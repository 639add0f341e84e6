"""Whether a forward that caches tensors computes the same whatever it was called with before.

    if length > self.longest:
        self.longest, self.table = length, make_table(length)
    return x + self.table[:length]

Each trace fills such a cache afresh. That is right only if `make_table(100)[:10]` equals `make_table(10)`. So from the
second shape on, the forward is traced for each shape alone, and for one after the other as eager mode would run them.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar.capture.constants import Constants, origins
from autopar.capture.guards.repetition import IDENTITIES, value_numbers
from autopar.capture.request import Key, Request
from autopar.capture.shapes import Shapes
from autopar.capture.trace import Trace
from autopar.errors import CaptureError
from autopar.torch_private import untraced

aten = torch.ops.aten
Inputs = Mapping[str, Tensor]
_LOOK_UPS = (aten.index.Tensor, aten.index_select.default, aten.embedding.default)
_LARGEST = 1 << 28  # elements of a cached tensor that are worth comparing


def check_history(model: nn.Module, request: Request, traced: Trace) -> None:
    """Raises if the program for `request`, or an earlier one, would miss an effect of the order of the calls."""
    if (guards := request.guards) is None:
        return
    earlier = [inputs for inputs in guards.inputs if _kinds(inputs) == _kinds(request.inputs)]
    earlier = [*earlier[:1], *sorted(earlier, key=lambda inputs: sum(x.numel() for x in inputs.values()))[-1:]]
    if cache := traced.cache() or guards.cache:
        calls = {_shapes(x): x for x in (*earlier, request.inputs, *_another_size(request, traced.shapes))}
        if len(calls) > 1:
            _Replayer(model, replace(request, symbolic={}, differentiate=()), list(calls.values()), cache).run()
    guards.cache = cache
    guards.inputs = [x for x in guards.inputs if _kinds(x) != _kinds(request.inputs)] + [*earlier, request.inputs]


def _kinds(inputs: Inputs) -> list[Any]:
    return [(name, x.dtype, x.ndim, x.requires_grad) for name, x in inputs.items()]


def _shapes(inputs: Inputs) -> tuple[Any, ...]:
    return tuple(tuple(x.shape) for x in inputs.values())


def _another_size(request: Request, shapes: Shapes) -> Iterator[Inputs]:
    """Other inputs that a symbolic trace will serve without being traced for."""
    for resize in (lambda n: 2 * n, lambda n: n // 2, lambda n: n + 1, lambda n: n - 1) if request.symbolic else ():
        sizes = {
            name: tuple(resize(n) if (name, dim) in request.symbolic else n for dim, n in enumerate(x.shape))
            for name, x in request.inputs.items()
        }
        if shapes.bind(sizes) is not None:
            yield {name: torch.empty(sizes[name], dtype=x.dtype, device="meta") for name, x in request.inputs.items()}
            return


class _Replayer(Trace):
    def __init__(self, model: nn.Module, request: Request, calls: list[Inputs], cache: str) -> None:
        super().__init__(model, request)
        self.calls, self.place = calls, cache

    def _call(self, inputs: Inputs) -> dict[Key, fx.Node]:
        self.shapes = Shapes(self.shapes.environment, replace(self.request, inputs=inputs))
        return self.step_again()

    def steps(self, fakes: list[Tensor]) -> None:
        alone, pairs = [], []
        with suppress(Exception):  # Then eager mode has no result for these calls in this order to differ from.
            for inputs in self.calls:
                alone.append(self._call(inputs))
                self.state.restore()
            for inputs, fresh in [*zip(self.calls, alone)] * 2:
                pairs.append((inputs, fresh, self._call(inputs)))
        comparison = _Comparison(self)
        for inputs, fresh, later in pairs:
            if fresh.keys() != later.keys() or not all(comparison.alike(fresh[key], later[key]) for key in fresh):
                raise CaptureError(
                    f"{self.place}, so that the result for inputs of the shapes {list(_shapes(inputs))} depends on "
                    "which came before them, and a compiled program keeps no such cache. Compute it from the present "
                    "input alone, or once in __init__ for the longest input."
                )


class _Comparison:
    """Whether two nodes do the same to the data. What no data affects is compared by its values."""

    def __init__(self, trace: Trace) -> None:
        root, graph, varying = trace.tracer.root, trace.tracer.graph, trace.varying()
        self.numbers = value_numbers(root, graph, trace.sources)
        self.varying = {node for node, key in trace.sources.items() if key in varying}
        self.real = {node: trace.real[key] for node, key in trace.sources.items() if node not in self.varying}
        self.constants = Constants(root, trace.sources, _LARGEST)
        self.compared: set[Any] = set()

    def alike(self, first: fx.Node, second: fx.Node) -> bool:
        pending = [(first, second, False)]
        while pending:
            a, b, looked_up = pair = pending.pop()
            if self.numbers[a] == self.numbers[b] or pair in self.compared:
                continue
            self.compared.add(pair)
            if a.target in IDENTITIES or b.target in IDENTITIES:
                pending.append((_source(a), _source(b), looked_up))
            elif self.varying.isdisjoint(sources := origins([a, b])):
                if not self._equal_values(a, b, sources, looked_up):
                    return False
            elif a.op == "call_function" and _signature(a) == _signature(b):
                operands = enumerate(zip(_operands(a), _operands(b)))
                pending += [(x, y, index == 0 and a.target in _LOOK_UPS) for index, (x, y) in operands]
            else:
                return False
        return True

    def _equal_values(self, a: fx.Node, b: fx.Node, sources: set[fx.Node], looked_up: bool) -> bool:
        with untraced():
            self.constants.values |= {node: _example(self.real[node], node) for node in sources & self.real.keys()}
            x, y = self.constants.value(a), self.constants.value(b)
            if not isinstance(x, Tensor) or not isinstance(y, Tensor) or (x.dtype, x.ndim) != (y.dtype, y.ndim):
                return False
            if looked_up:  # A longer table gives the same rows.
                common = tuple(slice(min(sizes)) for sizes in zip(x.shape, y.shape))
                x, y = x[common], y[common]
            # A vectorised kernel may round an element differently in a longer tensor.
            error = 4 * torch.finfo(x.dtype).eps if x.is_floating_point() or x.is_complex() else 0
            return x.shape == y.shape and torch.allclose(x, y, error, error, equal_nan=True)


def _example(tensor: Tensor, node: fx.Node) -> Tensor:
    """A buffer's values; or made-up ones, the same each time, if it is sharded or has none yet."""
    like = node.meta["val"]
    if type(tensor) is Tensor and not tensor.is_meta:
        return tensor.to(like.device)
    return (torch.arange(like.numel(), device=like.device).sin() + 2).view(like.shape).to(like.dtype)


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target in IDENTITIES else node


def _operands(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def _signature(node: fx.Node) -> Any:
    return node.target, str(fx.node.map_arg((node.args, node.kwargs), lambda _: "operand"))
