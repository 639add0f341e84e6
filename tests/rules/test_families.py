"""Cases that torch's samples lack: each equals eager mode under every cut, and has no op without a rule."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import autopar
from autopar.capture.decompositions.losses import cross_entropy
from autopar.errors import CaptureError, Error
from tests.reference import assert_trains_alike, prepared
from tests.rules.shardings import Tally, check

TALLY = Tally()


def numbers(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_()


def covered(function, *args, **kwargs):
    assert check(function, args, kwargs, TALLY) == []


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 2, 5), (2, 4, 6), (4, 4, 8), (2, 4, 2)])
def test_convolutions(groups, inputs, outputs, transposed):
    weight = numbers(inputs, outputs // groups, 2) if transposed else numbers(outputs, inputs // groups, 2)
    function = F.conv_transpose1d if transposed else F.conv1d
    covered(function, numbers(2, inputs, 5), weight, numbers(outputs), stride=2, groups=groups)


def test_flops_are_those_that_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    model = nn.Sequential(nn.Conv2d(4, 6, 3, stride=2), nn.ConvTranspose2d(6, 2, 2), nn.Linear(4, 3))
    x = torch.randn(3, 4, 7, 7)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    compiled = autopar.compile(model, autopar.FakeMesh(dp=1), loss_fn=lambda output, _: output.sum())
    compiled.prepare(x)
    assert sum(rule.flops for rule in compiled.executable.context.rules) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("weighted", "smoothing", "reduction"), list(itertools.product([False, True], [0.0, 0.2], ["none", "mean", "sum"]))
)
def test_cross_entropy(weighted, smoothing, reduction):
    options = {"label_smoothing": smoothing, "reduction": reduction, "ignore_index": 1}
    options["weight"] = numbers(5).detach().abs() if weighted else None
    covered(F.cross_entropy, numbers(2, 5, 2), torch.tensor([[1, 1], [4, 0]]), **options)


def test_cross_entropy_at_its_edges():
    logits = numbers(3, 5).detach().index_fill(1, torch.tensor([0]), -torch.inf).requires_grad_()
    covered(F.cross_entropy, logits, torch.tensor([2, -100, 4]))
    covered(F.cross_entropy, numbers(3, 5), torch.full((3,), -100))
    covered(F.cross_entropy, numbers(5), torch.tensor(3))
    covered(F.cross_entropy, numbers(3, 5), numbers(3, 5).detach().softmax(1), label_smoothing=0.1)
    large = numbers(3, 5, dtype=torch.float32) + 1e6, torch.tensor([2, 0, 4])
    torch.testing.assert_close(cross_entropy(*large), F.cross_entropy(*large))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ctc(reduction):
    lengths = torch.tensor([4, 3, 2]), torch.tensor([2, 0, 6])
    for targets in (torch.tensor([1, 2, 1, 2, 3, 1, 2, 3]), torch.arange(18).reshape(3, 6) % 3 + 1):
        covered(
            lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest, 0, reduction, True),
            numbers(4, 3, 4),
            targets,
            *lengths,
        )


@pytest.mark.parametrize("shape", [(3, 5), (1, 5), (2, 1, 1, 5), (4, 3, 1), (2, 4, 3, 5)])
def test_attention_masks(shape):
    mask = numbers(*shape).detach()
    mask[..., 0, :] = mask[..., 0, :].abs() if shape[-2] == 1 else -1  # a query that may see no key
    for each in (mask > -0.3, mask):
        tensors = numbers(2, 4, 3, 4), numbers(2, 2, 5, 4), numbers(2, 2, 5, 4).flip(0).detach().requires_grad_()
        covered(F.scaled_dot_product_attention, *tensors, each, enable_gqa=True)


def test_attention_forms():
    query, key = numbers(2, 3, 4, 4), numbers(2, 3, 4, 4).flip(1).detach().requires_grad_()
    causal = torch.ones(4, 4, dtype=torch.bool).tril()

    def in_autocast(*args):
        with torch.autocast("cpu"):
            return F.scaled_dot_product_attention(*args)

    def twice(query, key):
        with sdpa_kernel(SDPBackend.MATH):
            output = F.scaled_dot_product_attention(query, key, key, is_causal=True)
        return torch.autograd.grad(output.square().sum(), query, create_graph=True)

    covered(F.scaled_dot_product_attention, query, key, key, causal)
    covered(F.scaled_dot_product_attention, query, key, key, numbers(3, 4, 4))
    covered(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, query, key, key, 0.0, True)
    covered(in_autocast, query.detach().float(), key.detach().float(), key.detach().float(), causal)
    covered(twice, query, key)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 2, bidirectional=True, batch_first=True), nn.GRU(4, 4, batch_first=True)
        self.transformer = nn.Transformer(4, 2, 1, 1, 6, dropout=0.0, batch_first=True)

    def forward(self, x, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(3, dtype=x.dtype)
        source, target = self.lstm(x)[0], self.gru(x)[0]
        return (
            self.transformer(
                source, target, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding
            )
            .sin()
            .mean()
        )


def test_recurrent_layers_and_torchs_transformer():
    torch.manual_seed(0)
    args = numbers(5, 3, 4).detach(), torch.arange(3) > torch.arange(5).unsqueeze(1)
    pins = {"*.in_proj_weight": ("tp", None)}
    mesh = autopar.FakeMesh(dp=2, tp=2)
    plan = assert_trains_alike(prepared(Sequences()), mesh, args, steps=1, microbatches=2, shardings=pins).plan
    assert plan.fallbacks == []
    with torch.no_grad():
        model = Sequences().eval()
        expected, compiled = model(args[0].float(), args[1]), autopar.compile(model, mesh)
        torch.testing.assert_close(compiled(args[0].float(), args[1]), expected)
    assert compiled.plan.fallbacks == []


def test_grouped_products():
    offsets = torch.tensor([8, 8, 16], dtype=torch.int32)
    left, right = numbers(16, 8, dtype=torch.bfloat16), numbers(3, 8, 8, dtype=torch.bfloat16)
    covered(lambda left, right, offsets: F.grouped_mm(left / 4, right / 4, offs=offsets), left, right, offsets)


def write_to_views(x):
    base = x * 2
    y = base.t()
    y[1:, ::2].mul_(3)
    y.diagonal().zero_()
    y.unfold(0, 2, 3)[0].add_(1)
    base.as_strided((2, 2), (6, 2), 1).neg_()
    return y


STRIDED = {
    "windows by row": lambda x: x.as_strided((4, 5, 2), (6, 1, 1)),
    "of a transpose": lambda x: (x.t() * 2).as_strided((3, 4), (5, 1), 2),
    "of a slice": lambda x: x[1:].as_strided((2, 3), (3, 1), 7),
    "scatter": lambda x: torch.as_strided_scatter(x, x[:2, :2] * 5, (2, 2), (7, 2), 3),
    "writes to views": write_to_views,
    "determinants": lambda x: (x[:2].reshape(3, 2, 2).det(), x[:2].reshape(3, 2, 2).mT.slogdet()),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2)).conj() * 2j),
    "bytes": lambda x: (x.detach().view(torch.int64), x.detach().view(torch.int32).view(torch.float64)),
    "channels last": lambda x: F.adaptive_avg_pool2d(x.view(2, 3, 2, 2).to(memory_format=torch.channels_last), 1),
}


@pytest.mark.parametrize("name", STRIDED)
def test_ops_that_see_strides(name):
    covered(STRIDED[name], numbers(4, 6))


def test_reading_outside_a_tensor_is_refused():
    with pytest.raises(CaptureError, match="as_strided"):
        check(lambda x: x[:, ::2].as_strided((3,), (1,)), (numbers(4, 6),))


def test_a_write_that_would_lose_elements_is_refused():
    with pytest.raises(CaptureError, match="unfold"):
        check(lambda x: (x * 2).unfold(1, 2, 4).add_(1), (numbers(4, 6),))


def test_a_singular_matrix_raises():
    model = autopar.compile(LookUp(lambda table, x: torch.linalg.inv(x) * table), autopar.FakeMesh(dp=2))
    model.step(torch.eye(5).repeat(3, 1, 1))
    with pytest.raises(Error, match="singular"):
        model.step(torch.ones(3, 5, 5))


def test_constants_are_no_fallbacks():
    covered(lambda x: x @ torch.eye(3).double() + torch.linspace(0, 1, 3) * torch.tensor([1, 2, 3]), numbers(2, 3))


class LookUp(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.table, self.function = nn.Parameter(torch.randn(5, 5)), function

    def forward(self, index):
        return self.function(self.table, index).sum()


LOOK_UPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "gather": lambda table, index: table.gather(0, index.unsqueeze(0)),
    "index_select": lambda table, index: table.index_select(0, index),
    "one_hot": lambda table, index: F.one_hot(index, 5) * table,
    "cross_entropy": lambda table, index: F.cross_entropy(table.t(), index),
    "nll_loss": lambda table, index: F.nll_loss(table.t(), index),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_an_index_out_of_range_raises(name):
    options = {"shardings": {"table": ("tp", None)}, "strategy": autopar.Strategy(search="none")}
    model = autopar.compile(LookUp(LOOK_UPS[name]), autopar.FakeMesh(tp=2), **options)
    model.step(torch.arange(5))
    for wrong in (5, -1):
        with pytest.raises(Error, match=r"range|bounds"):
            model.step(torch.tensor([0, 1, wrong, 3, 4]))


class Assorted(nn.Module):
    """The local forms and decompositions that are told sizes."""

    def __init__(self):
        super().__init__()
        self.convolution, self.up = nn.Conv1d(4, 4, 3, padding=1, groups=2), nn.ConvTranspose1d(4, 4, 2, 2)
        self.group, self.batch, self.bag = nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.EmbeddingBag(5, 4)

    def forward(self, x, labels):
        y = self.up(self.batch(self.group(self.convolution(x)))) * self.bag(labels).unsqueeze(2)
        y = F.max_pool1d(F.pad(y, (1, 1), mode="reflect"), 2) + y.var(2, keepdim=True) + y.norm(dim=(0, 2)).unsqueeze(1)
        y = F.normalize(y.unfold(2, 2, 1).sum(3).repeat(1, 2, 1), dim=1)
        lengths = torch.full_like(labels[:, 0], x.shape[2])
        aligned = F.ctc_loss(y.permute(2, 0, 1).log_softmax(2), labels + 1, lengths, lengths // 3)
        return F.smooth_l1_loss(y, y.detach().flip(2)) + aligned


def test_sizes_that_change():
    torch.manual_seed(0)
    model = prepared(Assorted())
    reference, pins = copy.deepcopy(model), {"convolution.weight": ("tp", None, None)}
    options = {"shardings": pins, "strategy": autopar.Strategy(search="none")}
    compiled = autopar.compile(model, autopar.FakeMesh(dp=2, tp=2), **options)
    for rows, length in ((5, 6), (7, 9), (3, 11)):
        args = numbers(rows, 4, length).detach(), torch.randint(5, (rows, 3))
        reference(*args).backward()
        compiled.step(*args)
    assert compiled.plan.fallbacks == []
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (compiled, reference)))
    torch.testing.assert_close(*(list(m.buffers()) for m in (compiled, reference)))
