"""From a model and one way of calling it to the joint graph."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from autopar.capture import cache
from autopar.capture.convert import convert
from autopar.capture.request import Key, Request
from autopar.capture.shapes import Shapes
from autopar.capture.trace import trace
from autopar.capture.trees import Template
from autopar.ir.graph import Graph


@dataclass(frozen=True)
class Captured:
    graph: Graph
    shapes: Shapes
    template: Template | None  # of the model's output
    differentiable: tuple[Key, ...]  # the outputs that require a gradient
    differentiated: tuple[Key, ...]  # those that the graph takes a gradient for


@contextmanager
def without_collection() -> Iterator[None]:
    """Compiling makes many objects that stay alive, and the garbage collector would visit them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():  # Counts them as old, or the next allocation would start a visit to all.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@without_collection()
def capture(model: nn.Module, request: Request) -> Captured:
    entry = cache.Entry(model, request)
    if found := entry.load():
        graph, described, reads = found
        shapes, values = Shapes(ShapeEnv(), request), []
    else:
        start = time.process_time()
        traced = trace(model, request)
        graph, shapes, reads, values = convert(traced, request.device), traced.shapes, traced.reads, traced.values_read
        described = traced.template, traced.differentiable, traced.differentiated
        if traced.self_contained and time.process_time() - start > cache.SLOWEST_UNCACHED:
            entry.store(graph, described, reads)
    if request.watch:
        request.watch.record(reads, request.held, values, changed=not found and traced.changed_state)
    return Captured(graph, shapes, *described)
