"""A training step on two ranks, style for style beside PyTorch's own.

python -m benchmarks.steps [--backend inductor] [--onednn] [MODEL ...]

MODEL is a workload's name, or WIDTH,LAYERS,TOKENS.
"""

import argparse
import statistics
from typing import Any

import torch

import autopar
from benchmarks import peers
from benchmarks.harness import Step, in_turn, on_ranks, row, training
from benchmarks.workloads import STOCK, WORKLOADS, Workload, transformer

STYLES: dict[str, tuple[Any, dict[str, int], dict[str, Any]]] = {
    "dp / DDP": (peers.ddp, {"dp": 2}, {"zero": 0, "microbatches": 1}),
    "ZeRO-3 / FSDP2": (peers.fsdp, {"dp": 2}, {"zero": 3, "microbatches": 1}),
    "tp / DTensor": (peers.dtensor, {"tp": 2}, {"microbatches": 1}),
    "pp / 1F1B": (peers.pipeline, {"pp": 2}, {"microbatches": 4, "schedule": "1f1b"}),
}


def compiled_step(workload: Workload, mesh: Any, **strategy: Any) -> Step:
    """Its first loss is checked against one device's, unless dropout makes the two differ."""
    model, batch = workload.build(), workload.batch()
    with torch.no_grad():
        expected, again = (getattr(output, "loss", output) for output in (model(**batch), model(**batch)))
    model = autopar.compile(model, mesh, strategy=autopar.Strategy(**strategy))
    step = training(lambda: model.step(**batch), model.parameters())
    loss = step()
    if expected == again:
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    return step


def main(options: argparse.Namespace) -> None:
    torch.backends.mkldnn.enabled = options.onednn
    styles = {style: entry for style, entry in STYLES.items() if style.startswith(tuple(options.styles))}
    row(["model", *styles, "`compile(model, 2)` / best peer"], header=True)
    ratios: dict[str, list[float]] = {style: [] for style in [*styles, "searched"]}
    for name in options.models:
        workload = (WORKLOADS | STOCK).get(name) or transformer(*map(int, name.split(",")))
        torch.compiler.reset()
        steps = {"searched": compiled_step(workload, 2, backend=options.backend)}
        for style, (peer, sizes, strategy) in styles.items():
            if theirs := peer(workload, options.backend == "inductor"):
                theirs()
                steps[f"peer {style}"], mesh = theirs, autopar.ProcessMesh(**sizes)
                steps[style] = compiled_step(workload, mesh, backend=options.backend, recompute=False, **strategy)
        seconds = in_turn(steps)
        seconds["peer searched"] = min(time for style, time in seconds.items() if style.startswith("peer"))
        cells = dict.fromkeys(ratios, "no peer")
        for style in ratios.keys() & seconds.keys():
            ours, theirs = seconds[style], seconds[f"peer {style}"]
            ratios[style].append(theirs / ours)
            cells[style] = f"**{theirs / ours:.2f}** ({ours * 1e3:.0f} / {theirs * 1e3:.0f} ms)"
        row([name, *cells.values()])
    row(["geometric mean", *(f"**{statistics.geometric_mean(each):.2f}**" if each else "" for each in ratios.values())])
    overall = statistics.geometric_mean(ratio for style in styles for ratio in ratios[style])
    row(["all four styles", f"**{overall:.2f}**", *[""] * len(styles)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*WORKLOADS, *STOCK])
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--styles", nargs="*", default=list(STYLES), help="prefixes, such as dp or ZeRO")
    parser.add_argument(
        "--onednn", action=argparse.BooleanOptionalAction, default=False, help="lets autopar pick kernels"
    )
    on_ranks(main, parser.parse_args())
