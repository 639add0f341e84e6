"""The tiles of a described mask give what torch's attention gives under the dense mask, and skip what it hides."""

import math
import operator
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from autopar.ops import masks, packed_attention
from autopar.ops.masked_attention import attend_masked, attend_masked_backward
from autopar.ops.sharded_masks import sharded_mask


def described(conditions, band, shape, fill=-math.inf, runs=None, device="cpu"):
    """`conditions` are (relation, the keys' vector, the queries'), and `shape` is (samples, heads, queries, keys)."""
    vectors = [x.to(device) for _, *pair in conditions for x in pair]
    description = vectors, ["bk", "bq"] * len(conditions), [each[0] for each in conditions], band, fill
    like = torch.empty(0, device=device)
    arguments = like, *description, torch.float64, (*shape[:3], 2), shape[3]
    return sharded_mask(*arguments, runs) if runs else masks.described_mask(*arguments)


def random_vector(draw, samples, length):
    values = torch.randint(draw.choice([1, 2, 4, 30]), (draw.choice([1, samples]), length))
    restarts = torch.arange(length) % draw.randint(1, 12)
    extreme = (values % 2 * 2 - 1) * (2**63 - 1)
    return draw.choice([values, values.sort().values, values.sort().values, restarts[None], extreme])


def checked_random_masks():
    draw, made = random.Random(0), []
    torch.manual_seed(0)
    for _ in range(600):
        keys = draw.randint(1, 24)
        ends = sorted(draw.sample(range(keys + 1), draw.choice([2, 4]) if keys > 2 else 2))
        runs = draw.choice([None, list(zip(ends[::2], ends[1::2]))])
        own = torch.cat([torch.arange(*run) for run in runs or [(0, draw.choice([keys, ends[-1]]))]])
        queries = len(own)
        band = draw.choice([None, None, draw.randint(-9, 2)]), draw.choice([None, 0, 0, draw.randint(-3, 9)])
        vectors = [random_vector(draw, 3, keys) for _ in range(draw.randint(0, 2))]
        conditions = [(draw.choice(["eq", "eq", *masks.ORDERS]), x, x[:, own]) for x in vectors]
        if draw.random() < 0.4:
            conditions.append(("eq", random_vector(draw, 3, keys) > 0, torch.ones(1, 1, dtype=torch.bool)))
        distance = torch.arange(keys) - torch.arange(keys)[own, None]
        dense = (distance >= (-99 if band[0] is None else band[0])) & (distance <= (99 if band[1] is None else band[1]))
        for relation, of_keys, of_queries in conditions:
            dense = dense & getattr(operator, relation)(of_keys[:, None, None], of_queries[:, None, :, None])
        fill = draw.choice([-math.inf, -math.inf, -1e300])
        sizes = ((4, queries), (2, keys), (2, keys))
        operands = [torch.randn(3, *size, 8, dtype=torch.float64, requires_grad=True) for size in sizes]
        bias = torch.zeros(dense.shape, dtype=torch.float64).masked_fill(~dense, fill)
        expected = F.scaled_dot_product_attention(*operands, bias, enable_gqa=True)
        gradient = torch.randn_like(expected)
        gradients = torch.autograd.grad(expected, operands, gradient)
        mask = described(conditions, band, (3, 4, queries, keys), fill, runs)
        with torch.no_grad():
            results = attend_masked(*operands, mask, None)
            found = attend_masked_backward(gradient, *operands, *results, mask, None)
        torch.testing.assert_close([results[0], *found], [expected, *gradients])
        made.append(mask)
    return made


def flash_forward(query, key, value, bounds, _, longest, *options, scale):
    """What CUDA's kernel is documented to do. Its meta kernel checks the call, and gives the results' shapes."""
    arguments = [x.to("meta") for x in (query, key, value, bounds, bounds)]
    shapes = torch.ops.aten._flash_attention_forward(*arguments, longest, *options, scale=scale)
    assert bounds.dtype == torch.int32 and longest == bounds.diff().max()
    documents = ([x[start:stop].transpose(0, 1) for x in (query, key, value)] for start, stop in pairwise(bounds))
    outputs = [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in documents]
    return torch.cat(outputs, 1).transpose(0, 1), torch.arange(shapes[1].numel()).view(shapes[1].shape)


def flash_backward(gradient, query, key, value, output, logsumexp, *options, scale):
    arguments = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in (output, logsumexp, *options)]
    torch.ops.aten._flash_attention_backward(*(x.to("meta") for x in (gradient, query, key, value)), *arguments)
    with torch.enable_grad():
        operands = [x.detach().requires_grad_() for x in (query, key, value)]
        again = flash_forward(*operands, *options[:-2], False, scale=scale)
    torch.testing.assert_close(again, (output, logsumexp))
    return torch.autograd.grad(again[0], operands, gradient)


@pytest.mark.parametrize("way", ["one tile", "by sample", "samples together", "as on a GPU", "flash by documents"])
def test_random_masks(way, monkeypatch):
    monkeypatch.setattr(masks, "_FEWEST_QUERIES", 2)
    monkeypatch.setattr(masks, "_FEW_SCORES", math.inf if way == "one tile" else 0)
    monkeypatch.setattr(masks, "_KEPT_BIAS", 50)
    monkeypatch.setattr(masks, "LARGEST_BIAS", 400)
    monkeypatch.setattr(masks, "reads_values", lambda device: way not in ("as on a GPU", "flash by documents"))
    monkeypatch.setattr(masks, "is_enabled", lambda *_: way == "flash by documents")
    kernels = SimpleNamespace(_flash_attention_forward=flash_forward, _flash_attention_backward=flash_backward)
    monkeypatch.setattr(packed_attention, "aten", kernels)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64 if way == "samples together" else 1)
    assert any(mask.documents for mask in checked_random_masks()) == (way == "flash by documents")


def spans(mask):
    assert not any(tile.biased for tile in mask.tiles)
    return [
        (tile.queries.start, tile.queries.stop, tile.keys.start, tile.keys.stop, tile.causal) for tile in mask.tiles
    ]


def test_documents_and_padding_need_no_bias(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    at, true = torch.arange(512)[None], torch.ones(1, 1, dtype=torch.bool)
    packed = described([("le", at % 200, at % 200), ("eq", at // 200, at // 200)], (None, None), (1, 2, 512, 512))
    assert spans(packed) == [(0, 200, 0, 200, True), (200, 400, 200, 400, True), (400, 512, 400, 512, True)]
    padding = [("eq", torch.cat([at >= 100, at < 300]), true)]
    assert spans(described(padding, (None, 0), (2, 2, 512, 512))) == [
        (100, 512, 100, 512, True),
        (0, 512, 0, 300, True),
    ]
    assert spans(described(padding, (None, None), (2, 2, 512, 512))) == [
        (0, 512, 100, 512, False),
        (0, 512, 0, 300, False),
    ]
    assert spans(described([("eq", at >= 0, true)], (None, 0), (2, 2, 512, 512))) == [(0, 512, 0, 512, True)]


def test_a_window_costs_little_more_than_it_shows():
    tiles = described([], (-255, 0), (1, 2, 4096, 4096)).tiles
    assert sum((x.queries.stop - x.queries.start) * (x.keys.stop - x.keys.start) for x in tiles) < 1.3 * 4096 * 256


def test_the_host_reads_nothing_unless_vectors_may_leave_the_mask_causal():
    """The meta device raises where a GPU would be waited for."""
    padding, shape = [("eq", torch.ones(2, 64), torch.ones(1, 1))], (2, 2, 64, 64)
    assert spans(described([], (-4095, 0), shape, device="meta")) == [(0, 64, 0, 64, True)]
    for conditions, band in (([], (-7, 0)), (padding, (None, None))):
        mask = described(conditions, band, shape, device="meta")
        assert [mask.bias(tile).shape[-1] for tile in mask.tiles] == [64]
