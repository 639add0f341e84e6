"""`flex_attention` trains on any device. Eager mode has no backward for it on a CPU, so gradients come from a twin."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import autopar
from tests.reference import llama, text_batch

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")


def written_out(query, key, value, mask_mod, score_mod):
    b, h, q, k = torch.meshgrid(*map(torch.arange, (*query.shape[:3], key.shape[2])), indexing="ij")
    scores = query @ key.repeat_interleave(2, 1).mT / 4
    scores = (score_mod(scores, b, h, q, k) if score_mod else scores).masked_fill(~mask_mod(b, h, q, k), -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    return (scores.softmax(-1) * ~blind) @ value.repeat_interleave(2, 1), scores.logsumexp(-1).masked_fill(
        blind[..., 0], -math.inf
    )


def with_flex(query, key, value, mask_mod, score_mod):
    mask = create_block_mask(mask_mod, *query.shape[:3], key.shape[2], device="cpu")
    output, extras = flex_attention(
        query, key, value, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    return output, extras.lse


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.projection, self.slopes = nn.Linear(4, 128), nn.Parameter(torch.rand(4))
        self.kind, self.attend = kind, with_flex

    def forward(self, x, ids):
        def mask_mod(b, h, q, k):
            if self.kind == "by head":
                return k <= q + h
            return (k <= q) & (ids[b, q] == ids[b, k]) & (ids[b, k] > 0)

        def sloped(score, b, h, q, k):
            return score + self.slopes[h] * (k - q)

        operands = self.projection(x).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        output, logsumexp = self.attend(*operands, mask_mod, sloped if self.kind == "sloped" else None)
        return (output * logsumexp.sigmoid()[..., None] if self.kind == "sinks" else output).sin().mean()


@pytest.mark.parametrize("kind", ["packed", "by head", "sloped", "sinks"])
def test_against_one_device(kind):
    torch.manual_seed(0)
    reference, arguments = Attention(kind), (torch.randn(4, 9, 4), torch.randint(3, (4, 9)))
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2, tp=2))
    loss = model.step(*arguments)
    assert any(value.shape.count(9) > 1 for value in model.executable.graph.values) == (kind != "packed")
    with torch.no_grad():
        torch.testing.assert_close(loss, reference(*arguments))
    reference.attend = written_out
    reference(*arguments).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, reference)))


def test_a_stock_model():
    ids = text_batch(4, 9)["input_ids"]
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(9).expand(4, -1) % 4, "use_cache": False}
    model = autopar.compile(llama(attn_implementation="flex_attention"), autopar.FakeMesh(dp=2))
    torch.testing.assert_close(model.step(**batch), llama()(**batch).loss)
    for length in (7, 5):
        batch |= {name: batch[name][:, :length].contiguous() for name in ("input_ids", "labels", "position_ids")}
        torch.testing.assert_close(model.step(**batch), llama()(**batch).loss)
    assert any("masked_attention" in op.name for op in model.executable.graph.ops)


class Given(nn.Linear):
    def forward(self, x, mask):
        return flex_attention(*[super().forward(x)] * 3, block_mask=mask).sum()


def documents(ids):
    return create_block_mask(lambda b, h, q, k: ids[b, q] == ids[b, k], 4, None, 9, 9, "cpu")


def test_a_mask_that_is_passed_in_is_followed_from_call_to_call():
    reference, x = Given(4, 16), torch.randn(4, 1, 9, 4)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2))
    for mask in (None, *map(documents, torch.randint(3, (3, 4, 9)))):
        with torch.no_grad():
            torch.testing.assert_close(model(x, mask), reference(x, mask))


def test_blocks_alone_are_refused():
    mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 2).int(), torch.arange(2).int().expand(1, 1, 2, 2), BLOCK_SIZE=4)
    with pytest.raises(autopar.Error, match="BlockMask with no mask_mod"):
        autopar.compile(Given(4, 16), autopar.FakeMesh(dp=2)).step(torch.randn(4, 1, 8, 4), mask)
