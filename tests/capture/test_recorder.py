"""The short cuts give the graph that torch's own modes give."""

import pytest
import torch

from autopar.capture import capture, functional, recorder
from autopar.capture.encoding import encode_graph
from autopar.capture.request import Request
from autopar.capture.trees import flatten
from benchmarks.architectures import build


@pytest.mark.parametrize("model_type", ["gpt2", "resnet"])
def test_the_same_graph(model_type, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE", "off")
    example = build(model_type)
    inputs, template = flatten(example.kwargs)
    request = Request(template, (), inputs, torch.device("cpu"))

    def described():
        graph = capture(example.model, request).graph
        for value in graph.values:
            value.name = ""
        return encode_graph(graph)

    short = described()
    monkeypatch.setattr(functional, "_short_cut", lambda op: None)
    monkeypatch.setattr(recorder.Recorder, "_learn", lambda *_: None)
    assert short == described()
