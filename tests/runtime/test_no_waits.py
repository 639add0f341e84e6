"""On a GPU the host reads no tensor of the step that it is launching, and still skips what the inputs let it skip."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.ops import head, masked_attention, masks
from tests.reference import LLAMA_PINS, assert_trains_alike, gpt2, llama, text_batch
from tests.runtime.device import act_as_gpu


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    monkeypatch.setattr(head, "_PADDED", 2)
    return act_as_gpu(monkeypatch)


def batch_of(kind, length=24):
    batch = text_batch(rows=4, length=length)
    mask = batch.pop("attention_mask")
    positions = torch.arange(length) % torch.tensor([[8], [12], [24], [6]])
    more = {"padded": {"attention_mask": mask}, "ones": {"attention_mask": torch.ones_like(mask)}}
    return batch | {"use_cache": False} | more.get(kind, {"position_ids": positions} if kind == "packed" else {})


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        ("dense", {"dp": 1}, {}),
        ("ones", {"dp": 2}, {"zero": 3, "recompute": True}),
        ("padded", {"tp": 2}, {"shardings": LLAMA_PINS}),
        ("packed", {"pp": 2}, {"microbatches": 2, "schedule": "zb-h1"}),
        ("packed", {"cp": 2}, {}),
    ],
    ids=str,
)
def test_llama(kind, mesh, options, reads, monkeypatch):
    monkeypatch.setattr(masks, "_CALL_SCORES", 0)
    monkeypatch.setattr(masks, "_FEWEST_QUERIES", 2)
    logits, attended = spy(monkeypatch, head, "_logits"), spy(monkeypatch, masked_attention, "attend")
    batch = batch_of(kind)
    assert_trains_alike(llama(), autopar.FakeMesh(**mesh), kwargs=batch, steps=1, tolerance=1e-5, **options)
    assert reads == []
    labelled, copies = (batch["labels"][:, 1:] >= 0).sum(), mesh.get("tp", 1)
    assert labelled <= sum(len(x) for x, *_ in logits) // copies <= labelled + 4 < 70
    assert all(bias is None for _, _, _, bias, *_ in attended)
    assert bool(attended) == (kind != "dense")


def test_forward_and_backward_with_dropout(reads):
    model = autopar.compile(gpt2(dropout=0.1), autopar.FakeMesh(dp=2))
    model(**batch_of("padded")).loss.backward()
    assert reads == []


class Attends(nn.Module):
    """Its padding follows from a weight, so only the device knows it."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x, at = self.linear(x), torch.arange(x.shape[2])
        mask = (at <= at[:, None]) & (x[:, 0, :, 0] > -1)[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, mask).square().mean()


def test_a_mask_that_the_inputs_do_not_decide_costs_a_wait(reads):
    torch.manual_seed(0)
    assert_trains_alike(Attends().double(), autopar.FakeMesh(dp=1), (torch.randn(2, 2, 9, 8).double(),), steps=1)
    assert reads and all(place.startswith(("masks.py", "attention.py")) for place in reads)


class Classifier(nn.Module):
    def __init__(self, classes=131, weighted=False):
        super().__init__()
        self.head, self.weighted = nn.Linear(16, classes), weighted

    def forward(self, x, labels):
        losses = F.cross_entropy(self.head(x).float(), labels, reduction="none")
        return (losses.square() if self.weighted else losses).sum() * torch.tensor(0.5).to(x.device, copy=True)


def few_labels():
    torch.manual_seed(0)
    return torch.randn(40, 16), torch.randint(131, (40,)).masked_fill(torch.arange(40) % 4 > 0, -100)


def test_a_skipped_token_that_is_not_finite_spoils_the_gradient(reads):
    (x, labels), reference = few_labels(), Classifier()
    x[-1, 3] = torch.inf
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=1))
    loss, expected = model.step(x, labels), reference(x, labels)
    expected.backward()
    torch.testing.assert_close([loss, model.head.weight.grad], [expected, reference.head.weight.grad], equal_nan=True)
    assert reference.head.weight.grad.isnan().all() and reads == []


def test_a_head_that_makes_its_logits_again(reads, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_RECOMPUTED", 0)
    logits = spy(monkeypatch, head, "_logits")
    assert_trains_alike(Classifier(weighted=True), autopar.FakeMesh(dp=1), few_labels(), steps=1, tolerance=1e-4)
    assert [len(x) for x, *_ in logits] == [12, 12] and reads == []


@pytest.mark.parametrize("mesh", [{"dp": 1}, {"tp": 2}], ids=str)
def test_an_unaligned_vocabulary_is_padded(mesh, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    logits, (x, labels), reference = spy(monkeypatch, head, "_logits"), few_labels(), Classifier()
    options = {"shardings": {"head.weight": ("tp", None)}} if "tp" in mesh else {}
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(**mesh), strategy=strategy, **options)
    loss, expected = model.step(found := x.clone().requires_grad_(), labels), reference(x.requires_grad_(), labels)
    expected.backward()
    assert {len(weight) for _, weight, _ in logits} == ({128} if "tp" in mesh else {192})
    torch.testing.assert_close(loss, expected, rtol=0.01, atol=0)
    for ours, theirs in zip([found, *model.parameters()], [x, *reference.parameters()]):
        assert (ours.grad - theirs.grad).norm() < 0.02 * theirs.grad.norm()


class Checks(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if not y.isfinite().all():
            raise ValueError("diverged")
        return y.sum()


GOOD, BAD = torch.ones(2, 4), torch.full((2, 4), torch.inf)


@pytest.mark.parametrize("then", ["step", "save"])
def test_a_check_is_read_one_call_late(then, reads, tmp_path):
    model = autopar.compile(Checks(4, 4), autopar.FakeMesh(dp=2))
    with pytest.raises(autopar.Error, match=r"diverged\W*$"):  # but for a program's first
        model.step(BAD)
    model.step(GOOD)
    model.step(BAD)
    model.zero_grad()
    with pytest.raises(autopar.Error, match=r"test_no_waits.py.*diverged.*in an earlier call"):
        model.step(GOOD) if then == "step" else autopar.save(tmp_path / "run", model)
    assert model.weight.grad is None and not list(tmp_path.iterdir()) and reads == []
    model.step(GOOD)


def test_a_check_stops_the_backward_pass_and_an_evaluation(reads):
    model = autopar.compile(Checks(4, 4), autopar.FakeMesh(dp=2))
    model(GOOD)
    loss = model(BAD)
    with pytest.raises(autopar.Error, match="diverged"):
        loss.backward()
    assert model.weight.grad is None
    model.evaluate(GOOD)
    with pytest.raises(autopar.Error, match="diverged"):
        model.evaluate(BAD)


def test_a_check_that_data_ranks_do_not_share_is_read_at_once(reads):
    model = autopar.compile(Checks(4, 4), autopar.FakeMesh(dp=1), strategy=autopar.Strategy(inputs="per_rank"))
    model.step(GOOD)
    with pytest.raises(autopar.Error, match="diverged"):
        model.step(BAD)
