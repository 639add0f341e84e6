"""The Inductor back end: each run of fusable ops becomes one compiled kernel call.

Matmuls, attention and collectives stay outside, in their order: ranks must agree on the order of collectives, and
Inductor would call the same libraries for the rest. Runs with equal code, as in repeated layers, are compiled once.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.instructions import AccumulateTensor, Compute, Instruction, Restore
from autopar.ops.head import COMPILABLE
from autopar.passes.codegen.in_place import op_name
from autopar.rules.random import hashed_bits
from autopar.torch_private import inductor_compile, mark_dynamic

_STATIC_SHAPES = 2  # that a run is compiled for, before it is compiled once more for any
_VIEWS = {"reshape", "permute", "expand", "slice", "select", "split_with_sizes", "unbind", "alias"}
_FUSABLE = _VIEWS | {"sum", "mean", "amax", "amin", "cat", "stack", "slice_backward", "select_backward", "full"}
_FUSABLE |= {"_to_copy", "native_layer_norm", "native_layer_norm_backward", "constant_pad_nd", "masked_fill"}
_FUSABLE |= {"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}


class _Kernel:
    def __init__(self, module: fx.GraphModule, static_shapes: int) -> None:
        self.module, self.static_shapes, self.variants = module, static_shapes, dict[Any, Callable[..., Any]]()
        self.dynamic: Callable[..., Any] | None = None

    def function(self, number: int) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
            key = tuple([(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in args])
            return (self.variants.get(key) or self._compile(key, args))(*args)

        kernel.__name__ = f"kernel_{number}"
        return kernel

    def _compile(self, key: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
        if len(self.variants) >= self.static_shapes:
            if self.dynamic is not None:  # a compiled module has no truth value
                return self.dynamic
            self.dynamic = dynamic = torch.compile(self.module)
            return lambda *each: dynamic(*map(_marked, each, *self.variants))
        numbers = {index: x for index, x in enumerate(args) if not isinstance(x, Tensor)}
        graph, positions = fx.Graph(), [index for index in range(len(args)) if index not in numbers]
        inputs = self.module.graph.find_nodes(op="placeholder")
        given = {node: numbers[i] if i in numbers else graph.placeholder(node.name) for i, node in enumerate(inputs)}
        graph.output(graph.graph_copy(self.module.graph, given))
        # Views of one tensor may come in together. Nothing is written, so the kernel need not know.
        tensors = (args[index] for index in positions)
        examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors]
        compiled = inductor_compile(fx.GraphModule({}, graph), examples)
        self.variants[key] = (lambda *each: compiled(*[each[i] for i in positions])) if numbers else compiled
        return self.variants[key]


def _marked(x: Any, *earlier: Any) -> Any:
    """Only the sizes that have changed become symbols, or else the rows. A GPU reads vectors only at a known width."""
    if isinstance(x, Tensor):
        x = x.detach()  # The mark stays on the tensor, which may be the user's.
        for dim, size in enumerate(x.shape):
            if any(shape[dim] != size for shape, *_ in earlier) if earlier else dim == 0:
                mark_dynamic(x, dim)
    return x


@cache
def _stream_on(device: torch.device, stream: int) -> Tensor:
    return torch.full((), stream, device=device)


def _stream_like(seed: Tensor, stream: int) -> Tensor:
    return _stream_on(seed.device, stream)


_KERNELS: dict[Any, Callable[..., Any]] = {}


def fusable(instruction: Instruction | None) -> bool:
    """Whether the instruction can be part of a compiled kernel."""
    if not isinstance(instruction, Compute) or instruction.rule is None or instruction.on_host:
        return False
    target = instruction.target
    name = target.overloadpacket.__name__ if getattr(target, "namespace", None) == "aten" else ""
    plain = all(x.dtype and not x.dtype.is_complex for x in (*instruction.operands, *instruction.results))
    pointwise = bool(name) and torch.Tag.pointwise in target.tags
    return plain and (pointwise or name in _FUSABLE or target is hashed_bits)


def only_views(instruction: Any) -> bool:
    """Of a fusable instruction."""
    return getattr(instruction.target, "overloadpacket", instruction.target).__name__ in _VIEWS


def _undoes_rounding(node: fx.Node) -> bool:
    """As in `x.bfloat16().float()`. Within a kernel Inductor would leave out both casts, and so the rounding."""
    source: Any = node.args[0] if op_name(node) == "_to_copy" else None
    while isinstance(source, fx.Node) and _is_view(source):
        source = source.args[0]
    if not isinstance(source, fx.Node) or op_name(source) != "_to_copy":
        return False
    return source.kwargs.get("dtype") in (torch.bfloat16, torch.float16)


def inductor(source: fx.Graph) -> fx.Graph:
    """An op that does not need the open run goes before it, and one that does closes it.

    A small gradient's term waits for the run to close instead, so that a norm's backward pass stays one kernel.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    run: dict[fx.Node, None] = {}
    waiting, taken = list[fx.Node](), set[fx.Node]()

    def close() -> None:
        _extend(run, copies)
        taken.update(run)
        _close(list(run), graph, copies)
        copies.update({each: graph.node_copy(each, copies.__getitem__) for each in waiting})
        run.clear()
        waiting.clear()

    for node in source.nodes:
        if node in taken:
            continue
        joins = not run.keys().isdisjoint(node.all_input_nodes)
        if (_fuses(node) and (joins or not _is_view(node))) or (node.target is operator.getitem and joins):
            run[node] = None
            continue
        instruction = node.meta.get("instruction")
        if joins and isinstance(instruction, AccumulateTensor) and instruction.term.value.ndim < 2:
            waiting.append(node)
            continue
        # A term may start its bucket's reduction, so it must not pass anything else that may communicate.
        if joins or node.op == "output" or (waiting and not isinstance(instruction, Compute | Restore)):
            close()
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.target in COMPILABLE:  # its loop stays outside, and compiles the ops between its matmuls
            copies[node].update_kwarg("compiled", True)
    return graph


def _fuses(node: fx.Node) -> bool:
    return fusable(node.meta.get("instruction")) and not _undoes_rounding(node)


def _extend(run: dict[fx.Node, None], done: dict[fx.Node, fx.Node]) -> None:
    """Adds the later ops that can run now and are the only readers of a result, which then never reaches memory."""
    pending = list(run)
    while pending:
        users = [user for user in pending.pop().users if user not in run]
        node = users[0] if len(users) == 1 else None
        if node is None or node in done or not _fuses(node) or node.meta["instruction"].slots is not None:
            continue
        (result,) = node.meta["instruction"].results
        read = [x for each in node.all_input_nodes if each in run and (x := each.meta.get("local"))]
        no_larger = any(x.value.shape == result.value.shape and x.dtype.itemsize >= result.dtype.itemsize for x in read)
        if (_is_view(node) or no_larger) and all(x in run or x in done for x in node.all_input_nodes):
            run[node] = None
            pending.append(node)


def _may_copy(node: fx.Node) -> bool:
    """A reshape of a permuted tensor. A kernel can write its result in that order at no cost."""
    return op_name(node) == "reshape" and op_name(node.args[0]) == "permute"  # type: ignore[arg-type]


def _is_view(node: fx.Node) -> bool:
    """Also an element of a split; that of any other op with several results belongs with its op."""
    return _is_view(node.args[0]) if node.target is operator.getitem else op_name(node) in _VIEWS  # type: ignore[arg-type]


def _is_only_use(view: Any, run: set[fx.Node]) -> bool:
    """Whether it views a result of the run that nothing else reads. Results of a kernel must not share memory."""
    base = view.args[0]
    return base in run and not _is_view(base) and len(view.users) == len(base.users) == 1


def _close(run: list[fx.Node], graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    """Views that are used outside are made there, where they cost a call and no kernel."""
    inside: set[fx.Node] = set()
    outside: set[fx.Node] = set()
    members = set(run)
    views = {node for node in run if _is_view(node) and not (_may_copy(node) and _is_only_use(node.args[0], members))}
    for node in reversed(run):
        if node not in views or not inside.isdisjoint(node.users):
            inside.add(node)
        if any(user not in members or (user in outside and user in views) for user in node.users):
            outside.add(node)
    if sum(not _is_view(node) and node.target is not operator.getitem for node in run) < 2:
        outside = members
    else:
        results = [node for node in run if node in outside and node not in views]
        _call_kernel([node for node in run if node in inside], results, graph, copies)
    for node in run:
        if node in outside and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)


def _call_kernel(nodes: list[fx.Node], results: list[fx.Node], graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    body, inner = fx.Graph(), dict[fx.Node, fx.Node]()
    members = set(nodes)
    inputs = list({each: None for node in nodes for each in node.all_input_nodes if each not in members})
    for node in inputs:
        inner[node] = body.placeholder(f"x{len(inner)}")
    # Each draw has a number of its own. Written into the code, it would make every layer's kernel a new one.
    draws = [node for node in nodes if node.target is hashed_bits and node.args[0] not in members]
    streams = {node: body.placeholder(f"stream{index}") for index, node in enumerate(draws)}
    for node in nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), inner.__getitem__)
        if node in streams:
            args = (args[0], streams[node], *args[2:])
        inner[node] = body.create_node("call_function", node.target, args, kwargs, f"x{len(inner)}")
    body.output([inner[node] for node in results])
    code = body.python_code("self").src
    varies = any(getattr(node.meta.get("instruction"), "sized_by_data", False) for node in nodes)
    key = (code, varies, tuple((x.dims, x.layout, x.dtype) for node in inputs if (x := node.meta.get("local"))))
    if key not in _KERNELS:
        _KERNELS[key] = _Kernel(fx.GraphModule({}, body), 0 if varies else _STATIC_SHAPES).function(len(_KERNELS))
    given = [graph.call_function(_stream_like, (copies[node.args[0]], node.args[1])) for node in draws]  # type: ignore[index]
    call = graph.call_function(_KERNELS[key], (*(copies[node] for node in inputs), *given))
    call.meta["op"] = getattr(results[0].meta.get("instruction"), "op", None) if results else None  # for a profile
    for index, node in enumerate(results):
        copies[node] = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
        copies[node].meta["local"] = node.meta.get("local")
