"""The logic of CUDA graphs, with a recorder that replays a CPU's kernels on the same memory. See test_cuda.py too."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.runtime import cuda_graphs
from tests.ranks import run_ranks
from tests.reference import assert_close, llama, text_batch
from tests.runtime.device import Recorder, act_as_gpu
from tests.runtime.test_no_waits import Attends, Checks

ONE = autopar.FakeMesh(dp=1)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    act_as_gpu(monkeypatch)


class Net(nn.Module):
    def __init__(self, dropout=0.0, norm=True):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(6) if norm else nn.Tanh()
        self.layers = nn.Sequential(nn.Linear(4, 6), middle, nn.Dropout(dropout), nn.Linear(6, 2)).double()

    def forward(self, x):
        return self.layers(x).square().mean()


def graphed(model, mesh=ONE, cuda_graphs=True, **strategy):
    strategy = autopar.Strategy(cuda_graphs=cuda_graphs, **strategy)
    return autopar.compile(copy.deepcopy(model), mesh, strategy=strategy)


def samples(seed, count=8):
    return {"x": torch.randn(count, 4, generator=torch.Generator().manual_seed(seed)).double()}


def train_alike(model, reference, batches, every=1, between=lambda step, each: None, tolerance=1e-9):
    """Updates after `every` steps. The losses are compared at the end, so none may lie in a graph's memory."""
    optimizers, losses = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)], []
    for step, batch in enumerate(batches, 1):
        expected = getattr(output := reference(**batch), "loss", output)
        (step * expected).backward()
        losses.append((model.step(**batch, loss_scale=step), expected.detach()))
        for ours, (name, theirs) in zip(model.parameters(), reference.named_parameters()):
            assert_close(ours.grad, theirs.grad, f"step {step}: {name}", tolerance)
        for each, optimizer in zip((model, reference), optimizers) if step % every == 0 else ():
            optimizer.step()
            optimizer.zero_grad()
            between(step, each)
    torch.testing.assert_close(*zip(*losses), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))


def test_new_inputs_scales_weights_and_buffers_reach_the_graph(gpu):
    train_alike(model := graphed(reference := Net()), reference, map(samples, range(6)))
    assert (Recorder.captures, Recorder.replays) == (1, 4)
    assert not model._launcher.replays.graphs.copies_gradients


def test_padding_and_labels_may_change(gpu):
    """The captured batch has no padding and few labels, which a step that is not replayed would make use of."""
    batches = [text_batch(rows=16, length=9, seed=seed) for seed in range(5)]
    batches[2]["attention_mask"].fill_(1)
    batches[2]["labels"][1:] = -100
    reference = llama(layers=1)
    train_alike(graphed(reference), reference, batches, tolerance=1e-4)
    assert Recorder.replays == 3


def test_skipping_padding_is_replayed_for_other_batches(gpu):
    """Each has the same lengths in another order, and so the same number of live tokens."""
    batch, reference = text_batch(rows=16, length=9), llama(layers=1)
    batches = [{name: x.roll(shift, 0) for name, x in batch.items()} for shift in range(5)]
    train_alike(graphed(reference, skip_padding=True), reference, batches, tolerance=1e-4)
    assert Recorder.replays == 3


def test_gradients_that_are_still_held_are_not_overwritten(gpu):
    train_alike(graphed(reference := Net()), reference, map(samples, range(12)), every=4)
    assert (Recorder.captures, Recorder.replays) == (2, 8)


def test_shapes_share_their_buckets(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    batches = [samples(seed, count) for seed in range(5) for count in (4, 6, 8)]
    train_alike(model := graphed(reference := Net()), reference, batches)
    graphs = model._launcher.replays.graphs
    assert Recorder.captures == 2 and not graphs.copies_gradients
    assert len({graph.results[1]["layers.0.bias"].data_ptr() for graph in graphs.graphs.values()}) == 1


def test_a_parameter_that_moves_is_followed(gpu):
    def move(step, each):
        if step == 4:
            each.layers[0].weight.data = each.layers[0].weight.data * 2

    train_alike(graphed(reference := Net()), reference, map(samples, range(8)), between=move)
    assert Recorder.captures == 2


def test_each_replay_draws_anew(gpu):
    losses = []
    for model in graphed(Net(0.5)), graphed(Net(0.5), cuda_graphs=False):
        torch.manual_seed(0)
        losses.append([(model.zero_grad(), float(model.step(**samples(0))))[1] for _ in range(6)])
    assert losses[0] == losses[1] and len(set(losses[0])) == 6 and Recorder.replays == 4


def test_a_replay_checks_values(gpu):
    model = graphed(Checks(4, 4))
    for value in 1.0, 1.0, 1.0, torch.inf:
        model.zero_grad()
        model.step(torch.full((2, 4), value))
    with pytest.raises(autopar.Error, match="diverged"):
        model.step(torch.ones(2, 4))
    assert Recorder.replays == 2


def test_a_mask_that_would_cost_a_wait_is_applied_as_it_is(gpu):
    reference = Attends().double()
    train_alike(graphed(reference), reference, [{"x": torch.randn(2, 2, 9, 8).double()} for _ in range(4)])
    assert Recorder.replays == 2


def on_rank(sizes, strategy):
    act_as_gpu(pytest.MonkeyPatch())
    reference, held = Net(norm=False), []
    model = graphed(reference, autopar.ProcessMesh(**sizes), **strategy)
    train_alike(model, reference, map(samples, range(4)))
    model.step(**samples(0))
    held += [each.grad for each in model.parameters()] * (dist.get_rank() == 0)  # on one rank alone
    model.zero_grad()
    train_alike(model, reference, map(samples, range(4)))
    return Recorder.captures, Recorder.replays


@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [({"dp": 2}, {"zero": 3, "microbatches": 2, "reduce_every": "microbatch"}), ({"tp": 2}, {})],
    ids=str,
)
def test_real_ranks_capture_together(sizes, strategy):
    assert run_ranks(on_rank, 2, sizes, strategy) == [(2, 5)] * 2


class Selects(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x))[y > 0].sum()


class Branches(nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),)).sum()


class Samples(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * torch.poisson(x)).sum()


@pytest.mark.parametrize(
    ("kind", "reason"), [(Selects, "the host must read"), (Branches, "branches or loops"), (Samples, "a generator")]
)
def test_what_prevents_capture_is_named(kind, reason, gpu):
    with pytest.raises(autopar.Error, match=rf"CUDA graph: .*test_cuda_graphs.py.*{reason}.*cuda_graphs=False"):
        graphed(kind(4, 4)).step(torch.ones(2, 4))
    graphed(kind(4, 4), cuda_graphs=False).step(torch.ones(2, 4))


def test_a_wait_inside_a_kernel_is_found_before_the_capture(gpu, monkeypatch):
    monkeypatch.setattr("autopar.ops.matmul._suits", lambda left, right: bool(left.isnan().any()))
    model = graphed(Net())
    with pytest.raises(autopar.Error, match="waits for the device, at matmul"):
        for _ in range(3):
            model.step(**samples(0))
    assert Recorder.captures == 0


def test_it_needs_a_gpu_and_real_ranks(monkeypatch):
    with pytest.raises(autopar.Error, match="not on a GPU"):
        graphed(Net()).step(**samples(0))
    act_as_gpu(monkeypatch)
    with pytest.raises(autopar.Error, match="FakeMesh"):
        graphed(Net(), autopar.FakeMesh(dp=2)).step(**samples(0))


@pytest.mark.parametrize(
    ("switch", "kind", "launch", "captures"),
    [
        ("", nn.Linear, 1e-4, 0),
        ("graphs", nn.Linear, 1e-4, 1),
        ("graphs", nn.Linear, 1e-8, 0),
        ("all", Selects, 1e-4, 0),
    ],
)
def test_the_default(switch, kind, launch, captures, gpu, monkeypatch):
    monkeypatch.setenv("AUTOPAR_UNTRIED", switch)
    cluster = autopar.Cluster.resolve("h100").model_copy(update={"launch_seconds": launch})
    model = autopar.compile(kind(4, 4), ONE, loss_fn=lambda y, _: y.sum(), cluster=cluster)
    for _ in range(3):
        model.zero_grad()
        model.step(torch.ones(2, 4))
    assert Recorder.captures == captures
