"""With `inputs="local"`, nothing may depend on which rank brought a sample, or on how it lay in that rank's memory."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import autopar
from autopar import ProcessMesh, Strategy
from tests.frontend.test_arguments import Function, both, floats, step_both
from tests.ranks import run_ranks
from tests.reference import assert_close

LOCAL = Strategy(inputs="local")


def preference(chosen, rejected):
    return -F.logsigmoid(chosen - rejected).mean()


def half_written(y):
    weights = torch.zeros(y.shape[0], 1)
    weights[:2] = 1
    return y * weights


BY_POSITION = {
    "chunk": lambda y, _: preference(*y.chunk(2)),
    "slices": lambda y, _: preference(y[:2], y[2:]),
    "every other": lambda y, _: preference(y[::2], y[1::2]),
    "flattened": lambda y, _: preference(*y.flatten().chunk(2)),
    "pairs": lambda y, _: preference(*y.view(-1, 2, 3).unbind(1)),
    "halves": lambda y, _: y.view(2, -1).prod(0),
    "the first": lambda y, _: y * y[0],
    "roll": lambda y, _: y * y.roll(1, 0),
    "cumsum": lambda y, _: y.cumsum(0),
    "a list": lambda y, _: y[[0, 2]],
    "the caller's indices": lambda y, index: y[index],
    "a permutation": lambda y, _: y * y[(torch.arange(4) + 2) % 4],
    "neighbours": lambda y, _: (y @ y.t()).diagonal(1),
    "a mask": lambda y, _: y * (torch.arange(y.shape[0]) < 2).unsqueeze(1),
    "a written mask": lambda y, _: half_written(y),
    "a table": lambda y, _: y * torch.tensor([[1.0], [1.0], [-1.0], [-1.0]]),
    "joined signs": lambda y, _: y * torch.cat([torch.ones(2, 1), -torch.ones(2, 1)]),
    "quarters of two batches": lambda y, _: torch.cat([y, y.sin()]).chunk(4)[0],
}
IN_ANY_ORDER = {
    "contrastive": lambda y, _: F.cross_entropy(y @ y.sin().t(), torch.arange(y.shape[0])),
    "two views": lambda y, _: F.cross_entropy((z := torch.cat([y, y.sin()])) @ z.t(), (torch.arange(8) + 4) % 8),
    "statistics": lambda y, _: (y - y.mean(0)) / y.std(0) * y.softmax(0),
    "the hardest": lambda y, _: y[y.sum(1).topk(2).indices],
    "one entry a sample": lambda y, index: y[torch.arange(y.shape[0]), index],
    "the last of each": lambda y, _: y.flatten()[torch.arange(4) * 3 + 2],
    "flattened and joined": lambda y, _: torch.cat([y.flatten(), y.flatten().sin()]).view(8, 3)[:, 1:],
    "features": lambda y, _: y[:, 1:].reshape(-1, 1).cumsum(1),
}


@pytest.mark.parametrize("kind", BY_POSITION)
def test_picking_samples_by_position_is_refused(kind):
    model, _ = both(lambda f, x, index: BY_POSITION[kind](f(x), index).sum(), strategy=LOCAL)
    with pytest.raises(autopar.Error, match=r'test_local_inputs\.py:\d+ picks samples .*inputs="per_rank"'):
        model.step(floats(4, 3), torch.tensor([1, 0, 1, 0]))


@pytest.mark.parametrize("kind", IN_ANY_ORDER)
def test_samples_may_interact_in_any_order(kind):
    models = both(lambda f, x, index: IN_ANY_ORDER[kind](f(x), index).sin().sum(), strategy=LOCAL)
    step_both(*models, floats(4, 3), torch.tensor([1, 0, 1, 0]))


def local(function):
    return autopar.compile(Function(function), ProcessMesh(dp=2), strategy=LOCAL)


def preferences_need_arguments_of_their_own(rank):
    chosen, rejected = floats(6, 3), floats(6, 3, seed=1)
    with pytest.raises(autopar.Error, match='inputs="per_rank"'):
        local(lambda f, x: preference(*f(x).chunk(2))).step(torch.cat([chosen[rank::2], rejected[rank::2]]))

    def joined(f, chosen, rejected):
        return preference(*f(torch.cat([chosen, rejected])).chunk(2))

    model = local(joined)
    for count in (6, 5):
        loss = model.step(chosen[rank:count:2], rejected[rank:count:2])
        assert_close(loss, Function(joined)(chosen[:count], rejected[:count]).detach(), "loss", 1e-9)


def strides_may_differ_between_ranks(rank):
    def function(f, x):
        h = x.contiguous()
        h /= 4
        return (f(h) * x).sum()

    model = local(function)
    for sizes in ([3, 1], [1, 3], [2, 2]):
        batch = floats(4, 5)[:, :3]
        assert_close(model.step(batch.split(sizes)[rank]), Function(function)(batch).detach(), "loss", 1e-9)
        assert torch.equal(batch, floats(4, 5)[:, :3])


def ranks_with_different_lengths_draw_different_masks(rank):
    def function(f, x):
        return F.dropout(x.flatten(0, 1), 0.5).view(x.shape).detach() + 0 * f(x[..., :3]).sum()

    with torch.no_grad():
        kept = local(function)(torch.ones(2, (8, 4)[rank], 64, dtype=torch.float64)) != 0
    masks = torch.cat([kept[:2].flatten(0, 1), kept[2:, :4].flatten(0, 1)])
    assert len(masks.unique(dim=0)) == len(masks) == 24


def keywords_may_come_in_any_order(rank):
    def function(f, a, b):
        return (f(a) * b).sum()

    model, reference = autopar.compile(Function(function), ProcessMesh(dp=2)), Function(function)
    pairs = [("a", floats(4, 3)), ("b", floats(4, 1))]
    for backwards in (False, rank, not rank):
        assert_close(model.step(**dict(pairs[:: -1 if backwards else 1])), reference(**dict(pairs)).detach(), "", 1e-9)
    with pytest.raises(autopar.Error, match=r"a\.stride\(\)"):
        model.step(a=pairs[0][1].t().contiguous().t() if rank else pairs[0][1], b=pairs[1][1])


def on_real_ranks():
    preferences_need_arguments_of_their_own(dist.get_rank())
    strides_may_differ_between_ranks(dist.get_rank())
    ranks_with_different_lengths_draw_different_masks(dist.get_rank())
    keywords_may_come_in_any_order(dist.get_rank())


def test_on_real_ranks():
    run_ranks(on_real_ranks, 2)
