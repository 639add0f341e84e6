"""The paths that a GPU takes, on a CPU that acts as one."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from autopar import FakeMesh
from autopar.ops import masked_attention, token_attention
from autopar.ops.token_attention import Form
from tests.padding.support import assert_like_eager, assert_same_gradients, compiled, is_packed, padded
from tests.padding.test_stock_models import BATCHES, bert
from tests.reference import llama
from tests.runtime.device import Recorder, act_as_gpu


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    return act_as_gpu(monkeypatch)


def test_every_form_of_mask_needs_no_wait_and_padding_no_bias(reads):
    forms = []
    documents = {"position_ids": torch.arange(12).expand(8, -1) % 5, "labels": padded()["labels"]}
    cases = [(llama(layers=1), BATCHES), (bert(), BATCHES[:2])]
    cases.append((llama(layers=1, use_cache=False), [documents | {"input_ids": padded()["input_ids"]}]))
    for model, batches in cases:
        model = assert_like_eager(model, FakeMesh(dp=2), *batches)
        for batch in batches:
            model.step(**batch)
            forms += [Form(x) for symbol, x in model._ran.grid.cells[0, 0].items() if symbol.name.startswith("form")]
    assert forms == [*[Form.CAUSAL] * 4, Form.HOLES, Form.FULL, Form.FULL, Form.RANGES]
    assert not reads


def test_a_cuda_graph_serves_other_batches_of_its_packed_length(reads):
    lengths = [(12, 3, 7, 4), (6, 6, 7, 7), (2, 12, 10, 2), (9, 9, 4, 4), (5, 11, 3, 7)]
    batches = [padded(each, seed=seed) for seed, each in enumerate(lengths)]
    assert_like_eager(llama(layers=1), FakeMesh(dp=1), *batches, cuda_graphs=True)
    assert (Recorder.captures, Recorder.replays) == (1, 3)


def by_documents(query, key, value, documents, scale):
    """What flash attention with cumulative lengths computes. It leaves tokens in no document unwritten."""
    bounds = documents.bounds.tolist()
    assert (
        documents.bounds.dtype == torch.int32
        and 0 <= min(sizes := documents.bounds.diff()) <= max(sizes) <= documents.longest
    )
    parts = ([x[:, :, start:stop] for x in (query, key, value)] for start, stop in pairwise(bounds))
    output = torch.cat(
        [F.scaled_dot_product_attention(*x, is_causal=True, scale=scale, enable_gqa=True) for x in parts], 2
    )
    return F.pad(output, (0, 0, 0, query.shape[2] - bounds[-1]), value=torch.nan), query[..., 0]


def by_documents_backward(tensors, logsumexp, *options):
    with torch.enable_grad():
        operands = [x.detach().requires_grad_() for x in tensors[1:4]]
        return torch.autograd.grad(by_documents(*operands, *options)[0], operands, tensors[0])


def test_cumulative_lengths(monkeypatch):
    calls = []
    monkeypatch.setattr(token_attention, "reads_values", lambda _: False)
    monkeypatch.setattr(token_attention, "is_enabled", lambda *_: True)
    monkeypatch.setattr(masked_attention, "attend_packed", lambda *args: calls.append(1) or by_documents(*args))
    monkeypatch.setattr(masked_attention, "attend_packed_backward", by_documents_backward)
    assert_like_eager(llama(layers=1), FakeMesh(dp=1), *BATCHES[:4])
    assert len(calls) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("untried", ["", "flash"])
def test_on_cuda(untried, monkeypatch):
    """In bfloat16, which flash attention needs, against the same program on all tokens."""
    monkeypatch.setenv("AUTOPAR_UNTRIED", untried)
    for make in (lambda: llama(hidden_size=256), bert):
        dense, packed = (
            compiled(make().float().cuda(), FakeMesh(dp=1), x, param_dtype=torch.bfloat16) for x in (False, True)
        )
        for batch in BATCHES:
            torch.testing.assert_close(packed.step(**batch), dense.step(**batch), rtol=2e-2, atol=0)
            assert is_packed(packed)
            assert_same_gradients(packed, dense, 3e-2)
