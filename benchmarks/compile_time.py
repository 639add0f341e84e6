"""Compile time, from stock Llama-3 8B on the meta device to rank 0's programs, in plain `make_fx` traces.

    python -m benchmarks.compile_time

Each case runs in a new process, after its imports and one toy compile, and is timed in CPU seconds.
"""

import importlib.util
import json
import os
import subprocess
import sys
import time
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import autopar
from autopar.capture import without_collection
from autopar.completion import Guidance, complete

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "use_cache": False,
}
SMOL_LM_2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
LAYERS, BATCH, SEQUENCE = 32, 64, 2048
LENGTHS = 50


def llama(layers: int, batch: int = BATCH, sequence: int = SEQUENCE) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)).to(torch.bfloat16)
        return model, {name: torch.zeros(batch, sequence, dtype=torch.int64) for name in ("input_ids", "labels")}


def plain_trace(layers: int, sequence: int = SEQUENCE) -> dict[str, float]:
    model, batch = llama(layers, sequence=sequence)

    def joint(parameters: Any, buffers: Any, batch: Any) -> Any:
        loss = torch.func.functional_call(model, (parameters, buffers), (), batch).loss
        return loss, torch.autograd.grad(loss, list(parameters.values()))

    start = time.process_time()
    make_fx(joint, tracing_mode="fake")(dict(model.named_parameters()), dict(model.named_buffers()), batch)
    return {"total": time.process_time() - start}


def compiled(layers: int, sequence: int = SEQUENCE, side: int = 8, batch: int = BATCH) -> dict[str, float]:
    model, inputs = llama(layers, batch, sequence)
    mesh, start = autopar.FakeMesh(x=side, y=side), time.process_time()
    strategy = autopar.Strategy(memory_limit=f"{80 * max(1, layers // LAYERS) * max(1, 64 // side**2)}GiB")
    model = autopar.compile(model, mesh, cluster="h100", strategy=strategy)
    model.prepare(**inputs)
    prepared = time.process_time()
    model.program(0)
    end, compiler = time.process_time(), model.compiler
    graph = model.executable.graph
    with without_collection():  # as in a compile
        complete(compiler._problem(graph, True).context(mesh), compiler.pins, Guidance())
    completer = 1000 * (time.process_time() - end) / len(graph.ops)
    # The compiler times its phases by the clock; their shares of it are applied to the CPU time.
    phases = {name: (prepared - start) * x / sum(compiler.seconds.values()) for name, x in compiler.seconds.items()}
    return phases | {"programs": end - prepared, "total": end - start, "ops": len(graph.ops), "completer": completer}


def lengths(layers: int, sequence: int = 512) -> dict[str, float]:
    """A stock model of SmolLM2-135M's sizes, on a loader's batches: each has a length of its own, and one is short."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SMOL_LM_2))
    model, seconds = autopar.compile(model, autopar.FakeMesh(dp=2)), []
    drawn = np.random.default_rng(0).permutation(range(8, sequence + 1))[:LENGTHS].tolist()
    for length in drawn:
        ids = torch.zeros(3 if length == drawn[-1] else 8, length, dtype=torch.int64, device="meta")
        start = time.process_time()
        model.prepare(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids.clone())
        executable, grid = model._bound()
        executable.for_rank(0).sized(grid)  # all that a step does before it runs
        seconds.append(time.process_time() - start)
    return {"first": seconds[0], "second": seconds[1], "further": sum(seconds[1:]), "compiles": model.compiles}


def jax_by_hand(layers: int, sequence: int = SEQUENCE) -> dict[str, float]:
    """The same sizes with Megatron's annotations and no search: tracing, partitioning and XLA's CPU compile."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=64"
    import jax
    import jax.numpy as jnp

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(8, 8), ("x", "y"))
    width, hidden, vocabulary = (LLAMA_3_8B[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))

    def array(shape: tuple[int, ...], *spec: Any, dtype: Any = jnp.bfloat16) -> Any:
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def norm(x: Any, gain: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain

    def heads(x: Any, rotate: bool = True) -> Any:
        x = x.reshape(BATCH, sequence, -1, 128)
        angles = jnp.outer(jnp.arange(sequence), 5e5 ** -(jnp.arange(128) % 64 / 64))[:, None]
        turned = jnp.concatenate([-x[..., 64:], x[..., :64]], -1)
        return (x * jnp.cos(angles) + turned * jnp.sin(angles)).astype(x.dtype) if rotate else x

    def loss(weights: Any, ids: Any) -> Any:
        embedding, blocks, gain, head = weights
        x = embedding[ids]
        for first, second, query, key, value, gate, up, out, down in blocks:
            h = norm(x, first)
            h = jax.nn.dot_product_attention(heads(h @ query), heads(h @ key), heads(h @ value, False), is_causal=True)
            x = x + h.reshape(x.shape) @ out
            h = norm(x, second)
            x = x + (jax.nn.silu(h @ gate) * (h @ up)) @ down
        logits = jax.nn.log_softmax((norm(x, gain) @ head).astype(jnp.float32))
        return -jnp.take_along_axis(logits[:, :-1], ids[:, 1:, None], -1).mean()

    block = [array((width,))] * 2 + [array((width, n), "x", "y") for n in (width, 1024, 1024, hidden, hidden)]
    block += [array((n, width), "y", "x") for n in (width, hidden)]
    weights = array((vocabulary, width), "y", "x"), [block] * layers, block[0], array((width, vocabulary), "x", "y")
    start = time.perf_counter()  # XLA compiles on several threads.
    jax.jit(jax.value_and_grad(loss)).lower(weights, array((BATCH, sequence), "x", dtype=jnp.int32)).compile()
    return {"total": time.perf_counter() - start}


def measure(function: str, **options: int) -> dict[str, float]:
    command = [sys.executable, "-m", __spec__.name, function, json.dumps(options)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    plain = measure("plain_trace", layers=LAYERS)["total"]
    cases = {"8B, 64 ranks": measure("compiled", layers=LAYERS)}
    cases |= {f"{layers} layers": measure("compiled", layers=layers) for layers in (6, 60)}
    cases |= {f"8B, {n**2:,} ranks": measure("compiled", layers=LAYERS, side=n, batch=8 * n) for n in (4, 32)}
    phases = [name for name in cases["6 layers"] if name not in ("ops", "completer")]
    print(f"| Case | Ops | {' | '.join(f'{name}, s' for name in phases)} | Plain 8B traces | Completer, ms an op |")
    print("|---" * (len(phases) + 4) + "|")
    for name, case in cases.items():
        seconds = " | ".join(f"{case.get(phase, 0):.2f}" for phase in phases)
        print(f"| {name} | {case['ops']:,} | {seconds} | {case['total'] / plain:.2f} | {case['completer']:.3f} |")
    depth = cases["60 layers"]["total"] / cases["6 layers"]["total"]
    ranks = cases["8B, 1,024 ranks"]["total"] / cases["8B, 16 ranks"]["total"]
    print(f"\nOne plain trace takes {plain:.2f} s. Ten times the layers cost {depth:.1f} times as much, ", end="")
    print(f"and 1,024 ranks {ranks:.2f} times what 16 do.")
    loader = measure("lengths", layers=30)
    print(f"A 30-layer model takes {loader['first']:.2f} s for its first length and {loader['second']:.2f} s ", end="")
    print(f"for its second. The {LENGTHS - 1} further lengths together take {loader['further']:.2f} s, ", end="")
    print(f"{loader['further'] / loader['first']:.2f} times the first, in {loader['compiles'] - 1} compiles.")
    if importlib.util.find_spec("jax"):
        print(f"JAX with hand annotations takes {measure('jax_by_hand', layers=LAYERS)['total']:.2f} s by the clock.")
    else:
        print("JAX is not installed, so it was not run.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        case = globals()[sys.argv[1]]
        case(layers=1, sequence=16)  # Imports that happen on first use are not compile time.
        print(json.dumps(case(**json.loads(sys.argv[2]))))
