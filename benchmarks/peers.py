"""PyTorch's hand-written styles, as an expert would write them for the benchmarks' models.

Each function takes a workload and whether to use `torch.compile`, and returns a training step, or None where the style
has no way to handle the model.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from benchmarks.harness import Step, training
from benchmarks.workloads import Transformer, Workload, token_loss

COLUMN_CUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1")
ROW_CUT = ("o_proj", "down_proj", "fc2")


def blocks_of(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def compile_blocks(model: nn.Module) -> None:
    """Block by block, as torchtitan does: FSDP2's hooks and DTensor's loss stay outside."""
    for block in blocks_of(model):
        block.compile(dynamic=False)


def backward(model: nn.Module, batch: dict[str, Any]) -> torch.Tensor:
    output = model(**batch)
    loss = getattr(output, "loss", output)
    loss.backward()
    return loss.detach()


def own_samples(workload: Workload) -> dict[str, Any]:
    return {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in workload.batch().items()}


def one_device(workload: Workload, compiled: bool) -> Step:
    model, batch = workload.build(), workload.batch()
    return training(lambda: backward(model, batch), model.parameters())


def ddp(workload: Workload, compiled: bool) -> Step:
    model, batch = workload.build(), own_samples(workload)
    if compiled:
        compile_blocks(model)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return training(lambda: backward(wrapped, batch), model.parameters())


def fsdp(workload: Workload, compiled: bool) -> Step:
    model, batch, mesh = workload.build(), own_samples(workload), init_device_mesh("cpu", (dist.get_world_size(),))
    if compiled:
        compile_blocks(model)
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh)
    return training(lambda: backward(model, batch), model.parameters())


def shard_tensors(model: nn.Module, mesh: Any) -> bool:
    """Megatron's layout. False if the model's matrices are not `nn.Linear`s, which is all that the styles take."""
    styles: dict[str, Any] = {}
    for name, _ in model.named_modules():
        leaf = name.rpartition(".")[2]
        if leaf in COLUMN_CUT or leaf in ROW_CUT:
            styles[name] = ColwiseParallel() if leaf in COLUMN_CUT else RowwiseParallel()
        elif leaf == "embed_tokens":
            styles[name] = RowwiseParallel(input_layouts=Replicate())
    if styles and hasattr(model, "lm_head"):
        own = isinstance(model, Transformer)
        styles["lm_head"] = ColwiseParallel(output_layouts=Shard(-1) if own else Replicate(), use_local_output=not own)
    return bool(styles and parallelize_module(model, mesh, styles))


def dtensor(workload: Workload, compiled: bool) -> Step | None:
    model, batch = workload.build(), workload.batch()
    if not shard_tensors(model, init_device_mesh("cpu", (dist.get_world_size(),))):
        return None
    if compiled:
        compile_blocks(model)
        for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
            # A compiled block fails in its backward pass if its input is a collective's pending result.
            table.register_forward_hook(lambda module, args, output: output.clone())

    def step() -> torch.Tensor:
        with loss_parallel() if isinstance(model, Transformer) else nullcontext():
            return backward(model, batch)

    return training(step, model.parameters())


class _RotaryBlock(nn.Module):
    def __init__(self, block: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.block, self.rotary = block, rotary

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.block(x, position_embeddings=self.rotary(x, torch.arange(x.shape[1])[None]))


class _FirstToken(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0]


def _as_chain(
    model: Any, labels: torch.Tensor
) -> tuple[nn.Module, list[nn.Module], list[nn.Module], torch.Tensor] | None:
    """The model rewritten as a chain, and its targets. None for tied weights, which torch's pipelines do not sum."""
    blocks = list(blocks_of(model))
    if isinstance(model, Transformer):
        return model.embed_tokens, blocks, [model.norm, model.lm_head], labels
    if model.config.model_type == "llama":
        shifted = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        blocks = [_RotaryBlock(block, model.model.rotary_emb) for block in blocks]
        return model.model.embed_tokens, blocks, [model.model.norm, model.lm_head], shifted
    if model.config.model_type == "vit":
        return model.vit.embeddings, blocks, [model.vit.layernorm, _FirstToken(), model.classifier], labels[:, None]
    return None


SCHEDULES = {
    "fthenb": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "vpp": pipelining.ScheduleInterleaved1F1B,
    "zb-vpp": pipelining.ScheduleInterleavedZeroBubble,
    "zb-h1": pipelining.ScheduleInterleavedZeroBubble,  # with one chunk
    "zb-v": pipelining.ScheduleZBVZeroBubble,
}


def pipeline(
    workload: Workload, compiled: bool, schedule: str = "1f1b", owners: tuple[int, ...] = (0, 1), microbatches: int = 4
) -> Step | None:
    """`owners` gives each stage's rank."""
    model, (inputs, labels) = workload.build(), workload.batch().values()
    if (chain := _as_chain(model, labels)) is None:
        return None
    if compiled:
        compile_blocks(model)
    first, blocks, last, target = chain
    count, rank, stages = len(owners), dist.get_rank(), []
    for index in (index for index, owner in enumerate(owners) if owner == rank):
        own = blocks[-(-index * len(blocks) // count) : -(-(index + 1) * len(blocks) // count)]
        module = nn.Sequential(*[first] * (index == 0), *own, *last * (index == count - 1))
        stages.append(pipelining.PipelineStage(module, index, count, torch.device("cpu")))

    def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return token_loss(logits.reshape(*labels.shape, -1), labels)

    runner = SCHEDULES[schedule](stages[0] if schedule in ("fthenb", "1f1b") else stages, microbatches, loss_fn)

    def step() -> None:
        ends = {"target": target, "losses": []} if owners[-1] == rank else {}
        runner.step(*[inputs] * (owners[0] == rank), **ends, return_outputs=False)

    return training(step, (parameter for stage in stages for parameter in stage.submod.parameters()))
