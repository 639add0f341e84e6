"""A training step on one long sample under `cp=2`, beside other ways to shard its sequence over two ranks.

    python -m benchmarks.context [TOKENS ...]

Both peers run under DDP. torch's `context_parallel` is tried first, and where it cannot run, the reason is printed. The
other peer is the all-to-all over heads of DeepSpeed-Ulysses, written out here. Every first loss is checked against one
device's.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel

import autopar
from benchmarks.harness import Step, in_turn, on_ranks, row, training
from benchmarks.steps import compiled_step
from benchmarks.workloads import STOCK, Transformer, Workload, transformer

MODELS = {"transformer": transformer(256, 4, 0).build, "llama": STOCK["llama"].build}
HEADS, SEQUENCE = 1, 2
Sharding = Callable[[dict[str, torch.Tensor]], AbstractContextManager[dict[str, torch.Tensor]]]


class AllToAll(torch.autograd.Function):
    """Splits one dimension over the ranks, and joins another."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, split: int, join: int) -> torch.Tensor:
        ctx.dims, sent = (join, split), torch.stack(x.chunk(dist.get_world_size(), split))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return torch.cat(received.unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return AllToAll.apply(gradient, *ctx.dims), None, None


@contextmanager
def by_all_to_all(batch: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    native = F.scaled_dot_product_attention

    def attention(*operands: torch.Tensor, **options: Any) -> torch.Tensor:
        output = native(*(AllToAll.apply(x, HEADS, SEQUENCE) for x in operands), **options)
        return AllToAll.apply(output, SEQUENCE, HEADS)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        yield {name: x.chunk(dist.get_world_size(), 1)[dist.get_rank()] for name, x in batch.items()}


@contextmanager
def by_torch(mesh: Any, batch: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    own = {name: x.clone() for name, x in batch.items()}
    # If it raises, it leaves its own attention in place of torch's.
    restored = mock.patch.object(F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
    with restored, context_parallel(mesh, buffers=list(own.values()), buffer_seq_dims=[1] * len(own)):
        yield own


def peer(workload: Workload, sharding: Sharding) -> Step:
    model, batch = workload.build(), workload.batch()
    with torch.no_grad():
        expected = getattr(output := model(**batch), "loss", output)
    options = {}
    if not isinstance(model, Transformer):  # A shard's labels and positions must be those of the full sequence.
        ids = batch["input_ids"]
        batch |= {"shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}
        batch |= {"position_ids": torch.arange(ids.shape[1])[None]}
        options["num_items_in_batch"] = (ids.shape[1] - 1) / dist.get_world_size()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)

    def forward_backward() -> torch.Tensor:
        with sharding(batch) as own:
            loss = getattr(output := wrapped(**own, **options), "loss", output)
            loss.backward()
        return loss.detach()

    step = training(forward_backward, model.parameters())
    dist.all_reduce(loss := step())
    torch.testing.assert_close(loss / dist.get_world_size(), expected, rtol=1e-4, atol=0)
    return step


def sample(tokens: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(4096, (1, tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def main(lengths: list[int]) -> None:
    mesh, refusals = init_device_mesh("cpu", (dist.get_world_size(),)), dict[str, str]()
    peers: dict[str, Sharding] = {"torch's context_parallel": partial(by_torch, mesh), "all-to-all": by_all_to_all}
    row(["model", "tokens", *(f"cp / {name}" for name in peers)], header=True)
    for name, build in MODELS.items():
        for tokens in lengths:
            workload = Workload(build, partial(sample, tokens))
            steps = {"cp": compiled_step(workload, autopar.ProcessMesh(cp=2))}
            for style in [style for style in peers if style not in refusals]:
                try:
                    steps[style] = peer(workload, peers[style])
                except NotImplementedError as error:
                    refusals[style] = f"{style} does not run: {error}"
            ours, seconds = (times := in_turn(steps))["cp"], [times.get(style) for style in peers]
            cells = (f"**{x / ours:.2f}** ({ours * 1e3:.0f} / {x * 1e3:.0f} ms)" if x else "no peer" for x in seconds)
            row([name, tokens, *cells])
    if dist.get_rank() == 0:
        print("", *refusals.values(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokens", nargs="*", type=int, default=[512, 2048, 4096], help="even numbers")
    on_ranks(main, parser.parse_args().tokens)
