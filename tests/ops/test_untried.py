"""What a CPU can check of the paths behind AUTOPAR_UNTRIED. Their kernels run in tests/runtime/test_cuda.py."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F

import autopar
from autopar.ops import attention, flex_attention, host, masks, matmul
from autopar.ops.masked_attention import attend_masked, attend_masked_backward
from autopar.torch_private import FLEX_DEVICE_CHECK
from tests.ops.test_masks import described


def test_the_switch(monkeypatch):
    monkeypatch.delenv("AUTOPAR_UNTRIED", raising=False)
    assert not any(map(host.untried, host.UNTRIED))
    monkeypatch.setenv("AUTOPAR_UNTRIED", "flex, cuDNN")
    assert set(filter(host.untried, host.UNTRIED)) == {"flex", "cudnn"}
    monkeypatch.setenv("AUTOPAR_UNTRIED", "flsh")
    with pytest.raises(autopar.Error, match="Nearest: 'flash'"):
        host.untried("flex")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["window", "left padding", "documents"])
def test_flex_attention_sees_what_the_mask_shows(kind, monkeypatch):
    monkeypatch.setattr(masks, "reads_values", lambda device: False)
    monkeypatch.setattr(flex_attention, "is_enabled", lambda *_: True)
    monkeypatch.setattr(flex_attention, "_compiled", lambda function: function)
    monkeypatch.setattr(*FLEX_DEVICE_CHECK, lambda *_: None)
    torch.manual_seed(0)
    at, true = torch.arange(12)[None], torch.ones(1, 1, dtype=torch.bool)
    band, conditions = {
        "window": ((-3, 0), []),
        "left padding": ((None, 0), [("eq", torch.cat([at >= 5, at >= 0]), true)]),
        "documents": ((None, None), [("le", at % 5, at % 5), ("eq", at // 5, at // 5)]),
    }[kind]
    dense = (at - at.t() >= (band[0] or -99)) & (at - at.t() <= (99 if band[1] is None else band[1]))
    for relation, of_keys, of_queries in conditions:
        dense = dense & getattr(operator, relation)(of_keys[:, None, None], of_queries[:, None, :, None])
    operands = [torch.randn(2, heads, 12, 16, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    expected = F.scaled_dot_product_attention(*operands, dense, scale=0.3, enable_gqa=True)
    gradients = torch.autograd.grad(expected, operands, gradient := torch.randn_like(expected))
    mask = described(conditions, band, (2, 4, 12, 12))
    with torch.no_grad():
        results = attend_masked(*operands, mask, 0.3)
        found = attend_masked_backward(gradient, *operands, *results, mask, 0.3)
    assert mask.flex is not None and results[1].shape == (2, 4, 12)
    torch.testing.assert_close([results[0], *found], [expected, *gradients])
    # A finite fill lets a query that sees nothing attend to everything, which flex attention would not.
    assert described(conditions, band, (2, 4, 12, 12), fill=-1e300).flex is None and mask.fill == -math.inf


def test_the_calls_of_cudnn_fit_its_schemas():
    query, key = (torch.empty(2, heads, 128, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    output, logsumexp = attention.attend_cudnn(query, key, key, True, 0.1)
    gradients = attention.attend_cudnn_backward((output, query, key, key, output), logsumexp, True, 0.1)
    assert [x.shape for x in (output, *gradients)] == [x.shape for x in (query, query, key, key)]
    assert (logsumexp.shape, logsumexp.dtype) == ((2, 4, 128), torch.float32)


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_widening_matmuls_are_overloads_that_exist(overwrite, monkeypatch):
    """Only CUDA has their kernels, so a call that fits an overload gets as far as asking for one."""
    monkeypatch.setattr(matmul, "writes_directly", lambda *_: True)
    half = torch.ones(2, 2, dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match=r"mm\.dtype_out.*'CPU' backend"):
        matmul.matmul_into(half, half, torch.ones(2, 2), overwrite)
