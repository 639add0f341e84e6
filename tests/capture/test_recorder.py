"""The short cuts give the graph that torch's own modes give."""

import dataclasses

import pytest
import torch

from autopar.capture import capture, functional, recorder
from autopar.capture.request import Request
from autopar.capture.trees import flatten
from benchmarks.architectures import build


@pytest.mark.parametrize("model_type", ["gpt2", "resnet"])
def test_the_same_graph(model_type, monkeypatch):
    example = build(model_type)
    inputs, template = flatten(example.kwargs)
    request = Request(template, (), inputs, torch.device("cpu"))

    def described():
        graph = capture(example.model, request).graph
        for value in graph.values:
            value.name = str(value.index)
        records = [graph, *graph.values, *graph.ops]
        return [[repr(getattr(each, field.name)) for field in dataclasses.fields(each)] for each in records]

    short = described()
    monkeypatch.setattr(functional, "_short_cut", lambda op: None)
    monkeypatch.setattr(recorder.Recorder, "_learn", lambda *_: None)
    assert short == described()
