"""Masks made of positions and per-token vectors are described, any other stays dense, and both match eager mode."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopar
from autopar.ops import masks
from tests.ranks import run_ranks
from tests.reference import assert_trains_alike, gpt2, llama, prepared, text_batch

LOWEST = torch.finfo(torch.float64).min


def small_tiles(patch):
    patch(masks, "_FEW_SCORES", 0)
    patch(masks, "_FEWEST_QUERIES", 2)


@pytest.fixture(autouse=True)
def _tiles_for_short_sequences(monkeypatch):
    small_tiles(monkeypatch.setattr)


def of_keys(vector):
    return vector[:, None, None, :]


def of_queries(vector):
    return vector[:, None, :, None]


def same(ids):
    return of_queries(ids) == of_keys(ids)


def square(k, value=True):
    return torch.full((k.shape[0], k.shape[0]), value, dtype=torch.bool if value is True else torch.float64)


def additive(mask, shown, hidden):
    return torch.where(mask, torch.full((), shown, dtype=torch.float64), hidden)


def steps(k, first):
    """Document ids as Hugging Face finds them, of positions that follow `first`."""
    ids = (torch.diff(k, prepend=k[:1] + first) != 1).cumsum(0)
    return ids[:, None] == ids


# Each takes the queries' positions as a column, the keys' as a row, and ids that have holes and repeats.
PLAIN = {
    "causal": lambda q, k, ids: k <= q,
    "tril": lambda q, k, ids: square(k).tril(),
    "not triu": lambda q, k, ids: ~square(k).triu(1),
    "-inf above": lambda q, k, ids: square(k, -math.inf).triu(1),
    "one document": lambda q, k, ids: steps(k, -1) & (k[k] <= k[q]),
    "everything": lambda q, k, ids: (q >= 0).expand(-1, k.shape[0]),
}
DESCRIBED = {
    "strictly causal": lambda q, k, ids: k < q,
    "anticausal": lambda q, k, ids: (k <= q).t(),
    "window": lambda q, k, ids: (k <= q) & (q - k < 3),
    "both ways": lambda q, k, ids: (q - k).abs() <= 2,
    "diagonal": lambda q, k, ids: q + 1 == k,
    "padded": lambda q, k, ids: (k <= q) & of_keys(ids > 0),
    "padded alone": lambda q, k, ids: of_keys(ids).expand(-1, 1, k.shape[0], -1).bool(),
    "padded queries": lambda q, k, ids: ~((k > q) | of_queries(ids == 0)),
    "packed": lambda q, k, ids: (k <= q) & same(ids),
    "packed, by sample last": lambda q, k, ids: (ids.t()[:, None] == ids.t()).permute(2, 0, 1)[:, None],
    "by positions": lambda q, k, ids: (of_keys(ids) <= of_queries(ids)) & (of_queries(ids - 2) < of_keys(ids)),
    "chunks": lambda q, k, ids: (k <= q) & (k // 4 == q // 4),
    "a broken range": lambda q, k, ids: steps(k, 0) & (k[k - 1] <= k[q - 1]),
    "masked_fill": lambda q, k, ids: torch.zeros_like(of_keys(ids), dtype=torch.float64).masked_fill(
        of_keys(ids == 0), -math.inf
    ),
    "the lowest float": lambda q, k, ids: additive((k <= q) & of_keys(ids > 0), 0, LOWEST),
}
DENSE = {
    "a prefix": lambda q, k, ids: (k <= q) | (k < 3),
    "not both": lambda q, k, ids: ~((k > q) & of_keys(ids > 0)),
    "other documents": lambda q, k, ids: ~same(ids),
    "far apart": lambda q, k, ids: (q - k).abs() > 2,
    "dilated": lambda q, k, ids: (q - k) % 2 == 0,
    "a sum": lambda q, k, ids: q + k < 9,
    "by head": lambda q, k, ids: k <= q + torch.arange(4)[:, None, None],
    "floats": lambda q, k, ids: of_keys(ids / ids) <= of_queries(ids / ids),
    "above a mask": lambda q, k, ids: ~same(ids).tril(),
    "a mild penalty": lambda q, k, ids: additive(k <= q, 0, -3.0),
    "a reward": lambda q, k, ids: additive(k <= q, 1, -math.inf),
    "-inf below and ones": lambda q, k, ids: square(k, 1.0).tril(),
}
MASKS = PLAIN | DESCRIBED | DENSE


class Attention(nn.Module):
    def __init__(self, mask, layers=1):
        super().__init__()
        self.layers, self.mask = nn.ModuleList(nn.Linear(4, 16) for _ in range(layers)), mask

    def forward(self, x, ids):
        positions = torch.arange(x.shape[1])
        mask = self.mask(positions[:, None], positions, ids)
        for layer in self.layers:
            q, k, v = (each.unflatten(-1, (-1, 2)).transpose(1, 2) for each in layer(x).split([8, 4, 4], -1))
            mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            x = x + mixed.transpose(1, 2).flatten(2).unflatten(-1, (2, 4)).sum(2)
        return x.sin().mean()


def batch(length=11, seed=0):
    """Padded on the left, padded on the right, all padding, and at random."""
    torch.manual_seed(seed)
    ids = torch.randint(4, (4, length))
    ids[0], ids[1], ids[2] = ids[0].sort().values, ids[1].sort(descending=True).values, 0
    return torch.randn(4, length, 4).double(), ids


def forms(model):
    """How the attention ops of the latest program get their masks."""
    ops = [op for op in model.executable.graph.ops if "attention" in op.name]
    return {"described" if "masked" in op.name else "dense" if op.arguments["mask"] else "plain" for op in ops}


@pytest.mark.parametrize("name", MASKS)
def test_against_one_device(name):
    arguments = batch()
    model = assert_trains_alike(prepared(Attention(MASKS[name])), autopar.FakeMesh(dp=2), arguments, steps=1)
    assert forms(model) == {"plain" if name in PLAIN else "described" if name in DESCRIBED else "dense"}
    if name not in DENSE:
        assert not [value for value in model.executable.graph.values if value.shape.count(11) > 1]


def windows_in_documents(q, k, ids):
    return (k <= q) & (k > q - 4) & same(ids) & of_keys(ids > 0)


LAYOUTS = {
    "queries": ({"s": 3}, {"shardings": {"x": (None, "s", None)}, "search": "none"}),
    "heads": ({"tp": 2, "dp": 2}, {"shardings": {"*.weight": ("tp", None)}, "microbatches": 2}),
    "empty shards": ({"dp": 3}, {"microbatches": 2}),
    "recomputed": ({"dp": 2}, {"recompute": True}),
    "pipeline": ({"pp": 2}, {"microbatches": 2, "schedule": "zb-v"}),
}


@pytest.mark.parametrize("mask", [windows_in_documents, DESCRIBED["window"]], ids=["vectors", "band"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, mask):
    (mesh, options), arguments = LAYOUTS[name], batch()
    model = assert_trains_alike(prepared(Attention(mask, 4)), autopar.FakeMesh(**mesh), arguments, steps=1, **options)
    assert forms(model) == {"described"}


def assert_steps_alike(reference, model, arguments, own=slice(None)):
    (expected := reference(*arguments)).backward()
    found = [model.step(*(x[own] for x in arguments)), *(each.grad for each in model.parameters())]
    torch.testing.assert_close(found, [expected, *(each.grad for each in reference.parameters())])


def twins(mask, mesh, **options):
    torch.manual_seed(0)
    reference, model = prepared(Attention(mask)), Attention(mask).double()
    model.load_state_dict(reference.state_dict())
    return reference, autopar.compile(model, mesh, **options)


@pytest.mark.parametrize(
    ("mask", "form"),
    [
        (windows_in_documents, "described"),
        (lambda q, k, ids: k - q >= 8 - k.shape[0], "described"),
        (PLAIN["one document"], "plain"),
    ],
)
def test_symbolic_lengths(mask, form):
    reference, model = twins(mask, autopar.FakeMesh(dp=2))
    for length in (11, 13, 7, 20, 3):
        assert_steps_alike(reference, model, batch(length, length))
        assert forms(model) == {form}
    assert model.executable.graph.hints


def _local_inputs():
    small_tiles(setattr)
    strategy = autopar.Strategy(inputs="local")
    reference, model = twins(windows_in_documents, autopar.ProcessMesh(dp=2), strategy=strategy)
    rank = torch.distributed.get_rank()
    assert_steps_alike(reference, model, batch(), slice(2 * rank, 2 * rank + 2))
    assert forms(model) == {"described"}


def test_local_inputs():
    run_ranks(_local_inputs, 2)


SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 131,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def mistral():
    return transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=3))


def bert():
    dropouts = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **dropouts))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "vocab_size": 131}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def text(kind):
    batch = text_batch(4, 11)
    padding = batch.pop("attention_mask")
    positions = torch.arange(11) % torch.tensor([[4], [11], [3], [6]])
    return (
        batch
        | {
            "right": {"attention_mask": padding},
            "left": {"attention_mask": padding.flip(1)},
            "packed": {"position_ids": positions, "use_cache": False},
            "unpadded": {"use_cache": False},
        }[kind]
    )


@pytest.mark.parametrize(
    ("build", "kind", "form"),
    [
        (llama, "left", "described"),
        (llama, "packed", "described"),
        (llama, "unpadded", "plain"),
        (mistral, "packed", "described"),
        (mistral, "right", "described"),
        (mistral, "unpadded", "described"),
        (gpt2, "right", "described"),
        (bert, "right", "described"),
        (t5, "right", "described"),  # its cross attention; the other masks hold a learned bias
    ],
)
def test_stock_models(build, kind, form):
    torch.manual_seed(0)
    mesh, options = autopar.FakeMesh(dp=2, tp=2), {"microbatches": 2, "steps": 1, "tolerance": 1e-5}
    assert forms(assert_trains_alike(build().double(), mesh, kwargs=text(kind), **options)) == {form}


def planned(mask, cluster):
    with torch.device("meta"):
        model, arguments = Attention(mask), (torch.empty(1, 8192, 4), torch.empty(1, 8192, dtype=torch.int64))
    return autopar.compile(model, autopar.FakeMesh(dp=1), cluster=cluster).prepare(*arguments).cost


def test_the_plan_counts_no_dense_mask_and_only_the_scores_that_are_computed():
    hidden = DESCRIBED["window"], DESCRIBED["packed"], DENSE["a prefix"]
    window, packed, dense = (planned(mask, None) for mask in hidden)
    assert packed.peak_bytes < 8192**2 / 10 < 8192**2 < dense.peak_bytes
    assert 10 * window.step_seconds < packed.step_seconds < 0.6 * dense.step_seconds
    # A GPU's kernel is given a bias, and skips nothing.
    window, packed = (planned(mask, "h100").step_seconds for mask in hidden[:2])
    assert window == pytest.approx(packed, rel=0.2)
