"""Ops that torch or a model picks only on CUDA, called here by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.capture.decompositions import recurrent
from autopar.torch_private import control_flow_op
from tests.reference import assert_trains_alike, prepared


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.first(x)).sin().mean()


def assert_traced_as(on_cuda, plain):
    reference, x = prepared(Model(plain)), torch.randn(4, 6, 8, dtype=torch.float64)
    (model := copy.deepcopy(reference)).function = on_cuda
    model = autopar.compile(model, autopar.FakeMesh(dp=2), strategy=autopar.Strategy(microbatches=2))
    (expected := reference(x)).backward()
    torch.testing.assert_close([model.step(x), model.first.weight.grad], [expected, reference.first.weight.grad])
    assert not model.plan.fallbacks


def test_a_pointwise_associative_scan():
    """As in transformers' Mamba and Jamba."""

    def scanned(x):
        scan = getattr(*control_flow_op("associative_scan"))
        leaves = [x.sigmoid().movedim(1, 0), x.movedim(1, 0)]
        return scan(lambda a, b, c, d: [a * c, c * b + d], leaves, additional_inputs=())[1]

    def looped(x):
        states = [x[:, 0]]
        for each in x.unbind(1)[1:]:
            states.append(each.sigmoid() * states[-1] + each)
        return torch.stack(states)

    assert_traced_as(scanned, looped)


def test_cudnns_grid_sampler():
    def operands(x):
        return x.unflatten(1, (2, 3)), x.unflatten(2, (4, 2)).tanh()

    assert_traced_as(
        lambda x: torch.cudnn_grid_sampler(*operands(x)), lambda x: F.grid_sample(*operands(x), align_corners=True)
    )


@pytest.mark.parametrize("bias", [False, True])
def test_recurrent_cells(bias):
    x, hidden, state = torch.randn(3, 4, 5, dtype=torch.float64)
    lstm, gru = (prepared(kind(5, 5, bias)) for kind in (nn.LSTMCell, nn.GRUCell))
    torch.testing.assert_close(recurrent.lstm_cell(x, (hidden, state), *lstm.parameters()), lstm(x, (hidden, state)))
    torch.testing.assert_close(recurrent.gru_cell(x, hidden, *gru.parameters()), gru(x, hidden))


def test_a_trace_does_not_flatten_an_rnns_weights(monkeypatch):
    """On CUDA that reads their addresses."""
    rnn, x = prepared(nn.GRU(8, 8, batch_first=True)), torch.randn(4, 3, 8, dtype=torch.float64)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: self.weight_ih_l0.data_ptr())
    assert_trains_alike(rnn, autopar.FakeMesh(dp=2), (x,), steps=1, loss_fn=lambda output, _: output[0].sin().sum())
