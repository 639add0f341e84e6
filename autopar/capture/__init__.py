"""From a model and one way of calling it to the joint graph."""

from dataclasses import dataclass

from torch import nn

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


def capture(model: nn.Module, request: Request) -> Captured:
    traced = trace(model, request)
    graph = convert(traced, request.device)
    return Captured(graph, traced.shapes, traced.template, traced.differentiable, traced.differentiated)
