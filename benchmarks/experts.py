"""Expert parallelism: steps on two CPU ranks beside the peers, and simulated plans for published models on H100s.

    python -m benchmarks.experts [steps] [plans]

All sides train the same Qwen3-MoE in float32 with fused AdamW, on the same matrix kernel.
"""

import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import autopar
from autopar import FakeMesh, Strategy
from autopar.planner.plan.explain import describe_strategy
from benchmarks import peers
from benchmarks.harness import Step, in_turn, on_ranks, row, training

# Width, an expert's width, experts, experts a token; and the batch.
STEPS = [(256, 512, 8, 2, (8, 128)), (256, 96, 64, 8, (8, 128)), (512, 256, 32, 4, (4, 512)), (64, 32, 8, 2, (4, 32))]
QWEN = {"num_hidden_layers": 48, "head_dim": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
# Devices, samples of 4,096 tokens, and the tokens a second for each GPU in NeMo AutoModel's performance summary.
PLANS = {
    "Qwen3-30B-A3B": (transformers.Qwen3MoeConfig(**QWEN), 16, 512, 12_040),
    "DeepSeek-V3": (transformers.DeepseekV3Config(), 256, 512, 1_002),
}


class Mixture:
    def __init__(self, width: int, inner: int, experts: int, k: int, shape: tuple[int, int]) -> None:
        sizes = {"hidden_size": width, "moe_intermediate_size": inner, "num_experts": experts, "vocab_size": 2048}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
        self.config = transformers.Qwen3MoeConfig(num_hidden_layers=4, num_experts_per_tok=k, **sizes, **heads)
        self.config.use_cache, self.shape = False, shape

    def build(self) -> Any:
        torch.manual_seed(0)
        return transformers.Qwen3MoeForCausalLM(self.config)

    def batch(self) -> dict[str, torch.Tensor]:
        ids = torch.randint(2048, self.shape, generator=torch.Generator().manual_seed(0))
        return {"input_ids": ids, "labels": ids}


def ours(mixture: Mixture, **sizes: int) -> Step:
    model, batch = autopar.compile(mixture.build(), autopar.ProcessMesh(**sizes)), mixture.batch()
    return training(lambda: model.step(**batch), model.parameters())


def stock(mixture: Mixture, **sizes: Any) -> Step:
    """Transformers' own, which it applies while it loads a model."""
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        mixture.build().save_pretrained(folder[0])
        dist.barrier()
        config = DistributedConfig(ep_size=2, **sizes)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=config).train()
        dist.barrier()
    batch = peers.own_samples(mixture) if "fsdp_size" in sizes else mixture.batch()
    return training(lambda: peers.backward(model, batch), model.parameters())


def steps() -> None:
    transformers.logging.disable_progress_bar()
    names = ["FSDP2", "transformers, all-to-all", "transformers, all-reduce", "autopar dp=2"]
    row(["Width, expert's width", "Experts, a token", "Tokens", "autopar ep=2, ms", *names], header=True)
    for case in STEPS:
        mixture = Mixture(*case)
        others = [peers.fsdp(mixture, False), stock(mixture, fsdp_size=2)]
        others += [stock(mixture, tp_size=2, ep_implementation="all_reduce"), ours(mixture, dp=2)]
        rivals = {"ep": ours(mixture, ep=2), **dict(zip(names, others))}
        losses = torch.stack([step().reshape(()) for step in rivals.values()])
        dist.all_reduce(losses)
        torch.testing.assert_close(losses, losses[0].expand_as(losses), rtol=1e-4, atol=0)
        seconds = in_turn(rivals)
        ratios = (f"{seconds[name] / seconds['ep']:.2f}" for name in names)
        sizes = "{}, {}".format(*case[:2]), "{}, {}".format(*case[2:4]), "{} × {}".format(*case[4])
        row([*sizes, f"{seconds['ep'] * 1e3:.0f}", *ratios])


def plan(config: Any, mesh: FakeMesh, samples: int, **fields: Any) -> autopar.Plan:
    with torch.device("meta"):
        model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.zeros(samples, 4096, dtype=torch.long)
    compiled = autopar.compile(model, mesh, strategy=Strategy(param_dtype=torch.bfloat16, **fields), cluster="h100")
    return compiled.prepare(input_ids=ids, labels=ids)


def plans() -> None:
    columns = ["Model", "Mesh", "Strategy", "Peak, GiB", "Simulated tokens/s a GPU", "Published", "Planned in, s"]
    print()
    row(columns, header=True)
    for name, (config, devices, samples, published) in PLANS.items():
        start = time.perf_counter()
        found = plan(config, FakeMesh(devices), samples)
        cost, seconds = found.cost, time.perf_counter() - start
        strategy, rate = describe_strategy(found.strategy, len(cost.memory) > 1), samples * 4096 / cost.step_seconds
        figures = f"{cost.peak_bytes / 2**30:.1f}", f"{rate / devices:,.0f}", f"{published:,}", f"{seconds:.0f}"
        row([name, found.mesh, strategy, *figures])
    small = transformers.MixtralConfig(num_hidden_layers=2)
    few, many = (plan(small, FakeMesh(dp=dp), dp).cost.compute_seconds * 1e3 for dp in (2, 64))
    print(f"\nTwo Mixtral layers, one sample a rank: a rank computes for {few:.1f} ms at dp=2, {many:.1f} ms at dp=64.")


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["steps", "plans"]
    if "steps" in wanted:
        on_ranks(steps)
    if "plans" in wanted:
        plans()
