"""`autopar calibrate` on one rank."""

import os
from collections.abc import Iterator

import torch.distributed as dist

from autopar.cli.progress import Event, Line, Status
from autopar.distributed.mesh import ProcessMesh
from autopar.planner.cost.calibration import calibrate
from autopar.planner.plan.explain import format_bytes, format_seconds


def measure(output: str, timeout: float) -> Iterator[Event]:
    mesh = ProcessMesh(int(os.environ["WORLD_SIZE"]), timeout=timeout)
    yield Status(f"Measuring on {mesh.size()} ranks")
    cluster = calibrate()
    if dist.get_rank() == 0:
        cluster.save(output)
    rates = {dtype: rate * cluster.matmul_efficiency for dtype, rate in cluster.flops.items()}
    figures = {f"{dtype} matmuls": f"{rate / 1e9:,.1f} GFLOP/s" for dtype, rate in rates.items()}
    figures["memory"] = f"{format_bytes(cluster.memory_bytes)} at {format_bytes(cluster.memory_bandwidth)}/s"
    figures["time an op"] = format_seconds(cluster.launch_seconds or cluster.op_overhead_seconds)
    links = {"within a host": cluster.within_host}
    links |= {"between hosts": cluster.between_hosts} if mesh.size() > cluster.devices_per_host else {}
    for name, link in links.items():
        figures[name] = f"{format_seconds(link.latency)} + {format_bytes(link.bandwidth)}/s"
    for name, figure in figures.items():
        yield Line(f"{name:19}{figure}")
    yield Line(f"\nSaved to {output}. Plan with it: --cluster {output}")
