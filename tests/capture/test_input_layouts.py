"""A traced input is laid out in memory as the request's is, so the same calls copy and the same calls alias."""

import pytest
import torch
from torch import nn

from autopar.capture import capture
from autopar.capture.request import Request
from autopar.capture.trees import flatten

LAYOUTS = {
    "dense": lambda: torch.ones(2, 3, 4, 5),
    "transposed": lambda: torch.ones(2, 4, 3, 5).transpose(1, 2),
    "channels last": lambda: torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "with gaps": lambda: torch.ones(2, 3, 6, 5)[:, :, :4],
    "every other": lambda: torch.ones(2, 3, 4, 10)[..., ::2],
    "broadcast": lambda: torch.ones(2, 1, 4, 5).expand(2, 3, 4, 5),
    "a dimension of one": lambda: torch.ones(2, 3, 4, 5)[:, :1],
}


class Aliases(nn.Module):
    def forward(self, x):
        results = [x.flatten(dim, dim + 1) for dim in range(3)]
        results += [x.contiguous(), x.contiguous(memory_format=torch.channels_last)]
        self.report([result is x or result._base is not None for result in results])
        return x * 2


@pytest.mark.parametrize("symbolic", [{}, {("x", 2): 0}])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_alias_as_in_eager_mode(layout, symbolic, capsys):
    model, x = Aliases(), LAYOUTS[layout]().detach()
    model.report = print
    model(torch.empty_strided(x.shape, x.stride()))
    tensors, template = flatten({"x": x})
    capture(model, Request(template, ("x",), tensors, x.device, False, True, (), symbolic=symbolic))
    eager, traced = capsys.readouterr().out.splitlines()
    assert traced == eager
