"""Tags each traced node with its module and source line, and each backward node with its forward nodes.

A forward node records autograd's sequence number. Hooks on autograd's own nodes then say which number is being
differentiated, and which gradients it was given.
"""

import itertools
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import fx, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import record_function

from autopar.capture.guards.tables import is_users
from autopar.capture.patches import patched, swapped
from autopar.ir.graph import where
from autopar.torch_private import (
    CHECKPOINT_GENERATORS,
    FunctionalTensor,
    next_sequence_number,
    sequence_number,
    version_of,
)


class Tag(NamedTuple):
    module: str
    line: str
    backward: bool
    checkpoint: int
    sequence: int | None  # of the autograd node that it made, or that it runs
    ranges: tuple[str, ...] = ()  # the modules and the `record_function` blocks that it is in, outermost first
    hooked: int | None = None  # in a tensor's hook, the sequence number of the node that made the tensor


def users_line(frames: Iterable[tuple[Any, int]] = ()) -> str:
    """The user's innermost line, or else torch.nn's, in `frames` (innermost first) or in the present stack."""
    in_torch = ""
    for frame, line in frames or stack():
        code = frame.f_code
        if code is traced_call.__code__:
            break
        if is_users(code.co_filename):
            return f"{code.co_filename}:{line}"
        if code.co_name == "forward":
            in_torch = in_torch or f"{code.co_filename}:{line}"
    return in_torch


def traced_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Marks where the user's frames begin."""
    return function(*args, **kwargs)


def stack() -> Iterator[tuple[Any, int]]:
    return traceback.walk_stack(sys._getframe(1))


@contextmanager
def _saving_apart() -> Iterator[None]:
    """Eager mode recomputes what a checkpoint saves, so a write after the region must not reach it."""
    saved: list[tuple[Any, int]] = []

    def pack(x: torch.Tensor) -> int:
        saved.append((x, version_of(x)))
        return len(saved) - 1

    def unpack(index: int) -> torch.Tensor:
        x, version = saved[index]
        if version_of(x) != version:  # With hooks, autograd leaves this check to them.
            raise RuntimeError("a checkpointed function writes in place to a tensor that its backward pass needs")
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    # Not when they are saved: rrelu saves its noise first, and then fills it.
    for index, (x, version) in enumerate(saved):
        if type(x) is FunctionalTensor and version_of(x) == version:
            apart = FunctionalTensor.to_functional(x.from_functional())
            saved[index] = apart, version_of(apart)


class Provenance:
    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.modules = [""]
        self.tags: dict[fx.Node, Tag] = {}
        self.gradients: dict[int, list[Any]] = defaultdict(list)  # by sequence number, those that its node was given
        self.backward = False
        self._thread = threading.get_ident()  # Global hooks are called in every thread.
        self._differentiating: int | None = None
        self._open: list[tuple[Any, str]] = []  # each range, with the module or the block that opened it
        self._ranges: tuple[str, ...] = ()
        self._called: nn.Module | None = None
        self._in_hook: list[fx.Node] = []
        self._checkpoint, self._checkpoints = 0, itertools.count(1)

    def place(self) -> str:
        """Where the traced code now is, for a message."""
        return where(self.modules[-1], users_line())

    def tag(self, node: fx.Node) -> None:
        if self.backward:
            tag = self.tags[node] = Tag("", users_line(), True, 0, self._differentiating, self._ranges)
            if tag.line and tag.sequence is None:
                self._in_hook.append(node)
        else:
            line, sequence = users_line(), next_sequence_number() - 1
            self.tags[node] = Tag(self.modules[-1], line, False, self._checkpoint, sequence, self._ranges)

    @contextmanager
    def tagging(self, tracer: Any, made: Callable[[fx.Node], None]) -> Iterator[None]:
        """`made` is called with each new node that fetches a constant."""
        graph, create = tracer.graph, tracer.graph.create_node

        def create_node(*args: Any, **kwargs: Any) -> fx.Node:
            node = create(*args, **kwargs)
            self.tag(node)
            if node.op == "get_attr":
                made(node)
            return node

        with ExitStack() as stack:
            stack.enter_context(swapped(graph, "create_node", create_node))
            stack.enter_context(swapped(tracer, "call_module", self._call))
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            stack.enter_context(register_module_forward_hook(self._leave))
            stack.enter_context(patched(record_function, "__enter__", lambda block: self._begin(block, block.name)))
            stack.enter_context(patched(record_function, "__exit__", self._end))
            # A checkpoint only tags its ops: run twice, it would draw its random numbers twice.
            checkpoint = torch.utils.checkpoint
            for name in CHECKPOINT_GENERATORS:
                if hasattr(checkpoint, name):
                    stack.enter_context(patched(checkpoint, name, self._region))
            stack.enter_context(patched(checkpoint.CheckpointFunction, "apply", self._reentrant))
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self._thread:
            self.modules.append(self.names.get(id(module), self.modules[-1]))
            self._begin(module, self.names.get(id(module), ""))

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if threading.get_ident() == self._thread and module is not self._called:
            self.modules.pop()
            self._end(module)

    def _call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A module's own forward hooks run after the global one, and belong to it as well. So it is left here."""
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        outer, self._called, depth = self._called, module, len(self.modules)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._called = outer
        del self.modules[depth:]
        self._end(module)
        return output

    def _begin(self, owner: Any, name: str) -> Any:
        if name:
            self._open.append((owner, name))
            self._ranges += (name,)
        return owner

    def _end(self, owner: Any, *_: Any) -> None:
        """Ranges need not nest: one hook may begin a block, and another end it."""
        for index in reversed(range(len(self._open))):
            if self._open[index][0] is owner:
                del self._open[index]
                self._ranges = self._ranges[:index] + self._ranges[index + 1 :]
                break

    def _region(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        outer, self._checkpoint = self._checkpoint, self._checkpoint or next(self._checkpoints)
        with _saving_apart():
            yield
        self._checkpoint = outer

    def _reentrant(self, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        for _ in self._region():
            output = function(*args)
        return output

    def start_backward(self, roots: list[torch.Tensor]) -> None:
        self.backward = True
        pending, seen = [root.grad_fn for root in roots], set()
        while pending:
            node: Any = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                node.register_prehook(partial(self._before, sequence_number(node)))
                node.register_hook(self._after)
                pending += [following for following, _ in node.next_functions]

    def _before(self, sequence: int, gradients: Any) -> None:
        self._differentiating = sequence
        while self._in_hook:
            node = self._in_hook.pop()
            self.tags[node] = self.tags[node]._replace(hooked=sequence)
        self.gradients[sequence] += [gradient for gradient in gradients if gradient is not None]

    def _after(self, *_: Any) -> None:
        # What runs between two nodes sums gradients, and differentiates nothing.
        self._differentiating = None
