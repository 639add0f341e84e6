"""Kinds of wrong arithmetic that users of parallel tools report, each against one device with the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar import FakeMesh
from autopar.rules.registry import RULES
from tests.ranks import run_ranks
from tests.reference import LLAMA_PINS, assert_trains_alike, llama, prepared, text_batch


class Model(nn.Module):
    """A forward function over named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        prepared(self)

    def forward(self, *args):
        return self.function(self, *args)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tagger(vocabulary=131, padding=None):
    def forward(m, ids, labels):
        return F.cross_entropy(m.head(m.embed(ids).tanh()).flatten(0, 1), labels.flatten())

    return Model(forward, embed=nn.Embedding(vocabulary, 6, padding), head=nn.Linear(6, vocabulary))


def labelled(counts, vocabulary=131):
    ids = torch.randint(vocabulary, (len(counts), 12))
    return ids, ids.roll(1, 1).masked_fill(torch.arange(12) >= torch.tensor(counts)[:, None], -100)


def mlp(forward=lambda m, x: m.down(m.up(x).tanh()).square().mean()):
    return Model(forward, up=nn.Linear(4, 10), down=nn.Linear(10, 4))


VOCABULARY = {"embed.weight": ("tp", None), "head.weight": ("tp", None)}
MEGATRON = {"up.weight": ("tp", None), "down.weight": (None, "tp")}


def test_mean_of_means():
    model, (ids, labels) = tagger(), labelled([0, 1, 5, 12])
    total = F.cross_entropy(model.head(model.embed(ids).tanh()).flatten(0, 1), labels.flatten(), reduction="sum")
    compiled = autopar.compile(copy.deepcopy(model), FakeMesh(dp=2), strategy=autopar.Strategy(microbatches=2))
    torch.testing.assert_close(compiled.step(ids, labels), total.detach() / 18)
    assert_trains_alike(model, FakeMesh(dp=2), (ids, labels), microbatches=2)


@pytest.mark.parametrize(("dp", "tp"), [(4, 1), (2, 2), (1, 4)])
def test_replicas_are_not_counted_as_data(dp, tp):
    assert_trains_alike(mlp(), FakeMesh(dp=dp, tp=tp), (randn(8, 4),), shardings=MEGATRON)


def towers():
    def forward(m, a, b):
        similarity = F.normalize(m.left(a), dim=-1) @ F.normalize(m.right(b), dim=-1).T
        return F.cross_entropy(5 * similarity, torch.arange(len(a)))

    return Model(forward, left=nn.Linear(4, 5), right=nn.Linear(3, 5)), (randn(8, 4), randn(8, 3))


def normalised_images():
    layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))
    images = randn(7, 2, 5, 5) + 20 * torch.arange(7).view(7, 1, 1, 1)
    return Model(lambda m, x: m.layers(x).sin().mean(), layers=layers), (images,)


def router():
    def forward(m, x):
        gates = m.gate(m.first(x)).softmax(-1)
        chosen = F.one_hot(gates.argmax(-1), 3).to(x.dtype)
        return (gates * m.experts(x)).square().mean() + 3 * (chosen.mean(0) * gates.mean(0)).sum()

    return Model(forward, first=nn.Linear(4, 4), gate=nn.Linear(4, 3), experts=nn.Linear(4, 3)), (randn(8, 4),)


@pytest.mark.parametrize("sizes", [{"dp": 3}, {"pp": 2}, {"pp": 2, "dp": 2}], ids=str)
@pytest.mark.parametrize("build", [towers, normalised_images, router])
def test_samples_interact(build, sizes):
    model, args = build()
    assert_trains_alike(model, FakeMesh(**sizes), args)


def scaled_by_the_largest():
    def forward(m, x):
        hidden = m.first(x)
        return m.second(hidden / hidden.detach().abs().amax()).square().mean()

    return Model(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 3)), (randn(8, 4),)


def dice():
    def forward(m, x):
        found, wanted = m.second(m.first(x).tanh()).sigmoid(), (x > 0).double()
        return 1 - (found * wanted).sum() / (found.sum() + wanted.sum())

    return Model(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), (randn(8, 4),)


@pytest.mark.parametrize("sizes", [{"dp": 3}, {"pp": 2, "dp": 2}], ids=str)
@pytest.mark.parametrize("build", [router, scaled_by_the_largest, dice])
def test_micro_batches_get_the_whole_batchs_statistics(build, sizes):
    model, args = build()
    plan = assert_trains_alike(model, FakeMesh(**sizes), args, microbatches=3).plan
    assert plan.cost.microbatches == 3 and any(each.phase == "preview" for each in plan.collectives)


@pytest.mark.parametrize("build", [towers, normalised_images])
def test_micro_batches_are_refused_where_samples_interact(build):
    model, args = build()
    with pytest.raises(autopar.Error, match=r"microbatches=2 would change the result.*\.py:\d+.*microbatches=1"):
        assert_trains_alike(model, FakeMesh(pp=2), args, microbatches=2)


def test_running_statistics_move_once_a_step_and_never_while_compiling():
    model, args = normalised_images()
    compiled = autopar.compile(model, FakeMesh(dp=2, pp=2), strategy=autopar.Strategy(recompute=True))
    compiled.prepare(*args)
    assert model.layers[1].num_batches_tracked == 0 and not model.layers[1].running_mean.any()
    compiled.step(*args)
    assert model.layers[1].num_batches_tracked == 1 and model.layers[1].running_mean.all()


@pytest.mark.parametrize("rows", [7, 2])
def test_uneven_and_empty_shards(rows):
    assert_trains_alike(mlp(), FakeMesh(dp=3), (randn(rows, 4),))


def test_a_vocabulary_that_does_not_divide():
    model = assert_trains_alike(tagger(), FakeMesh(tp=2), labelled([3, 12]), shardings=VOCABULARY)
    assert {collective.kind for collective in model.plan.collectives} == {autopar.CollectiveKind.ALL_REDUCE}


@pytest.mark.parametrize(
    "use",
    [lambda s: s + 3, torch.square, lambda s: s * (4 * s).long(), lambda s: s * s.sign(), lambda s: 1 / (s + 9)],
    ids=["add", "square", "cast", "sign", "reciprocal"],
)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_partial_sum_is_not_used_too_early(use, dim):
    model = mlp(lambda m, x: use(m.up(x).tanh().sum(dim)).sin().sum())
    assert_trains_alike(model, FakeMesh(dp=2, tp=2), (randn(5, 4),), shardings=MEGATRON)


def test_a_row_cut_linear_adds_its_bias_once():
    model = mlp(lambda m, x: m.down(m.up(x)).sin().mean())
    nn.init.constant_(model.down.bias, 1000)
    assert_trains_alike(model, FakeMesh(tp=3), (randn(5, 4),), shardings=MEGATRON)


def test_a_local_index_is_not_taken_for_a_global_one():
    ids = torch.arange(13)[None]
    model = assert_trains_alike(tagger(13, 11), FakeMesh(tp=2), (ids, ids.roll(1)), shardings=VOCABULARY)
    model.step(ids, ids.roll(1))
    assert (model.embed.weight.grad == 0).all(1).nonzero().tolist() == [[11]]


@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (8, 1), (6, 6), (6, 2)])
def test_heads_that_do_not_divide(heads, key_heads):
    model, options = llama(1, heads, key_heads), {"shardings": LLAMA_PINS, "tolerance": 1e-5}
    assert assert_trains_alike(model, FakeMesh(tp=4), kwargs=text_batch(2), **options).plan.fallbacks == []


def shared_norm_after_ten_steps():
    torch.manual_seed(0)

    def forward(m, x):
        return m.down(m.norm(m.up(x).unflatten(-1, (4, 3))).tanh().flatten(-2)).square().mean()

    model = Model(forward, up=nn.Linear(4, 12), norm=nn.LayerNorm(3), down=nn.Linear(12, 4))
    model = assert_trains_alike(model, autopar.ProcessMesh(tp=2), (randn(5, 4),), steps=10, shardings=MEGATRON)
    assert model.up.weight.to_local().shape == (6, 4)
    return [parameter.detach().to_local().clone() for parameter in (model.norm.weight, model.norm.bias)]


def test_a_norm_shared_by_all_heads_stays_identical_on_real_replicas():
    first, second = run_ranks(shared_norm_after_ten_steps, 2)
    assert all(a.shape == (3,) and torch.equal(a, b) for a, b in zip(first, second))


@pytest.mark.parametrize("zero", [0, 3])
def test_tied_weights_on_different_stages(zero):
    def forward(m, ids, labels):
        hidden = m.block(m.middle(m.block(m.embed(ids)).tanh()).tanh())
        return F.cross_entropy(m.head(hidden).flatten(0, 1), labels.flatten())

    layers = {"embed": nn.Embedding(131, 6), "block": nn.Linear(6, 6), "middle": nn.Linear(6, 6)}
    model = Model(forward, **layers, head=nn.Linear(6, 131))
    model.head.weight = model.embed.weight
    options = {"stages": {"embed": 0, "middle": 1}, "shardings": VOCABULARY, "microbatches": 2, "zero": zero}
    model = assert_trains_alike(model, FakeMesh(pp=2, dp=2, tp=2), labelled([3, 12, 0, 7]), **options)
    assert [model.plan.tensors[f"{name}.weight"].process_mesh.size() for name in layers] == [8, 8, 4]


def dropped(sizes, checkpointed=False, **strategy):
    """The outputs of identical rows, and the gradient that their masks imply."""

    def block(m, x):
        return F.dropout(m.up(x), 0.5)

    def forward(m, x):
        return checkpoint(block, m, x, use_reentrant=False) if checkpointed else block(m, x)

    torch.manual_seed(1)
    model, strategy = Model(forward, up=nn.Linear(4, 64)), autopar.Strategy(search="none", **strategy)
    model = autopar.compile(model, FakeMesh(**sizes), loss_fn=lambda output, _: output.sum(), strategy=strategy)
    _, output = model.step(torch.ones(6, 4, dtype=torch.float64), return_output=True)
    torch.testing.assert_close(model.up.bias.grad, 2 * (output != 0).sum(0).double())
    return output != 0


def test_random_masks_differ_between_rows_and_agree_everywhere_else():
    masks = dropped({"dp": 1})
    assert len(masks.unique(dim=0)) == 6
    assert torch.equal(masks, dropped({"dp": 2, "tp": 2}, microbatches=2, recompute=True))
    assert torch.equal(masks, dropped({"dp": 4}, checkpointed=True))


@torch.library.custom_op("faults::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean()


centre.register_fake(torch.empty_like)
centre.register_autograd(lambda ctx, gradient: centre(gradient))


@pytest.mark.parametrize(("op", "name"), [(centre, "faults.centre"), (torch.matrix_exp, "matrix_exp")])
def test_an_op_with_no_rule_is_right_and_listed(op, name, monkeypatch):
    monkeypatch.delitem(RULES, torch.ops.aten.linalg_matrix_exp.default, raising=False)
    model = mlp(lambda m, x: m.down(op(0.3 * m.up(x))).square().mean())
    model = assert_trains_alike(model, FakeMesh(dp=2, tp=2), (randn(10, 4),), shardings=MEGATRON)
    assert any(name in fallback for fallback in model.plan.fallbacks)


def penalty(m, x):
    x = x.detach().requires_grad_()
    score = m.down(m.up(x).tanh())
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()


def heat_equation(m, x):
    x = x.clone().requires_grad_()
    u = m.down(m.up(x).tanh())[:, :1]
    (first,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return (first[:, 1] - second[:, 0]).square().mean() + u.square().mean()


def marks_its_input(m, x):
    (slope,) = torch.autograd.grad(m.down(F.gelu(m.up(x.requires_grad_()))).sum(), x, create_graph=True)
    return slope.square().mean()


@pytest.mark.parametrize("forward", [penalty, heat_equation, marks_its_input])
def test_gradients_taken_in_forward_are_cut_like_the_rest(forward):
    options = {"shardings": MEGATRON, "microbatches": 2}
    assert_trains_alike(mlp(forward), FakeMesh(pp=2, dp=2, tp=2), (randn(7, 4),), **options)
    plan = assert_trains_alike(mlp(forward), FakeMesh(dp=2, tp=2), (randn(64, 4),), steps=1, **options).plan
    assert plan.fallbacks == []
    assert {c.kind for c in plan.collectives if c.phase != "finish"} == {autopar.CollectiveKind.ALL_REDUCE}
    assert {c.phase for c in plan.collectives if c.mesh_dim == "dp"} <= {"collect", "gradients", "finish"}
