"""The paths that only a GPU runs: CUDA's attention kernels, and NCCL."""

import copy
from unittest import mock

import pytest
import torch

import autopar
from autopar.ops import masked_attention, masks
from tests.reference import LLAMA_PINS, assert_trains_alike, gpt2, llama, text_batch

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


def test_nccl_with_one_rank():
    try:
        assert_trains_alike(llama().float().cuda(), autopar.ProcessMesh(dp=1), kwargs=on_gpu(True), tolerance=1e-3)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("way", ["one bias", "blocks of queries", "flash by documents"])
def test_packed_documents(way, monkeypatch):
    monkeypatch.setenv("AUTOPAR_FLASH_DOCUMENTS", "1" if way == "flash by documents" else "0")
    monkeypatch.setattr(masks, "LARGEST_BIAS", 3000 if way == "blocks of queries" else masks.LARGEST_BIAS)
    monkeypatch.setattr(masked_attention, "attend_packed", packed := mock.Mock(wraps=masked_attention.attend_packed))
    positions = torch.arange(37) % torch.arange(5, 45, 5)[:, None]
    reference, batch = llama().float().cuda(), on_gpu(False) | {"position_ids": positions.cuda(), "use_cache": False}
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(tp=2), strategy=strategy)
    model.step(**batch)
    reference(**batch).loss.backward()
    assert packed.called == (way == "flash by documents")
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
