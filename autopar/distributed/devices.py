"""Gives each real rank its device: a GPU of its own under NCCL, and the CPU under Gloo."""

import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autopar.distributed.environment import local_rank
from autopar.distributed.peers import peers
from autopar.errors import PlanError

_chosen: dict[Any, int] = {}  # by default group: its communicators stay on their first device


class Host(NamedTuple):
    """What one rank sees."""

    name: str
    gpus: tuple[str, ...]  # their UUIDs
    hints: tuple[int | None, ...]  # which of them may be its own, the likeliest first


def local_device(wanted: str | None = None, model: torch.device | None = None) -> torch.device:
    """This rank's device. All ranks call it. `wanted` is a `DeviceMesh`'s type, and `model` where the model is now."""
    backends = dist.get_backend_config()
    has_nccl, kind = "cuda:nccl" in backends, model.type if model else "cpu"
    wanted = wanted or (kind if kind != "cpu" else "cuda" if has_nccl else "cpu")
    if wanted == "cpu" and (has_nccl or "cpu:" in backends):
        return torch.device("cpu")
    if wanted != "cuda" or not has_nccl or not torch.cuda.is_available():
        raise PlanError(
            f"The model or its mesh is on {wanted!r}, and the process group has the back ends {backends!r}. autopar "
            'runs on CUDA GPUs under NCCL, or on CPUs under Gloo. For GPUs, write init_process_group("nccl"), or leave '
            "that call out, with a CUDA build of torch that sees them."
        )
    world: Any = dist.group.WORLD
    if world not in _chosen:
        uuids = tuple(str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count()))
        stated = [each.index if each and each.type == "cuda" else None for each in (world.bound_device_id, model)]
        # NCCL takes two ranks for being on different hosts if their NCCL_HOSTID differs.
        name = os.environ.get("NCCL_HOSTID", socket.gethostname())
        here = Host(name, uuids, (*stated, torch.cuda.current_device(), local_rank()))
        _chosen[world] = assign(peers().objects(here))[peers().rank]
    torch.cuda.set_device(_chosen[world])
    return torch.device("cuda", _chosen[world])


def assign(hosts: Sequence[Host]) -> list[int]:
    """Each rank's GPU, by the first kind of hint that gives no two the same; failing that, in turn on each host."""
    for hints in zip(*(host.hints for host in hosts)):
        picks = {(host.name, host.gpus[i]) for host, i in zip(hosts, hints) if i is not None and i < len(host.gpus)}
        if len(picks) == len(hosts):
            return list(hints)
    taken, indices = dict[tuple[str, str], int](), []
    for rank, host in enumerate(hosts):
        index = next((i for i, gpu in enumerate(host.gpus) if (host.name, gpu) not in taken), None)
        if index is None:
            raise PlanError(
                f"Rank {rank} has no GPU of its own: on {host.name} it sees {len(host.gpus)}, and other ranks have "
                "those. Start one process for each GPU (torchrun --nproc-per-node=gpu, or srun --gpus-per-task=1). To "
                'run on CPUs instead, call init_process_group("gloo") first.'
            )
        taken[host.name, host.gpus[index]] = rank
        indices.append(index)
    return indices
