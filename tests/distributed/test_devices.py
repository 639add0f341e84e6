"""Which device each rank takes. CUDA is a stand-in here; test_nccl.py has the real thing."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.distributed import environment as launcher
from autopar.distributed.devices import Host, assign, local_device
from tests.ranks import run_ranks
from tests.script import language, sgd, train_both


def hosts(names, gpus, **hints):
    kinds = [
        hints.get(kind, [default] * len(names)) for kind, default in (("bound", None), ("current", 0), ("local", None))
    ]
    return [Host(name, tuple(seen), tuple(own)) for name, seen, *own in zip(names, gpus, *kinds)]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (hosts("aabb", ["xy"] * 4, local=[0, 1, 0, 1]), [0, 1, 0, 1]),  # torchrun, and nobody set the device
        (hosts("aa", ["wxyz"] * 2, current=[3, 2], local=[0, 1]), [3, 2]),  # the user did
        (hosts("aa", ["xy"] * 2, bound=[1, 0], local=[0, 1]), [1, 0]),  # device_id=
        (hosts("aa", ["x", "y"], local=[0, 1]), [0, 0]),  # SLURM, one GPU a task
        (hosts("abab", ["xy"] * 4), [0, 0, 1, 1]),  # no launcher's variables at all
    ],
)
def test_each_rank_gets_its_own_gpu(ranks, expected):
    assert assign(ranks) == expected


def test_too_few_gpus():
    with pytest.raises(autopar.Error, match=r"Rank 2 has no GPU of its own.*nproc-per-node"):
        assign(hosts("aaa", ["xy"] * 3, local=[0, 1, 2]))


def with_two_gpus():
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_properties": lambda index: SimpleNamespace(uuid=index),
        "set_device": mock.Mock(),
    }
    with pytest.raises(autopar.Error, match=r'on \'cuda\'.*init_process_group\("nccl"\)'):
        local_device("cuda")
    with mock.patch.multiple(torch.cuda, **cuda):
        assert local_device() == torch.device("cpu")  # Gloo was asked for by name
        with pytest.raises(autopar.Error, match="on 'cuda'"):
            local_device(model=torch.device("cuda", 0))
        for backends in "cuda:nccl", "cpu:gloo,cuda:nccl":
            with mock.patch.object(dist, "get_backend_config", return_value=backends):
                assert local_device() == local_device("cuda") == torch.device("cuda", dist.get_rank())
                assert local_device("cpu") == torch.device("cpu")
    cuda["set_device"].assert_called_with(dist.get_rank())


def test_the_back_end_decides_and_a_gpu_is_never_dropped_silently():
    run_ranks(with_two_gpus, 2)


def under_slurm(port):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME":
        del os.environ[name]
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS="2", MASTER_PORT=str(port))
    os.environ.update(SLURM_STEP_NODELIST="127.0.0.[1-2],other", SLURM_STEP_TASKS_PER_NODE="2(x1)")
    models = autopar.compile(language(), autopar.ProcessMesh(dp=2, timeout=60)), language()
    train_both(*models, sgd(*models))
    return dist.get_rank(), launcher.local_rank(), models[0].plan.cluster.devices_per_host


@pytest.mark.skipif(torch.cuda.is_available(), reason="would start NCCL")
def test_srun_needs_no_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert run_ranks(under_slurm, 2, port) == [(0, 0, 2), (1, 1, 2)]
