"""How far each rank's memory rises while a pretrained model is built without memory, compiled and loaded.

    python -m benchmarks.loading [Hub name or folder]

The measure is Linux's peak resident size, from before construction until the weights are in place. The bound is the
rank's share of the weights, plus 1.2 times the largest tensor. A toy model of the same kind goes first, so that the
libraries' code is in memory before measuring starts.
"""

import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

import autopar

LAYOUTS = {"ZeRO-3": ("dp", 3), "pp": ("pp", 0)}
MIB = 1 << 20


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def load(folder: str, layout: str, **overrides: Any) -> autopar.CompiledModel:
    dim, zero = LAYOUTS[layout]
    with autopar.deferred_init():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **overrides), dtype=torch.float32)
    compiled = autopar.compile(model, autopar.ProcessMesh(**{dim: 2}), strategy=autopar.Strategy(zero=zero))  # type: ignore[arg-type]
    if not overrides:
        autopar.load(folder, compiled)
    ids = torch.zeros(4, 64, dtype=torch.int64)
    compiled.prepare(input_ids=ids, labels=ids)
    return compiled


def measure(rank: int, folder: str, layout: str, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    toy = load(folder, layout, num_hidden_layers=1, vocab_size=8, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = resident("VmRSS")
    model = load(folder, layout)
    rise = resident("VmHWM") - before
    parameters: list[Any] = list(model.parameters())
    sizes = [parameter.numel() * parameter.itemsize for parameter in parameters]
    share = sum(parameter.to_local().nbytes for parameter in parameters)
    figures = [sum(sizes), share, max(sizes), rise, share + 1.2 * max(sizes)]
    for turn in range(2):
        if turn == rank:
            print(f"| {layout} | {rank} | {' | '.join(f'{size / MIB:.0f}' for size in figures)} |", flush=True)
        dist.barrier()
    del toy
    dist.destroy_process_group()


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    folder = (
        name if os.path.isdir(name) else snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"])
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(
        "| Layout | Rank | Model, MiB | Share | Largest tensor | Rise | Bound |\n|---|---|---|---|---|---|---|",
        flush=True,
    )
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            multiprocessing.start_processes(measure, (folder, layout, f"{scratch}/store"), 2, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
