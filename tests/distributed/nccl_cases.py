"""Stock Llama on real ranks against one device, by every kind of mesh. `python -m` runs one rank of one case.

On a GPU each case has fresh processes, and autopar steps before the reference does: a kernel's first launch waits for
the whole device, so kernels that are loaded already would hide a hang.
"""

import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import autopar
from autopar.schedules import NAMES
from tests.reference import llama, text_batch, whole
from tests.test_stock_experts import stock


class Case(NamedTuple):
    mesh: dict
    strategy: dict = {}  # noqa: RUF012
    start: str = "no group"
    tied: bool = False
    resumed_on: dict | None = None
    experts: bool = False


STARTS = "bare", "named", "device_id", "DeviceMesh", "SLURM"
CASES = {
    "dp": Case({"dp": 2}, {"zero": 0}),
    "zero-3": Case({"dp": 2}, {"zero": 3}),
    "tp": Case({"tp": 2}),
    "cp": Case({"cp": 2}, {"zero": 3}),
    "pp x cp": Case({"pp": 2, "cp": 2}, {"microbatches": 4}),
    "ep": Case({"ep": 2}, {"zero": 3}, experts=True),
    "pp x ep": Case({"pp": 2, "ep": 2}, {"microbatches": 4, "backend": "auto"}, experts=True),
    "dp x tp": Case({"dp": 2, "tp": 2}, {"zero": 2}),
    **{f"{name} on {pp}": Case({"pp": pp}, {"schedule": name, "microbatches": 5}) for name in NAMES for pp in (2, 4)},
    "pp x tp": Case({"pp": 2, "tp": 2}, {"microbatches": 4}),
    "pp x dp, tied": Case(
        {"pp": 2, "dp": 2}, {"zero": 3, "schedule": "vpp", "chunks": 3, "microbatches": 4}, tied=True
    ),
    "bfloat16": Case({"pp": 2, "dp": 2}, {"zero": 3, "param_dtype": torch.bfloat16, "microbatches": 2}),
    "inductor": Case({"pp": 2}, {"backend": "inductor", "microbatches": 4}),
    "the default back end": Case({"dp": 2, "tp": 2}, {"backend": "auto", "zero": 3}),
    "CUDA graphs": Case({"dp": 2, "tp": 2}, {"zero": 3, "cuda_graphs": True}),
    "CUDA graphs, pp": Case({"pp": 2}, {"microbatches": 4, "cuda_graphs": True, "backend": "auto"}),
    "save and resume": Case({"dp": 2}, {"zero": 3}, resumed_on={"pp": 2}),
    **{f"start: {start}": Case({"pp": 4}, {"microbatches": 4}, start) for start in STARTS},
}


def started(case):
    if case.start == "DeviceMesh":
        return init_device_mesh("cuda", tuple(case.mesh.values()), mesh_dim_names=tuple(case.mesh))
    if case.start == "SLURM":  # each task sees one GPU, whatever its local number
        rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
        del os.environ["LOCAL_RANK"]
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS=size)
    elif case.start != "no group":
        options = {"bare": {}, "named": {"backend": "nccl"}, "device_id": {"device_id": torch.device("cuda", 0)}}
        dist.init_process_group(**options[case.start])
    return autopar.ProcessMesh(**case.mesh, timeout=150)


def train(model, optimizer, step, seeds, device):
    losses = []
    for seed in seeds:
        optimizer.zero_grad()
        losses.append(step(**{name: x.to(device) for name, x in text_batch(10, seed=seed).items()}).item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses


def run(case, device, folder):
    def build(mesh=None, **strategy):
        model = (stock("mixtral") if case.experts else llama(layers=8, tie_word_embeddings=case.tied)).float()
        strategy = autopar.Strategy(**{"backend": "eager"} | strategy)  # compiling every case would take minutes
        model = autopar.compile(model, mesh, strategy=strategy) if mesh else model.to(device)
        return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

    def plain_step(**batch):
        (loss := reference(**batch).loss).backward()
        return loss

    model, optimizer = build(started(case), **case.strategy)
    losses = train(model, optimizer, model.step, [0], device)
    if case.resumed_on:
        autopar.save(folder, model, optimizer)
        model, optimizer = build(autopar.ProcessMesh(**case.resumed_on, timeout=150))
        autopar.load(folder, model, optimizer)
    steps = 5 if "cuda_graphs" in case.strategy else 3  # the third is captured
    losses += train(model, optimizer, model.step, range(1, steps), device)
    reference, plain = build()
    expected, tolerance = (
        train(reference, plain, plain_step, range(steps), device),
        0.1 if "param_dtype" in case.strategy else 1e-3,
    )
    torch.testing.assert_close(losses, expected, rtol=tolerance / 10, atol=0)
    for name, parameter in reference.named_parameters():
        found = model.get_parameter(name)
        assert found.device.type == device, name
        for ours, theirs in (found.detach(), parameter), (found.grad, parameter.grad):
            assert (whole(ours) - theirs).norm() <= tolerance * theirs.norm(), name


if __name__ == "__main__":
    run(CASES[sys.argv[1]], "cuda", sys.argv[2])
    autopar.release_cuda_graphs()
    dist.destroy_process_group()
