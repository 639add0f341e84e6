"""The cost model against two real ranks, and the plan for a bare device count against the fixed ones.

    python -m benchmarks.prediction [small] [activation-heavy] [weight-heavy]

A step includes its fused AdamW update. Memory is the most that tensors hold on the fuller rank. Needs a quiet machine.
"""

import statistics
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import autopar
from autopar import ProcessMesh, Strategy
from autopar.planner.cost.calibration import calibrate
from autopar.planner.cost.cluster import Cluster
from autopar.planner.plan.explain import describe_strategy
from benchmarks.harness import Step, in_turn, on_ranks, row, training
from benchmarks.workloads import WORKLOADS, Workload

MIB = 2**20
AUTOMATIC = "compile(model, 2)"
PLANS: dict[str, tuple[dict[str, int], dict[str, Any]]] = {
    "dp": ({"dp": 2}, {"zero": 0}),
    "ZeRO": ({"dp": 2}, {"zero": 2}),
    "tp": ({"tp": 2}, {}),
    "pp": ({"pp": 2}, {}),
    AUTOMATIC: ({}, {}),
}


def peak_bytes(model: Any, step: Step) -> int:
    """Over the first two steps, in which the gradients and the optimizer's state are allocated too."""
    shards = [parameter.to_local() for parameter in model.parameters()]
    held = sum({shard.untyped_storage().data_ptr(): shard.untyped_storage().nbytes() for shard in shards}.values())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    peak = held + changes.cumsum(0).max()
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def prepare(workload: Workload, name: str, cluster: Cluster) -> tuple[autopar.Plan, Step, int]:
    (sizes, fields), batch = PLANS[name], workload.batch()
    mesh = ProcessMesh(**sizes) if sizes else 2
    model = autopar.compile(workload.build(), mesh, strategy=Strategy(**fields), cluster=cluster)
    plan = model.prepare(**batch)
    step = training(lambda: model.step(**batch), model.parameters())
    return plan, step, peak_bytes(model, step)


def main(names: list[str]) -> None:
    cluster, time_errors, memory_errors, verdicts = calibrate(), [], [], []
    columns = ["Predicted, ms", "Measured, ms", "Error", "Predicted, MiB", "Measured, MiB", "Error"]
    row(["Model", "Plan", "Chosen", *columns], header=True)
    for model in names:
        prepared = {name: prepare(WORKLOADS[model], name, cluster) for name in PLANS}
        seconds = in_turn({name: step for name, (_, step, _) in prepared.items()})
        for name, (plan, _, peak) in prepared.items():
            cost = plan.cost
            errors = cost.step_seconds / seconds[name] - 1, cost.peak_bytes / peak - 1
            times = [f"{1e3 * cost.step_seconds:.1f}", f"{1e3 * seconds[name]:.1f}", f"{errors[0]:+.0%}"]
            sizes = [f"{cost.peak_bytes / MIB:.1f}", f"{peak / MIB:.1f}", f"{errors[1]:+.0%}"]
            row([model, name, f"{plan.mesh}: {describe_strategy(plan.strategy, len(cost.memory) > 1)}", *times, *sizes])
            if name != AUTOMATIC:
                time_errors.append(abs(errors[0]))
                memory_errors.append(abs(errors[1]))
        best = min((name for name in PLANS if name != AUTOMATIC), key=seconds.__getitem__)
        verdicts.append(f"{model}: {AUTOMATIC} takes {seconds[AUTOMATIC] / seconds[best]:.2f} of the time of {best}.")
    if dist.get_rank() == 0:
        errors = statistics.median(time_errors), statistics.median(memory_errors)
        print(f"\nMedian error over {len(time_errors)} pairs: time {errors[0]:.1%}, memory {errors[1]:.1%}.")
        print(*verdicts, sep="\n")


if __name__ == "__main__":
    on_ranks(main, sys.argv[1:] or list(WORKLOADS))
