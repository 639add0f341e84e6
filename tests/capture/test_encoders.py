"""`nn.TransformerEncoder` gives eager mode's values at padded positions too."""

import copy

import pytest
import torch
from torch import nn

import autopar
from tests.reference import assert_close, prepared

AT_END = torch.arange(4) >= torch.tensor([[4], [2], [1], [3]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(4), "mask_check": False}], ids=["default", "unchecked"])
def test_padded_positions_in_eval_mode(options):
    torch.manual_seed(0)
    reference = prepared(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 1, **options))
    model = autopar.compile(copy.deepcopy(reference.eval()), autopar.FakeMesh(dp=2))
    x, inside = torch.randn(4, 4, 4, dtype=torch.float64), AT_END.clone()
    inside[0, 1] = True
    for gradients, padding in [(False, AT_END), (False, inside), (False, AT_END * -2.0), (True, AT_END)]:
        padding = padding.double() if padding.is_floating_point() else padding
        with torch.set_grad_enabled(gradients):
            found, expected = (each(x, src_key_padding_mask=padding).detach() for each in (model, reference))
        assert_close(found, expected, "output", 1e-9)
