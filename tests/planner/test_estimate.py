import pytest
import torch

from autopar import Cluster, FakeMesh
from autopar.planner.cost.cluster import Link
from autopar.planner.cost.ops import OpCostModel
from benchmarks import prediction, workloads
from tests.planner.small import plan_chain, plan_transformer
from tests.ranks import run_ranks

WIDTH, ROWS = 256, 4096
WEIGHTS = 4 * 4 * WIDTH**2
FREE = Link(latency=0, bandwidth=1e30)
ARITHMETIC_ALONE = Cluster(
    devices_per_host=8,
    memory_bytes="1TB",
    flops={"float32": 1e9},
    memory_bandwidth=1e30,
    op_overhead_seconds=0,
    within_host=FREE,
    between_hosts=FREE,
)


def cost(mesh, **options):
    return plan_chain((WIDTH,) * 5, ROWS, mesh, **{"cluster": ARITHMETIC_ALONE, "search": "none"} | options).cost


def test_time_is_the_products_and_the_bubble():
    product = 2 * ROWS * WIDTH**2 / 1e9  # four forward, four for the weights, three for their inputs
    assert cost(FakeMesh(dp=4)).step_seconds == pytest.approx(11 * product / 4)
    assert cost(FakeMesh(dp=4)).utilisation == pytest.approx(1)
    piped = cost(FakeMesh(pp=2), stages={"layers.1": 0, "layers.2": 1}, microbatches=8, schedule="fthenb")
    assert piped.step_seconds == pytest.approx((8 * 6 + 5) * product / 8)


def test_memory_and_traffic_by_formula():
    hosts = ARITHMETIC_ALONE.model_copy(update={"device_type": "cpu"})  # which keep their gradients between steps
    plain, sharded = (cost(FakeMesh(dp=4), zero=zero, cluster=hosts) for zero in (0, 2))
    (memory,) = plain.memory
    assert (memory.parameters, memory.gradients, memory.optimizer) == (WEIGHTS, WEIGHTS, 2 * WEIGHTS)
    # Four outputs are saved, and this rank's rows of the input.
    assert memory.activations == pytest.approx(5 * 4 * ROWS * WIDTH / 4, rel=1e-3)
    assert (sharded.param_bytes, sharded.memory[0].optimizer) == (WEIGHTS / 4, WEIGHTS / 2)
    assert plain.comm_bytes == sharded.comm_bytes == pytest.approx(2 * WEIGHTS * 3 / 4, rel=1e-3)
    assert cost(FakeMesh(dp=4), optimizer="sgd").memory[0].optimizer == 0
    assert cost(FakeMesh(dp=4), optimizer=12).memory[0].optimizer == 3 * WEIGHTS


def test_a_schedule_sets_how_many_microbatches_are_held():
    def held(schedule):
        plan = plan_transformer(FakeMesh(pp=2), microbatches=8, schedule=schedule, search="none")
        return [memory.activations for memory in plan.cost.memory]

    (first, last), everything = held("1f1b"), held("fthenb")
    assert everything == [4 * first, 8 * last]


def test_mixed_precision_keeps_a_master_copy():
    (memory,) = cost(FakeMesh(1), param_dtype=torch.bfloat16).memory
    assert (memory.parameters, memory.gathered) == (WEIGHTS, WEIGHTS / 2)


def test_a_group_pays_for_the_links_that_it_uses():
    prices, size = OpCostModel(Cluster.resolve("h100"), FakeMesh(across=8, within=8)), 2**33
    assert prices.collective("all_gather", size, "within") == pytest.approx(size * 7 / 8 / 360e9, rel=0.01)
    assert prices.collective("all_gather", size, "across") == pytest.approx(size * 7 / 8 / 45e9, rel=0.01)
    flat = OpCostModel(Cluster.resolve("h100"), FakeMesh(dp=64))
    assert flat.collective("all_gather", size, "dp") == pytest.approx(size * 63 / 64 / (8 * 45e9), rel=0.02)


def predicted_and_measured():
    prepared = [prediction.prepare(workloads.transformer(128, 2, 512, 512), name, None) for name in prediction.PLANS]
    return [(plan.cost.peak_bytes, peak) for plan, _, peak in prepared]


def test_peak_memory_against_two_real_ranks():
    for predicted, measured in run_ranks(predicted_and_measured, 2, timeout=200)[0]:
        assert predicted == pytest.approx(measured, rel=0.1)
