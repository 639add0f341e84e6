"""What TRL's trainers need beyond `transformers.Trainer`. Nothing here imports TRL, or acts without it.

Their head loops in Python over chunks of tokens, and on a GPU calls Triton. It gets a form that a trace can shard.
Some also count processes, or gather from them, without asking their accelerator.
"""

import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import accelerate.utils
import torch
from torch import Tensor, nn

from autopar.errors import ExecutionError, PlanError
from autopar.frontend.module import CompiledModel
from autopar.integrations.common import DataRanks, replaced
from autopar.integrations.token_scores import TokenScores

_KERNEL, _TRITON = "_ChunkedLogProbFunction", "_use_triton"


def replace_head(model: nn.Module) -> None:
    """Gives the forward that TRL has put on a model its own copy of TRL's globals, with `TokenScores` as the kernel."""
    for module in model.modules():
        forward: Any = getattr(vars(module).get("forward"), "__func__", None)
        if isinstance(forward, types.FunctionType) and _KERNEL in forward.__code__.co_names:
            names = forward.__globals__ | {_KERNEL: TokenScores, _TRITON: lambda device: False}
            copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__, copy.__dict__ = forward.__kwdefaults__, forward.__dict__
            module.forward = types.MethodType(copy, module)


def count_data_ranks(trainer: Any, data_ranks: DataRanks) -> None:
    """A trainer that generates has sized its batch of completions for all processes."""
    args, each = trainer.args, data_ranks.processes // data_ranks.size
    if each == 1 or not getattr(args, "generation_batch_size", None) or not hasattr(args, "steps_per_generation"):
        return
    size = args.per_device_train_batch_size * data_ranks.size * args.steps_per_generation
    evaluated = args.per_device_eval_batch_size * data_ranks.size * (args.eval_strategy != "no")
    if size % args.num_generations or evaluated % (args.num_generations_eval or args.num_generations):
        raise PlanError(
            f"The mesh ({data_ranks.mesh}) has {data_ranks.size} data ranks, whose batches together do not hold whole "
            f"groups of num_generations={args.num_generations}. Raise the batch size per device."
        )
    args.generation_batch_size = size


@contextmanager
def gathering_from_data_ranks(trainer: Any) -> Iterator[None]:
    """Within, the `gather` and `gather_object` that the trainer's modules have imported are its accelerator's."""
    accelerator = trainer.accelerator
    modules = {sys.modules.get(kind.__module__) for kind in type(trainer).__mro__}
    with ExitStack() as stack:
        for name in () if accelerator.data_ranks.are_the_processes else ("gather", "gather_object"):
            for module in modules:
                if getattr(module, name, None) is getattr(accelerate.utils, name):
                    stack.enter_context(replaced(module, name, getattr(accelerator, name)))
        yield


def has_own_loss(trainer: Any, inputs: Any, num_items_in_batch: Any) -> bool:
    """Whether this is `SFTTrainer`'s usual loss, which is the one that the model returns as well."""
    supervised = getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", None)
    return bool(
        supervised
        and getattr(trainer.compute_loss, "__func__", None) is supervised.compute_loss
        and _KERNEL in vars(sys.modules["trl.trainer.utils"])
        and (trainer.args.loss_type, trainer.aux_loss_enabled) == ("nll", False)
        and num_items_in_batch is not None
    )


class SupervisedStep:
    """Answers `SFTTrainer`'s call of the model with a whole step, whose outputs serve its metrics.

    The trainer then computes the loss again from the log-probabilities. Its backward pass stops at those, and `check`
    compares their gradient with the one that the step has used.
    """

    def __init__(self, trainer: Any, model: CompiledModel, num_items_in_batch: Any) -> None:
        accelerator, self.model = trainer.accelerator, model
        self.tokens = torch.as_tensor(num_items_in_batch, device=accelerator.device).clamp(min=1)
        ranks = accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
        scaled = trainer.loss_is_scaled_for_ga or trainer.loss_is_scaled_for_ga is None
        scale = torch.tensor(ranks / (1 if scaled else trainer.current_gradient_accumulation_steps))
        self.scale = accelerator.scaler.scale(scale.to(accelerator.device)) if accelerator.scaler else scale

    def __call__(self, **inputs: Any) -> Any:
        _, output = self.model.step(**inputs, num_items_in_batch=self.tokens, loss_scale=self.scale, return_output=True)
        self.log_probs: Tensor = output.log_probs.requires_grad_()
        return output

    def check(self) -> None:
        given = self.log_probs.grad
        if given is None or not torch.allclose(given, (-self.scale / self.tokens).to(given.dtype)):
            raise ExecutionError(
                "This version of SFTTrainer weighs its tokens otherwise than autopar expects. Subclass it with a "
                "compute_loss that only calls super().compute_loss: autopar then makes no assumption."
            )
