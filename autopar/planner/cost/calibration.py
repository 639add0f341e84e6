"""Measures the ranks at hand, for the planner's cost model.

All ranks run each measurement at once, since in training they also compete for caches, memory and links. Each figure
is the slowest rank's mean, so that all return the same `Cluster`. The measurements of a GPU have run only on a CPU.
"""

import itertools
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from autopar.distributed.devices import local_device
from autopar.distributed.mesh import DEFAULT_TIMEOUT
from autopar.distributed.process_world import ProcessCommunicator
from autopar.errors import ExecutionError
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ops.attention import attend, attend_backward
from autopar.ops.matmul import matmul, matmul_into
from autopar.planner.cost.cluster import UNKNOWN, Cluster, CollectiveName, Link, collective_traffic

_SECONDS = 0.12  # of each measurement
_LEAST_SHARE = 1e-3
_MIB = 1 << 20
_SMALL_MATMULS = ((32, 128, 128), (32, 128, 384), (128, 128, 384))
_MATMULS = (*_SMALL_MATMULS, (32, 1024, 1024), (128, 1024, 1024), (384, 384, 1024), (512, 1024, 1024))
_MESSAGES = (1 << 12, 1 << 17, 1 << 20, 1 << 23)
_POOL = 64 * _MIB  # more than a processor's cache, so that going round it finds each tensor cold


def calibrate() -> Cluster:
    """Call it on every rank of a started process group. It takes some forty measurements of a tenth of a second."""
    if not dist.is_initialized():
        raise ExecutionError(
            "calibrate() measures real ranks. Start a process group first, or run `autopar calibrate`."
        )
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        device = local_device()
        return (_Bench if device.type == "cpu" else _GpuBench)(device).cluster()


def fit(amounts: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[float]:
    """The seconds that a unit of each amount takes, by least relative squares. Each accounts for a little at least."""
    shares = np.array(amounts, dtype=float) / np.array(seconds)[:, None]
    scale, free = shares.max(0), np.ones(shares.shape[1], dtype=bool)
    while True:
        solution = np.full(len(free), _LEAST_SHARE)
        solution[free] = np.linalg.lstsq((shares / scale)[:, free], np.ones(len(seconds)), rcond=None)[0]
        if solution.min() >= _LEAST_SHARE:
            return (solution / scale).tolist()
        free[solution.argmin()] = False


class _Bench:
    scale = 1  # of each side of a matrix
    dtype = torch.float32  # of attention

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def cluster(self) -> Cluster:
        hosts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(hosts, (socket.gethostname(), Cluster.resolve(None).model_dump_json()))
        nominal, counts = Cluster.model_validate_json(hosts[0][1]), Counter(name for name, _ in hosts)
        local = counts[hosts[0][0]]
        if [name for name, _ in hosts] != [name for name in counts for _ in range(local)]:
            raise ExecutionError(f"Each host must have as many ranks as the others, numbered in a row, not {counts}.")
        figures: dict[str, Any] = {
            "name": f"{len(hosts)} x {nominal.name.removesuffix(UNKNOWN)}",
            "devices_per_host": local,
            "update_rate": self.update(),
            "measured": True,
            **self.one_device(nominal),
        }
        if self.device.type == "cpu":
            shared = nominal.devices_per_host if nominal.devices_per_host <= len(hosts) else 1
            figures["memory_bytes"] = nominal.memory_bytes * shared // local
        ids, shape = tuple(range(len(hosts))), (len(counts), local)
        for name, dims in {"within_host": ("hosts", PIPELINE), "between_hosts": (PIPELINE, "devices")}.items():
            if (mesh := Mesh(dims, shape, ids)).size(PIPELINE) > 1:
                figures[name], figures["overlap"] = self.link(mesh)
        return Cluster(**dict(nominal) | figures)

    def one_device(self, nominal: Cluster) -> dict[str, Any]:
        overhead = self.overhead()
        matmul_overhead, rate, matmul_bandwidth = self.matmuls()
        return {
            "flops": {name: self.rate(getattr(torch, name)) for name in nominal.flops} | {"float32": rate},
            "matmul_bandwidth": matmul_bandwidth,
            "matmul_overhead_seconds": max(matmul_overhead - overhead, 0.0),
            "attention_efficiency": self.attention(96, 32) / rate,
            "transcendental_rate": self.transcendental(),
            "op_overhead_seconds": overhead,
            **self.bandwidths(),
        }

    def tensor(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(shape, 0.5, dtype=dtype, device=self.device)

    def operand(self, *shape: int) -> Tensor:
        return self.tensor(*shape, dtype=self.dtype)

    def cold(self, *shape: int) -> Callable[[], Tensor]:
        count = max(2, _POOL * self.scale // (4 * int(np.prod(shape))))
        return itertools.cycle(self.tensor(count, *shape).unbind()).__next__

    def seconds(self, work: Callable[[], object], before: Callable[[], object] | None = None) -> float:
        """Every rank runs `work` equally often, so it may hold collectives."""

        def once() -> float:
            if before:
                before()
            self._synchronise()
            start = time.perf_counter()
            work()
            self._synchronise()
            return time.perf_counter() - start

        once()
        start = time.perf_counter()
        once()
        count = min(max(int(_SECONDS / self._slowest(time.perf_counter() - start)), 3), 2000)
        # A step adds up many ops, the slow ones too, so the mean is what counts; but not one outlier.
        return self._slowest(statistics.mean(sorted(once() for _ in range(count))[:-1]))

    def _synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _slowest(self, seconds: float) -> float:
        value = torch.tensor(seconds, dtype=torch.float64, device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def overhead(self) -> float:
        """The time to launch one op and its usual view, when the ops before it have pushed it out of the cache."""
        x, flush = self.tensor(8, 8), self.tensor(_MIB // 4)

        def work() -> None:
            for _ in range(2):
                y = matmul(x.reshape(8, 8), x.permute(1, 0)).reshape(2, 4, 8)
                y = y * y.pow(2).mean(-1, keepdim=True).add(1.0).rsqrt()
                torch.ops.aten.silu.default(torch.cat([y.permute(1, 0, 2)] * 2)).sum(0).reshape(-1)

        return self.seconds(work, flush.neg_) / 18

    def matmuls(self) -> tuple[float, float, float]:
        """Overhead, rate and bandwidth of a linear layer's three matmuls, on weights that are not in the cache."""
        amounts, seconds = [], []
        for shape in _MATMULS:
            rows, inner, outer = (side * self.scale for side in shape)
            x, dy, weights = self.tensor(rows, inner), self.tensor(rows, outer), self.cold(outer, inner)

            def work(x: Tensor = x, dy: Tensor = dy, weights: Callable[[], Tensor] = weights) -> None:
                matmul(x, weights().t())
                matmul(dy, weights())
                matmul_into(dy.t(), x, weights(), True)

            amounts.append((1, 2 * rows * inner * outer, 4 * (rows * inner + rows * outer + inner * outer)))
            seconds.append(self.seconds(work) / 3)
        overhead, per_operation, per_byte = fit(amounts, seconds)
        return overhead, 1 / per_operation, 1 / per_byte

    def rate(self, dtype: torch.dtype) -> float:
        side = 256 * self.scale
        x = self.tensor(side, side, dtype=dtype)
        return 2 * side**3 / self.seconds(lambda: matmul(x, x.t()))

    def attention(self, length: int, width: int) -> float:
        x = self.operand(4, length, 8, width).transpose(1, 2)

        def work() -> None:
            attend_backward(x, x, x, x, *attend(x, x, x, None, False, None), None, False, None)

        return 14 * x.numel() * length / self.seconds(work)

    def transcendental(self) -> float:
        x = self.tensor(self.scale**3 << 16)
        return 2 * x.numel() / self.seconds(lambda: torch.ops.aten.silu_backward(x, torch.nn.functional.silu(x)))

    def update(self) -> float:
        parameters = [self.tensor(_MIB * self.scale) for _ in range(4)]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        return sum(map(torch.numel, parameters)) / self.seconds(torch.optim.AdamW(parameters, fused=True).step)

    def bandwidths(self) -> dict[str, float]:
        """An op in training has one operand that was just made and one that was saved long ago, and a new result."""

        def bandwidth(size: int) -> float:
            fresh, saved = self.tensor(size // 4), self.cold(size // 4)
            return 3 * size / self.seconds(lambda: fresh * saved())

        small, large = _MIB // 4 * self.scale**2, 32 * _MIB * self.scale
        cache, memory = bandwidth(small), bandwidth(large)
        # How much of a middling op must have been in the cache, for it to be as fast as it was.
        middle = large // 8
        share = (1 / memory - 1 / bandwidth(middle)) / (1 / memory - 1 / cache) if cache > memory else 0.0
        cached = int(3 * middle * min(max(share, small / middle), 1.0))
        return {"memory_bandwidth": memory, "cache_bandwidth": max(cache, memory), "cache_bytes": cached}

    def link(self, mesh: Mesh) -> tuple[Link, float]:
        """Along the mesh's pipeline dimension: each collective's own link, and how much of one hides behind compute."""
        communicator, ranks = ProcessCommunicator(mesh, self.device, DEFAULT_TIMEOUT), mesh.size(PIPELINE)
        communicator.connect([PIPELINE], [(member, member ^ 1) for member in range(ranks - ranks % 2)])
        here, matrix = mesh.coordinates(dist.get_rank())[PIPELINE], self.tensor(256 * self.scale, 256 * self.scale)

        def compute(times: int = 1) -> None:
            for _ in range(times):
                matmul(matrix, matrix)

        def call(kind: str, size: int) -> Callable[[], Callable[[], object]]:
            full, other = (self.tensor(ranks, size // 4 // ranks + 1).zero_() for _ in range(2))
            calls: dict[str, Any] = {
                "all_reduce": lambda: communicator.all_reduce(full, PIPELINE, "sum"),
                "all_gather": lambda: communicator.all_gather(full[here], full, PIPELINE),
                "reduce_scatter": lambda: communicator.reduce_scatter(full, other[0], PIPELINE),
                "all_to_all": lambda: communicator.all_to_all(full, other, PIPELINE),
                "broadcast": lambda: communicator.broadcast(full, PIPELINE, 0),
                "send": lambda: exchange(full),
            }
            return calls[kind]

        def exchange(tensor: Tensor) -> Callable[[], object]:
            """There and back, between neighbours."""
            moves = (communicator.receive, communicator.send) if here % 2 else (communicator.send, communicator.receive)
            for move in moves if here ^ 1 < ranks else ():
                move(tensor, here ^ 1)()
            return lambda: None

        def finishing(start: Callable[[], Callable[[], object]]) -> Callable[[], object]:
            return lambda: start()()

        links = {}
        for kind in get_args(CollectiveName):
            sizes = [size * self.scale for size in _MESSAGES]
            # With some compute before each call, the backend's threads have gone to sleep, as in training.
            seconds = [self.seconds(finishing(call(kind, size)), compute) for size in sizes]
            seconds = [each / 2 for each in seconds] if kind == "send" else seconds
            latency, per_byte = fit([collective_traffic(kind, size, ranks) for size in sizes], seconds)
            links[kind] = Link(latency=latency, bandwidth=1 / per_byte)
        start = call("all_reduce", _MESSAGES[-1] * self.scale)
        alone = self.seconds(finishing(start))
        times = int(2 * alone / self.seconds(compute)) + 1

        def both() -> None:
            wait = start()
            compute(times)
            wait()

        hidden = (alone + self.seconds(lambda: compute(times)) - self.seconds(both)) / alone
        return links["send"].model_copy(update={"collectives": links}), min(max(hidden, 0.0), 1.0)


class _GpuBench(_Bench):
    """Measures in half precision, on sizes that keep the device busy, and apart from the host's time."""

    scale, repeats = 8, 8

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.float16 if old else torch.bfloat16

    def one_device(self, nominal: Cluster) -> dict[str, Any]:
        """A known card keeps its peak rates, against which MFU counts. An unknown one gets those that it reaches."""
        side = 1024 * self.scale
        square = self.operand(side, side)
        rate = 2 * side**3 / self.seconds(lambda: matmul(square, square.t()))
        flops, x = nominal.flops, self.operand(64 * _MIB * self.scale // 4)
        if nominal.name.endswith(UNKNOWN):
            flops = {name: self.rate(getattr(torch, name)) for name in flops} | {str(self.dtype)[6:]: rate}
        peak = flops[str(self.dtype)[6:]]
        return {
            "flops": flops,
            "matmul_efficiency": rate / peak,
            "attention_efficiency": self.attention(8 * self.scale**3, 128) / peak,
            "memory_bandwidth": 2 * x.nbytes / self.seconds(lambda: x * 2),
            "launch_seconds": self.overhead(),  # its ops are so small that the host is the limit
        }

    def operand(self, *shape: int) -> Tensor:
        """Random, since equal numbers draw less power, and a GPU then runs faster than in training."""
        generator = torch.Generator(self.device).manual_seed(0)
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)

    def seconds(self, work: Callable[[], object], before: Callable[[], object] | None = None) -> float:
        """Calls follow each other with no wait, as in a step. Nothing need push them out of the host's cache."""

        def several() -> None:
            for _ in range(self.repeats):
                work()

        return super().seconds(several) / self.repeats
