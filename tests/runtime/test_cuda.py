"""The paths that only a GPU runs: CUDA's attention kernels, CUDA graphs, and NCCL."""

import copy
from unittest import mock

import pytest
import torch

import autopar
from autopar.ops import attention, experts, masked_attention, masks
from tests.passes.test_experts import by_loop, mixture, samples
from tests.reference import LLAMA_PINS, assert_trains_alike, gpt2, llama, text_batch
from tests.runtime.test_cuda_graphs import graphed, train_alike
from tests.test_stock_experts import stock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(padded):
    return {name: x.cuda() for name, x in text_batch(length=37).items() if padded or name != "attention_mask"}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("padded", [False, True])
def test_fake_mesh(padded, backend):
    mesh, options = autopar.FakeMesh(pp=2, dp=2, tp=2), {"microbatches": 2, "zero": 3, "backend": backend}
    assert_trains_alike(
        llama().float().cuda(), mesh, kwargs=on_gpu(padded), shardings=LLAMA_PINS, tolerance=1e-3, **options
    )


@pytest.mark.parametrize("padded", [False, True])
def test_half_precision(padded):
    reference, batch = llama().float().cuda(), on_gpu(padded)
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(tp=2), strategy=strategy)
    model.step(**batch)
    reference(**batch).loss.backward()
    for found, expected in zip(model.parameters(), reference.parameters()):
        assert (found.grad - expected.grad).norm() < 0.1 * expected.grad.norm()


@pytest.mark.parametrize("untried", ["", "grouped"])
@pytest.mark.parametrize("sizes", [{"dp": 1}, {"ep": 2, "tp": 2}], ids=str)
def test_the_grouped_matmul_with_idle_experts(sizes, untried, monkeypatch):
    """Every token takes all four of the first experts, so no rounding changes its choice. The widths need padding."""
    monkeypatch.setenv("AUTOPAR_UNTRIED", untried)
    reference, x = mixture(count=8, k=4, favour=(0, 1, 2, 3), biased=True).float().cuda(), samples().float().cuda()
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(**sizes), strategy=strategy)
    model.step(x)
    reference.run = by_loop
    reference(x).backward()
    assert not model.up.grad[4:].any()
    for found, expected in zip(model.parameters(), reference.parameters()):
        assert (found.grad - expected.grad).norm() < 0.1 * expected.grad.norm()


def test_stock_experts_use_the_grouped_matmul(monkeypatch):
    monkeypatch.setattr(experts, "grouped_matmul", grouped := mock.Mock(wraps=experts.grouped_matmul))
    reference = stock("mixtral", num_local_experts=4, num_experts_per_tok=4).float().cuda()
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=1), strategy=strategy)
    model.step(**on_gpu(True))
    reference(**on_gpu(True)).loss.backward()
    assert grouped.called == (torch.cuda.get_device_capability()[0] == 9)
    for found, expected in zip(model.parameters(), reference.parameters()):
        assert (found.grad - expected.grad).norm() < 0.1 * expected.grad.norm()


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"tp": 2}], ids=str)
def test_the_defaults_with_a_fused_head(sizes, monkeypatch):
    """Inductor, recomputed ops and skipped padding, with the batch on the CPU."""
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    monkeypatch.setattr("autopar.padding._FEWEST_ON_A_GPU", 0)
    reference, batch = llama(head_dim=16).float().cuda(), text_batch(length=37)
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(
        copy.deepcopy(reference),
        autopar.FakeMesh(**sizes),
        strategy=strategy,
        shardings=LLAMA_PINS if "tp" in sizes else None,
    )
    model.step(**batch)
    reference(**{name: x.cuda() for name, x in batch.items()}).loss.backward()
    for found, expected in zip(model.parameters(), reference.parameters()):
        assert (found.grad - expected.grad).norm() < 0.1 * expected.grad.norm()


def test_nccl_with_one_rank():
    try:
        assert_trains_alike(llama().float().cuda(), autopar.ProcessMesh(dp=1), kwargs=on_gpu(True), tolerance=1e-3)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("way", ["one bias", "blocks of queries", "a call for each", "flash", "flex"])
def test_packed_documents(way, monkeypatch):
    monkeypatch.setenv("AUTOPAR_UNTRIED", way if way in ("flash", "flex") else "")
    monkeypatch.setattr(masks, "_CALL_SCORES", 0 if way == "a call for each" else masks._CALL_SCORES)
    monkeypatch.setattr(masks, "_FEWEST_QUERIES", 2)
    monkeypatch.setattr(masked_attention, "attend_flex", flex := mock.Mock(wraps=masked_attention.attend_flex))
    monkeypatch.setattr(masks, "LARGEST_BIAS", 3000 if way == "blocks of queries" else masks.LARGEST_BIAS)
    monkeypatch.setattr(masked_attention, "attend_packed", packed := mock.Mock(wraps=masked_attention.attend_packed))
    positions = torch.arange(37) % torch.arange(5, 45, 5)[:, None]
    reference, batch = (
        llama(head_dim=16).float().cuda(),
        on_gpu(False) | {"position_ids": positions.cuda(), "use_cache": False},
    )
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(tp=2), strategy=strategy)
    model.step(**batch)
    reference(**batch).loss.backward()
    assert (packed.called, flex.called) == (way == "flash", way == "flex")
    for found, expected in zip(model.parameters(), reference.parameters()):
        assert (found.grad - expected.grad).norm() < 0.1 * expected.grad.norm()


def test_dropout_by_blocks_drops_what_the_quadratic_form_drops(monkeypatch):
    monkeypatch.setattr("autopar.capture.decompositions.attention._DROPS_BY_BLOCKS_ON_CUDA", True)
    results = []
    for few in (0, 10**6):
        monkeypatch.setattr("autopar.capture.decompositions.attention._FEW_SCORES", few)
        model = autopar.compile(gpt2(dropout=0.2).float().cuda(), autopar.FakeMesh(dp=2))
        torch.manual_seed(0)
        results.append([model.step(**on_gpu(True)), *(each.grad for each in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("untried", ["cudnn", "matmul"])
def test_untried_kernels(untried, monkeypatch):
    monkeypatch.setenv("AUTOPAR_UNTRIED", untried)
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    monkeypatch.setattr(attention, "attend_cudnn", cudnn := mock.Mock(wraps=attention.attend_cudnn))
    reference, ids = llama(head_dim=64).float().cuda(), torch.randint(131, (4, 128), device="cuda")
    strategy = autopar.Strategy(param_dtype=torch.bfloat16, microbatches=2)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=1), strategy=strategy)
    model.step(input_ids=ids, labels=ids)
    reference(input_ids=ids, labels=ids).loss.backward()
    assert cudnn.called == (untried == "cudnn" and torch.cuda.get_device_capability()[0] >= 9)
    for found, expected in zip(model.parameters(), reference.parameters()):
        assert (found.grad - expected.grad).norm() < 0.1 * expected.grad.norm()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_does_not_wait(device, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    model = autopar.compile(llama().float().cuda(), autopar.FakeMesh(dp=1))
    batch = {name: x.to(device) for name, x in text_batch(length=37).items()}
    model.step(**batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.step(**batch, loss_scale=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("every", [1, 4])
def test_cuda_graphs(backend, every, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    batches = [{name: x.cuda() for name, x in text_batch(seed=seed).items()} for seed in range(8)]
    model = graphed(reference := llama().float().cuda(), backend=backend)
    train_alike(model, reference, batches, every, tolerance=1e-2)
    assert len(model._launcher.replays.graphs.graphs) == 1


def test_cuda_graphs_draw_anew():
    losses = []
    for wanted in True, False:
        model = graphed(gpt2(dropout=0.2).float().cuda(), cuda_graphs=wanted)
        torch.manual_seed(0)
        losses.append(torch.stack([(model.zero_grad(), model.step(**on_gpu(True)))[1] for _ in range(6)]))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    assert len(losses[0].unique()) == 6


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"])
def test_recurrent_layers(kind):
    layer, x = getattr(torch.nn, kind)(8, 8).double().cuda(), torch.randn(4, 8).double().cuda()
    options = {"backend": "eager", "steps": 1, "loss_fn": lambda output, _: output[0].sin().sum()}
    assert_trains_alike(layer, autopar.FakeMesh(dp=1), (x,), **options)
