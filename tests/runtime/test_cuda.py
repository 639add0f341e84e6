"""The paths that only a GPU runs: CUDA's attention kernels, and NCCL."""

import copy

import pytest
import torch

import autopar
from tests.reference import LLAMA_PINS, assert_trains_alike, llama, text_batch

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
