"""The seconds of one op or one collective, on one rank.

op          overhead + operations / rate + bytes touched / bandwidth
collective  latencies + bytes sent / link bandwidth + the ops that launch it

A GPU's host launches the ops while the device runs earlier ones, so its time is counted apart.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch

from autopar.ir.graph import Graph, Op
from autopar.ir.mesh import Mesh
from autopar.ops.attention import attention, attention_backward
from autopar.ops.dropout_attention import dropout_attention, dropout_attention_backward
from autopar.ops.masked_attention import masked_attention, masked_attention_backward
from autopar.ops.masks import LARGEST_BIAS, TILED_SCORES, UNARY
from autopar.passes.lowered import HELD_SHARE, THIN_SHARE
from autopar.planner.cost.cluster import Cluster
from autopar.planner.strategy import Strategy
from autopar.rules.rule import Rule

aten = torch.ops.aten
_DROPOUT = (dropout_attention, dropout_attention_backward)
_MASKED = (masked_attention, masked_attention_backward, *_DROPOUT)
_ATTENTION = (attention, attention_backward, *_MASKED)
_TRANSCENDENTAL = frozenset(
    getattr(aten, name).default
    for name in "exp log tanh sigmoid erf silu silu_backward gelu gelu_backward softplus _softmax _log_softmax".split()  # noqa: SIM905
)
_CAUSAL_BLOCK = 256  # a causal kernel skips whole blocks of keys only
_UNFUSED = 1.5  # how many times as long attention takes with dropout, whose scores pass through memory
# Measured on an H200: how many times as long a score takes with a bias, and with heads of 64 or less; and a
# half-precision matmul with a size that is no multiple of 8.
_BIASED, _NARROW, _UNALIGNED = 2.6, 1.27, 4.0
_LAUNCHING_OPS = 8  # to allocate, split into blocks, launch and wait


def flops(graph: Graph, op: Op, rule: Rule | None) -> float:
    """The unsharded op's arithmetic in matmuls. Any other op is bound by the bytes that it moves."""
    total = float(graph.hint(rule.flops)) if rule else 0.0
    if op.target in _MASKED:
        return total * _unmasked_share(graph, op)
    if op.target in _ATTENTION and op.arguments["causal"]:
        total *= 1 + min(1.0, _CAUSAL_BLOCK / max(graph.hint(op.arguments["key"].shape[2]), 1))
    return total


def _lengths(graph: Graph, op: Op) -> tuple[int, int]:
    return graph.hint(op.arguments["query"].shape[2]), graph.hint(op.arguments["key"].shape[2])


def _unmasked_share(graph: Graph, op: Op) -> float:
    """Of the scores under a described mask, for the slowest usual batch: one document a sample, and no padding."""
    (queries, keys), arguments = _lengths(graph, op), op.arguments
    lowest, highest = arguments["lowest"], arguments["highest"]
    if highest is None:
        highest = max(keys - queries, 0) if {"le", "lt"} & {*arguments["relations"]} else keys
    return _band_share(queries, keys, -queries if lowest is None else graph.hint(lowest), graph.hint(highest))


@cache
def _band_share(queries: int, keys: int, lowest: int, highest: int) -> float:
    at = np.arange(queries)
    seen = (at + highest + _CAUSAL_BLOCK // 2).clip(0, keys) - (at + lowest).clip(0, keys)
    return float(seen.clip(1).mean() / keys)


def together(size: float, operands: float) -> int:
    """How many micro-batches share one matmul into a gradient of `size` bytes. Several do if `operands` is small."""
    return int(HELD_SHARE * size / operands) + 1 if 0 < operands <= THIN_SHARE * size else 1


def accumulated(size: float, operands: float, microbatches: int) -> float:
    """The bytes of a gradient that one micro-batch's matmul touches."""
    return size * (2 * -(-microbatches // together(size, operands)) - 1) / microbatches


class OpCostModel:
    def __init__(self, cluster: Cluster, mesh: Mesh, strategy: Strategy | None = None) -> None:
        self.cluster, self.mesh, self.fuses = cluster, mesh, bool(strategy and strategy.fuses)
        self.replays = bool(strategy and strategy.cuda_graphs)  # so that the host's launches take no time
        hosts = np.reshape(mesh.process_ids, mesh.shape) // cluster.devices_per_host
        # Along each dimension, over how many hosts the most scattered group lies.
        self._hosts = {
            name: int((np.diff(np.sort(hosts, dim), axis=dim) != 0).sum(dim).max()) + 1
            for dim, name in enumerate(mesh.dim_names)
        }

    def redundancy(self, graph: Graph, op: Op | None) -> float:
        """How many times its `flops` an op costs here."""
        if op is None or op.target not in _ATTENTION:
            return 1.0
        if op.target in _DROPOUT:
            dtype, rate = op.operands[0].dtype, self.cluster.compute_rate
            return _UNFUSED * rate(dtype) / rate(torch.promote_types(dtype, torch.float32))
        if self.cluster.device_type == "cpu":
            return 1.0
        arguments = op.arguments
        narrow = _NARROW if graph.hint(arguments["query"].shape[3]) <= 64 else 1.0
        if op.target not in _MASKED:
            return narrow * (1.0 if arguments["mask"] is None else _BIASED)
        # Documents and long samples get calls of their own. The rest get a bias, over all scores unless it is huge.
        scores, window = math.prod(_lengths(graph, op)), arguments["lowest"] is not None
        if scores > LARGEST_BIAS:
            return narrow * (_BIASED if window else 1.0)
        short = graph.hint(arguments["query"].shape[1]) * scores <= TILED_SCORES
        padding = short and not {*arguments["relations"]}.isdisjoint(UNARY)
        return narrow * (_BIASED / _unmasked_share(graph, op) if window or padding else 1.0)

    def misalignment(self, dtype: Any, sizes: Iterable[int]) -> float:
        """How many times as long a matmul takes, given a rank's sizes of its dimensions but for the samples'."""
        slow = self.cluster.device_type == "cuda" and dtype.itemsize == 2 and any(size % 8 for size in sizes)
        return _UNALIGNED if slow else 1.0

    def traffic(self, size: float) -> float:
        """The seconds in which one op reads and writes `size` bytes."""
        cluster = self.cluster
        cached = min(size, cluster.cache_bytes) if cluster.cache_bandwidth else 0
        return (cached and cached / (cluster.cache_bandwidth or 1)) + (size - cached) / cluster.memory_bandwidth

    def kernel(self, kernel: Any, dtype: Any, operations: float, size: float, written: float) -> float:
        """A kernel that does `operations` in matmuls, touches `size` bytes, and of those writes `written`."""
        cluster = self.cluster
        if operations:
            efficiency = cluster.attention_efficiency if kernel in _ATTENTION else cluster.matmul_efficiency
            seconds = operations / (cluster.compute_rate(dtype) * efficiency)
            moving = size / (cluster.matmul_bandwidth or cluster.memory_bandwidth)
            # A GPU loads tiles while it multiplies others, so the longer of the two times all but hides the shorter.
            overlaps = cluster.device_type == "cuda" and cluster.matmul_bandwidth is None
            seconds = math.hypot(seconds, moving) if overlaps else seconds + moving
            return cluster.op_overhead_seconds + cluster.matmul_overhead_seconds + seconds
        seconds = self.traffic(size)
        if cluster.transcendental_rate and kernel in _TRANSCENDENTAL:
            seconds = max(seconds, written / dtype.itemsize / cluster.transcendental_rate)
        return cluster.op_overhead_seconds + seconds

    def collective(self, kind: str, size: float, mesh_dim: str) -> float:
        """One call, whose largest buffer on a rank has `size` bytes."""
        cluster, ranks, hosts = self.cluster, self.mesh.size(mesh_dim), self._hosts.get(mesh_dim, 1)
        if kind == "send":
            return cluster.collective_seconds(kind, size, ranks, hosts > 1)
        seconds = cluster.collective_seconds(kind, size, ranks, False) if hosts < ranks else 0.0
        if hosts > 1:
            # A host's members share the traffic that leaves it, each through its own port.
            seconds = max(seconds, cluster.collective_seconds(kind, size / (ranks // hosts), ranks, True))
        return seconds + _LAUNCHING_OPS * cluster.op_overhead_seconds
