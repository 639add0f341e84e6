"""A training step of stock Hugging Face models on one GPU, beside the usual recipe and the best other set-ups.

python -m benchmarks.gpu [CASE ...] [--setups NAME ...] [--tiny]

All have float32 weights, bfloat16 compute and fused AdamW. The recipe is torchtitan's: FSDP2 on one rank, with
`torch.compile` on each block and on the loss. Each cell is measured in a fresh process with an empty Inductor cache.
`autopar+NAME` turns on one of the paths behind `AUTOPAR_UNTRIED`, and `autopar+all` all of them.
`--tiny` shrinks the models so that a CPU can run them, which checks only this script.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import autopar
from autopar.ops.host import UNTRIED
from benchmarks.harness import Step, row, training
from benchmarks.peers import blocks_of, compile_blocks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Batch = dict[str, torch.Tensor]


def plain(ids: torch.Tensor) -> Batch:
    return {"input_ids": ids, "labels": ids}


def padded(ids: torch.Tensor) -> Batch:
    """Lengths from a quarter to all, with the first third of each unlabelled."""
    positions, lengths = torch.arange(ids.shape[1]), torch.linspace(0.25, 1, len(ids))[:, None] * ids.shape[1]
    real = positions < lengths
    labels = ids.masked_fill(~real | (positions < lengths / 3), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def packed(ids: torch.Tensor) -> Batch:
    """Sixteen documents of unequal lengths, told apart by their positions."""
    ends = (torch.rand(16) + 0.5).cumsum(0)
    lengths = (ends / ends[-1] * ids.shape[1]).round().long().diff(prepend=torch.zeros(1, dtype=torch.long))
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


class Case(NamedTuple):
    kind: str
    config: dict[str, Any]
    shape: tuple[int, int]
    batch: Callable[[torch.Tensor], Batch] = plain


def _decoder(width: int, inner: int, layers: int, heads: int, key_heads: int, head: int, vocabulary: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head}


_TIED = {"tie_word_embeddings": True}
_LLAMA_1B = _decoder(2048, 8192, 16, 32, 8, 64, 128256) | _TIED
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
CASES = {
    "dense": Case("llama", _LLAMA_1B, (4, 2048)),
    "padded": Case("llama", _LLAMA_1B, (8, 1024), padded),
    "packed": Case("llama", _LLAMA_1B, (1, 8192), packed),
    "small": Case("qwen3", _decoder(1024, 3072, 28, 16, 8, 128, 151936) | _TIED, (2, 512)),
    "experts": Case("qwen3_moe", _decoder(2048, 6144, 4, 32, 4, 128, 32768) | _EXPERTS, (4, 2048)),
    "gpt2": Case("gpt2", {}, (8, 1024)),
}
_TINY = _decoder(32, 64, 2, 4, 2, 16, 256)


def recipe(model: Any, batch: Batch) -> Step:
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    compile_blocks(model.to(DEVICE))
    model.loss_function = torch.compile(model.loss_function)
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16, torch.float32), init_device_mesh(DEVICE, (1,))
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return training(lambda: model(**batch).loss.backward(), model.parameters())


def recipe_with_flex(model: Any, batch: Batch) -> Step:
    model.set_attn_implementation("flex_attention")
    return recipe(model, batch)


def reduce_overhead(model: Any, batch: Batch) -> Step:
    compiled = torch.compile(model.to(DEVICE), mode="reduce-overhead")

    def forward_backward() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = compiled(**batch).loss
        loss.backward()

    return training(forward_backward, model.parameters())


def ours(model: Any, batch: Batch, untried: str = "") -> Step:
    os.environ["AUTOPAR_UNTRIED"] = untried
    strategy = autopar.Strategy(param_dtype=torch.bfloat16, backend="inductor")
    model = autopar.compile(model, autopar.ProcessMesh(dp=1), strategy=strategy)
    batch = {name: tensor.cpu() for name, tensor in batch.items()}  # as a loader gives it, so each step uploads it
    return training(lambda: model.step(**batch), model.parameters())


USUAL: dict[str, Any] = {"autopar": ours, "autopar+all": partial(ours, untried="all"), "recipe": recipe}
USUAL |= {"flex": recipe_with_flex, "reduce-overhead": reduce_overhead}
SETUPS = USUAL | {f"autopar+{name}": partial(ours, untried=name) for name in UNTRIED}


def measure(case: Case, setup: str, tiny: bool) -> tuple[float, float, float]:
    """The seconds of a step and of the first, and the peak in bytes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.kind, use_cache=False, **case.config | (_TINY if tiny else {}))
    ids = torch.randint(config.vocab_size, (case.shape[0], 128 if tiny else case.shape[1]))
    batch = {name: tensor.to(DEVICE) for name, tensor in case.batch(ids).items()}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        step = SETUPS[setup](transformers.AutoModelForCausalLM.from_config(config), batch)

        def timed(count: int) -> float:
            """Several steps with no wait between them, as in training."""
            start = time.perf_counter()
            for _ in range(count):
                step()
            torch.get_device_module(DEVICE).synchronize()
            return (time.perf_counter() - start) / count

        first, _ = timed(1), timed(3)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(timed(4) for _ in range(3))
    return seconds, first, torch.cuda.max_memory_allocated() if DEVICE == "cuda" else float("nan")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--setups", nargs="+", default=list(USUAL), choices=list(SETUPS))
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    if DEVICE == "cpu" and not given.tiny:
        parser.error("there is no GPU here; --tiny checks the script on a CPU")
    row(["Case", "Set-up", "Step, ms", "Over autopar's", "Peak, GiB", "First step, s"], header=True)
    for name in given.cases:
        own = float("nan")
        for setup in given.setups:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(measure, CASES[name], setup, given.tiny)
            if error := result.exception():
                row([name, setup, f"failed: {(str(error).strip() or repr(error)).splitlines()[0][:100]}", "", "", ""])
                continue
            seconds, first, peak = result.result()
            own = seconds if setup == "autopar" else own
            row([name, setup, f"{seconds * 1e3:.1f}", f"{seconds / own:.2f}", f"{peak / 2**30:.1f}", f"{first:.0f}"])
