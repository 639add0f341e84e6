"""Traces a model, for one way of calling it, into the joint graph of forward, loss and backward.

tensors, template = flatten({"x": x})
graph = capture(model, Request(template, ("x",), tensors, x.device)).graph
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from autopar.capture.convert import convert
from autopar.capture.guards.history import check_history
from autopar.capture.patches import LOCK
from autopar.capture.request import Key, Request
from autopar.capture.rows import Lists, NeedsRealList
from autopar.capture.shapes import Shapes
from autopar.capture.trace import Trace
from autopar.capture.trees import Template
from autopar.errors import CaptureError
from autopar.ir.graph import Graph


@dataclass(frozen=True)
class Captured:
    graph: Graph
    shapes: Shapes
    template: Template | None  # of the model's output
    differentiable: tuple[Key, ...]  # the outputs that require a gradient
    differentiated: tuple[Key, ...]  # those that the graph takes a gradient for
    watched: Mapping[str, Template]  # of the outputs of the modules that the request names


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


def _traced(model: nn.Module, request: Request) -> Trace:
    if request.symbolic:
        lists = Lists()
        try:
            return Trace(model, request, lists).run()
        except (NeedsRealList, CaptureError):
            if not lists.made:
                raise
    return Trace(model, request).run()


@without_collection()
def capture(model: nn.Module, request: Request) -> Captured:
    with LOCK:
        traced = _traced(model, request)
    graph = convert(traced, request.device)
    traced.shapes.environment.end_trace()
    check_history(model, request, traced)
    if request.guards:
        request.guards.record(traced.state.reads, request.held, traced.values_read(), traced.changed_state)
    return Captured(graph, traced.shapes, traced.template, traced.differentiable, traced.differentiated, traced.watched)
