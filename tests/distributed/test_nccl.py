"""Real NCCL ranks on one card, where there is one; and everywhere, the same calls and cases over Gloo.

NCCL accepts ranks that share a GPU if each claims a host of its own, and then connects them by loopback sockets. That
shows results, ordering and hangs, and says nothing of speed.
"""

import math
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from autopar import api
from autopar.distributed import process_world
from autopar.distributed.axis_groups import AxisGroup
from autopar.parameters.sharded_store import ShardedWeights
from tests.distributed.nccl_cases import CASES, run
from tests.ranks import run_ranks

SECONDS = 240


def ranks_of(name):
    return math.prod(CASES[name].mesh.values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CASES)
def test_under_nccl(name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks_of(name)),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    start = partial(
        subprocess.Popen, [sys.executable, "-m", run.__module__, name, tmp_path], cwd=Path(__file__).parents[2]
    )
    ranks = [start(env=shared | {"RANK": str(rank), "NCCL_HOSTID": f"host{rank}"}) for rank in range(ranks_of(name))]
    deadline = time.monotonic() + SECONDS
    try:
        assert [rank.wait(max(deadline - time.monotonic(), 0)) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()


class Spread(ShardedWeights):
    def __init__(self, module, mesh, device, dtype, spread):
        full = sum(parameter.numel() for parameter in module.parameters())
        super().__init__(module, mesh, device, dtype, spread=True)
        assert sum(parameter.to_local().numel() for parameter in module.parameters()) < 1.2 * full / mesh.size()


def as_on_gpus(names, folder):
    process_world.AXIS_GROUPS["cpu"], api.ShardedWeights = AxisGroup, Spread
    for name in names:
        run(CASES[name], "cpu", folder)


@pytest.mark.parametrize(
    "names", [("zero-3", "tp", "zb-v on 2", "save and resume"), ("dp x tp", "pp x dp, tied", "bfloat16")], ids=str
)
def test_the_same_calls_over_gloo(names, tmp_path):
    run_ranks(as_on_gpus, ranks_of(names[0]), names, tmp_path, timeout=280)
