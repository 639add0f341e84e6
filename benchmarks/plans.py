"""The planner's plans for Llama-3 on H100s against pinned expert ones. Every figure is simulated; no GPU is used.

    python -m benchmarks.plans [8B] [70B]

Sequences have 8,192 tokens. Weights are stored in float32, computed with in bfloat16, and trained by AdamW.
"""

import resource
import sys
import time
from typing import Any, NamedTuple

import torch

import autopar
from autopar import FakeMesh, Strategy
from autopar.planner.plan.explain import describe_strategy

SEQUENCE, GIB = 8192, 2**30
MEGATRON = {
    "*embed_tokens.weight": ("tp", None),
    "*.[qkv]_proj.weight": ("tp", None),
    "*.o_proj.weight": (None, "tp"),
    "*.gate_proj.weight": ("tp", None),
    "*.up_proj.weight": ("tp", None),
    "*.down_proj.weight": (None, "tp"),
    "lm_head.weight": ("tp", None),
}


class Case(NamedTuple):
    sizes: dict[str, int]
    devices: int
    rows: int
    experts: dict[str, tuple[dict[str, int], dict[str, Any]]]  # a mesh, and the fields of a strategy


CASES = {
    "8B": Case(
        {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
        64,
        64,
        {
            "FSDP": ({"dp": 64}, {}),
            "FSDP × TP8, SP": ({"dp": 8, "tp": 8}, {"microbatches": 2, "zero": 2}),
            "FSDP × TP8, SP × PP": ({"pp": 2, "dp": 4, "tp": 8}, {"microbatches": 8, "schedule": "vpp"}),
        },
    ),
    "70B": Case(
        {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
        256,
        256,
        {
            "FSDP": ({"dp": 256}, {"recompute": True}),
            "FSDP × TP8, SP": ({"dp": 32, "tp": 8}, {"recompute": True}),
            "FSDP × TP8, SP × PP": ({"pp": 4, "dp": 8, "tp": 8}, {"microbatches": 32, "schedule": "1f1b"}),
        },
    ),
    "405B": Case(
        {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_hidden_layers": 126},
        8192,
        2048,
        {},
    ),
}


def llama(sizes: dict[str, int]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    shared = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": SEQUENCE, "use_cache": False}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**sizes, **shared))


def pin_sequence(model: Any) -> None:
    """Megatron's sequence parallelism: the residual stream is cut by position, and gathered after each norm."""

    def pinning(entry: str | None) -> Any:
        return lambda module, args, output: autopar.shard_tensor(output, (..., entry, None))

    model.model.embed_tokens.register_forward_hook(pinning("tp"))
    norms = [model.model.norm]
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(pinning("tp"))
        layer.mlp.down_proj.register_forward_hook(pinning("tp"))
        norms += [layer.input_layernorm, layer.post_attention_layernorm]
    for norm in norms:
        norm.register_forward_hook(pinning("tp"))


def plan(case: Case, mesh: FakeMesh, expert: dict[str, Any] | None = None) -> autopar.Plan:
    model, pins = llama(case.sizes), None
    if expert is not None and "tp" in mesh.dim_names:
        pin_sequence(model)
        pins = MEGATRON
    fields = {} if expert is None else {"search": "none", "zero": 3} | expert
    strategy = Strategy(param_dtype=torch.bfloat16, **fields)
    tokens = torch.zeros(case.rows, SEQUENCE, dtype=torch.int64, device="meta")
    compiled = autopar.compile(model, mesh, shardings=pins, strategy=strategy, cluster="h100")
    return compiled.prepare(input_ids=tokens, labels=tokens)


def row(model: str, name: str, found: autopar.Plan) -> str:
    cost = found.cost
    peak = f"{cost.peak_bytes / GIB:.1f}" + ("" if cost.peak_bytes <= cost.memory_limit else " (over)")
    strategy = describe_strategy(found.strategy, len(cost.memory) > 1)
    return (
        f"| {model} | {name} | {found.mesh} | {strategy} | {cost.step_seconds:.3f} | {cost.utilisation:.1%} | {peak} |"
    )


def main(names: list[str]) -> None:
    print("| Model | Plan | Mesh | Strategy | Simulated step, s | MFU | Peak, GiB |\n" + "|---" * 7 + "|")
    notes = []
    for name in names:
        case, start = CASES[name], time.process_time()
        print(row(name, "**autopar**", plan(case, FakeMesh(case.devices))), flush=True)
        notes.append(f"{name} on {case.devices} devices was traced and planned in {time.process_time() - start:.0f} s.")
        for label, (mesh, fields) in case.experts.items():
            print(row(name, label, plan(case, FakeMesh(**mesh), fields)), flush=True)
    if "70B" in names:
        try:
            print(row("70B", "**autopar**", plan(CASES["70B"]._replace(rows=8), FakeMesh(8))))
        except autopar.Error as error:
            notes.append(f"70B on 8 devices is refused: {error}")
    notes.append(f"The process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB.")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
