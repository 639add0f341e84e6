"""The GPU presets against kernels that were timed on an H200, and the parts of their cost model."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import Cluster, FakeMesh, Strategy
from autopar.planner.cost import calibration
from autopar.planner.cost.cluster import PRESETS
from tests.ranks import run_ranks
from tests.reference import llama

H200 = PRESETS["h200"]
QUICK_HOST = H200.model_copy(update={"launch_seconds": 0.0})


class Calls(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)

    def forward(self, *inputs):
        return self.function(*self.weights, *inputs).sum()


def cost(function, *shapes, inputs=(), cluster=QUICK_HOST, **strategy):
    strategy = Strategy(search="none", recompute=False, **strategy)
    model = autopar.compile(Calls(function, *shapes), FakeMesh(dp=1), strategy=strategy, cluster=cluster)
    return model.prepare(*(torch.empty(*x, dtype=dtype, device="meta") for *x, dtype in inputs)).cost


@pytest.mark.parametrize(
    ("shape", "causal", "dense_mask"), [((4, 2048, 64), 1.12e-3, 5.33e-3), ((1, 8192, 128), 6.47e-3, 31.45e-3)]
)
def test_attention_takes_what_was_measured(shape, causal, dense_mask):
    samples, length, width = shape
    shapes = [(samples, heads, length, width) for heads in (32, 8, 8)]

    def attend(query, key, value, mask=None):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)

    assert cost(attend, *shapes).compute_seconds == pytest.approx(causal, rel=0.15)
    masked = cost(attend, *shapes, inputs=[(samples, 1, length, length, torch.bool)])
    assert masked.compute_seconds == pytest.approx(dense_mask, rel=0.15)


def test_matmuls_by_shape():
    def rate(tokens, outputs):
        return cost(lambda w, x: x @ w.t(), (outputs, 4096), inputs=[(tokens, 4096, torch.bfloat16)])

    large, thin, unaligned = rate(8192, 8192), rate(16, 8192), rate(8192, 8191)
    flops = 4 * 8192 * 8192 * 4096
    assert 650e12 < flops / large.compute_seconds < 760e12  # a Llama's reached 740e12
    assert thin.compute_seconds > 2 * 8192 * 4096 * 2 / H200.memory_bandwidth
    assert unaligned.compute_seconds > 3 * large.compute_seconds
    assert large.utilisation == pytest.approx(flops / (large.step_seconds * 989.5e12))


def test_a_fused_kernel_moves_only_its_ends():
    def chain(x):
        return x.add(1).mul(2).neg().add(3).mul(4).neg().add(5).mul(6).neg()

    size, bandwidth = 2 * 2**27, H200.memory_bandwidth
    eager, fused = (cost(chain, (2**27,), backend=each).stages.forward[0] for each in ("eager", "inductor"))
    assert eager == pytest.approx(19 * size / bandwidth, rel=0.1)
    assert fused == pytest.approx(size / bandwidth, rel=0.5)


def test_the_host_bounds_small_steps_unless_they_are_replayed():
    def plan(tokens, **strategy):
        with torch.device("meta"):
            model, ids = llama(hidden_size=2048).float(), torch.zeros(4, tokens, dtype=torch.long)
        model = autopar.compile(model, FakeMesh(dp=2), strategy=Strategy(search="none", **strategy), cluster="h200")
        return model.prepare(input_ids=ids, labels=ids)

    small, twice, replayed, large = plan(8), plan(16), plan(8, cuda_graphs=True), plan(32768)
    assert small.cost.host_ratio > 2 and large.cost.host_ratio < 1
    assert small.cost.compute_seconds == pytest.approx(twice.cost.compute_seconds, rel=0.05)
    assert replayed.cost.compute_seconds < small.cost.compute_seconds / 2
    assert ["cuda_graphs=True" in each.explain() for each in (small, replayed, large)] == [True, False, False]
    assert large.cost.tokens_per_second == pytest.approx(4 * 32768 / (2 * large.cost.step_seconds))
    assert f"{large.cost.tokens_per_second:,.0f} tokens a second" in large.explain()


@pytest.mark.parametrize(
    ("card", "preset", "nvlink"),
    [
        ("NVIDIA B200", "b200", True),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", True),
        ("NVIDIA A100 80GB PCIe", "a100", False),
        ("NVIDIA H100 PCIe", "h100-pcie", False),
        ("NVIDIA L40S", "l40s", False),
        ("NVIDIA L4", "l4", False),
        ("NVIDIA GeForce RTX 4090", "rtx-4090", False),
        ("NVIDIA A10G", None, False),
    ],
)
def test_cards_are_known_by_name(card, preset, nvlink, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=card, total_memory=1))
    cluster, like = Cluster.local(torch.device("cuda")), PRESETS[preset or "a100"]
    assert (cluster.flops, cluster.memory_bandwidth) == (like.flops, like.memory_bandwidth)
    assert ("unknown" in cluster.name, cluster.within_host.bandwidth > 1e11) == (preset is None, nvlink)


def measure_as_a_gpu(name):
    """At small sizes, on the CPU."""
    calibration._SECONDS, calibration._MESSAGES, calibration._MIB, calibration._POOL = 0.0, (1 << 10, 1 << 16), 4096, 1
    Cluster.resolve = lambda _: H200.model_copy(update={"name": name, "flops": {"bfloat16": 1e15, "float32": 1e14}})
    bench = calibration._GpuBench(torch.device("cpu"))
    bench.scale, bench.repeats = 1, 2
    return bench.cluster()


@pytest.mark.parametrize("known", [True, False])
def test_calibrating_a_gpu(known):
    first, second = run_ranks(measure_as_a_gpu, 2, "card" if known else f"card{calibration.UNKNOWN}")
    assert first == second and first.measured and first.name == "2 x card"
    assert (first.flops["bfloat16"] == 1e15) == known  # MFU counts against the peak, where that is known
    assert first.flops["bfloat16"] * first.matmul_efficiency < 1e13 and first.memory_bandwidth < 1e12
    assert first.launch_seconds != H200.launch_seconds and first.cache_bandwidth is None
