"""What torchrun, SLURM or Open MPI has told this process, and starting the default process group from that."""

import atexit
import os
import re
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autopar.errors import PlanError


def _number(*names: str) -> int | None:
    """The number in the first of these variables that is set. SLURM writes one for each host: "8(x2),4"."""
    found = (re.match(r"\s*(\d+)", os.environ.get(name, "")) for name in names)
    return next((int(match[1]) for match in found if match), None)


def local_rank() -> int | None:
    return _number("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def ranks_on_this_host() -> int | None:
    if "LOCAL_WORLD_SIZE" not in os.environ and (_number("SLURM_STEP_NUM_TASKS") or 0) > 1:
        return _number("SLURM_STEP_TASKS_PER_NODE")
    return _number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def _slurm_rendezvous() -> dict[str, Any]:
    """Where the ranks meet: on the step's first host, at a port that depends on the step, unless the user has said."""
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "localhost"))  # gpu[03-07,09],cpu1
    host = os.environ.get("MASTER_ADDR", hosts.partition(",")[0])
    step = (_number("SLURM_JOB_ID") or 0) * 7 + (_number("SLURM_STEP_ID") or 0)
    port = _number("MASTER_PORT") or 20000 + step % 10000
    rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return {"init_method": f"tcp://{host}:{port}", "rank": rank, "world_size": size}


def start_process_group(mesh: str, size: int, timeout: float) -> None:
    """Starts the default group: under NCCL if there is a GPU, and else under Gloo."""
    if "RANK" in os.environ:
        rendezvous: dict[str, Any] = {}
    elif size == 1:
        rendezvous = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    elif "SLURM_PROCID" in os.environ and _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") == size:
        rendezvous = _slurm_rendezvous()
    else:
        raise PlanError(
            f"ProcessMesh({mesh}) needs {size} processes. Start the script with `torchrun --nproc-per-node {size}` or "
            f"`srun --ntasks {size}`, or use FakeMesh({mesh}) in one process."
        )
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # So that `.cuda()` means this rank's GPU from here on. A task that sees a single GPU has that one.
    if gpus and torch.cuda.current_device() == 0 and (local_rank() or 0) < gpus:
        torch.cuda.set_device(local_rank() or 0)
    try:
        dist.init_process_group("nccl" if gpus else "gloo", timeout=timedelta(seconds=timeout), **rendezvous)
    except (RuntimeError, ValueError) as error:
        raise PlanError(
            "The processes could not meet. All need the same MASTER_ADDR and MASTER_PORT, and CPU ranks on several "
            f"hosts may need GLOO_SOCKET_IFNAME set to the network interface between them. torch said: {error}"
        ) from error
    atexit.register(_stop)


def _stop() -> None:
    # After an exception the others may still be in a collective, and NCCL's orderly shutdown would wait for them.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
