"""Any `transformers.Trainer` on a mesh, and so TRL's too.

    trainer = trl.SFTTrainer(model, ...)
    parallelize(trainer, {"dp": 2, "tp": 4})
    trainer.train()

The trainer's accelerator becomes autopar's, which compiles the models and deals out the data. `_OnMesh` takes the place
of `Trainer` among its base classes, for what `Trainer` does without its accelerator.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, set_seed
from transformers.trainer import SCHEDULER_NAME

from autopar.checkpoint import load
from autopar.distributed.peers import peers
from autopar.errors import PlanError
from autopar.frontend.module import CompiledModel
from autopar.integrations import trl
from autopar.integrations.accelerate import Accelerator, check_settings, load_optimizers, save_optimizers
from autopar.integrations.common import DataRanks, follow_parameters, per_rank_options, replaced
from autopar.integrations.in_place import compiled_model_of
from autopar.integrations.pretrained import saved_weights

_KEYWORDS_OF_STEP = {"target", "losses", "return_output", "loss_scale"}


def parallelize(trainer: Any, mesh: Any, **options: Any) -> None:
    """Changes `trainer` in place to run on `mesh`, with `autopar.compile`'s options. All ranks call it.

    `trainer.model` stays the same object, with sharded parameters. `trainer.model_wrapped` is the `CompiledModel`.
    """
    _check(trainer, options)
    options = per_rank_options(options) | {"loss_fn": _own_loss}
    data_ranks, accelerator = DataRanks.of(mesh, options.get("timeout")), trainer.accelerator
    seeded_apart = data_ranks.size < data_ranks.processes and _seeded_apart(trainer.args.seed)
    check_settings(accelerator, data_ranks)
    trl.count_data_ranks(trainer, data_ranks)
    if seeded_apart:
        set_seed(trainer.args.seed + data_ranks.rank)
    options = _with_recomputation(trainer, options)
    references = [model for model in accelerator._models if model is not trainer.model]
    for model in (trainer.model, *references):
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        vars(model).pop("_is_accelerate_prepared", None)
        trl.replace_head(model)
    accelerator.free_memory()
    accelerator.__class__ = _TrainerAccelerator
    accelerator.attach(data_ranks, options)
    trainer.gather_function = partial(
        accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
    kind = type(trainer)
    bases = (_OnMesh,) if kind is Trainer else (kind, _OnMesh)
    trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    trainer.model_wrapped = accelerator.prepare_model(trainer.model)
    for model in references:
        accelerator.prepare_reference(model)


def _check(trainer: Trainer, options: dict[str, Any]) -> None:
    if not isinstance(trainer, Trainer) or isinstance(trainer, _OnMesh):
        raise PlanError(f"parallelize() takes a transformers.Trainer, once. This is a {type(trainer).__name__}.")
    if isinstance(trainer.model, CompiledModel) or trainer.model_wrapped is not trainer.model:
        raise PlanError("Make the trainer from a plain model, and call parallelize() before it trains.")
    unsupported = {
        "loss_fn=": (options.get("loss_fn"), "Give the trainer a compute_loss_func"),
        "metrics=": (options.get("metrics"), "Give the trainer a compute_metrics"),
        "model_init=": (trainer.model_init, "Build the model first, and pass model="),
        "save_on_each_node": (trainer.args.save_on_each_node, "Save to a file system that all hosts share"),
        "auto_find_batch_size": (trainer.args.auto_find_batch_size, "Set the batch size; the plan fits it in memory"),
        "use_liger_kernel": (trainer.args.use_liger_kernel, "Drop it: autopar fuses the head and the loss itself"),
        "use_vllm": (getattr(trainer.args, "use_vllm", False), "Drop it: the compiled model generates"),
        "Several GPUs in one process": (trainer.args.n_gpu > 1, "Start one process for each, with torchrun"),
    }
    for name, (used, advice) in unsupported.items():
        if used:
            raise PlanError(f"{name} cannot be used with parallelize(). {advice}.")


def _own_loss(output: Any, _: None) -> Tensor:
    """Where `Trainer` looks for it."""
    return output["loss"] if isinstance(output, dict) else output[0]


def _with_recomputation(trainer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Gradient checkpointing becomes the plan's. TRL turns the model's off and on in each step, which would compile."""
    args, model, strategy = trainer.args, trainer.model, options["strategy"]
    enabled = getattr(model, "is_activation_checkpointing", False)
    if not (enabled or args.activation_checkpointing):
        return options
    if enabled:
        model.activation_checkpointing_disable()
    args.activation_checkpointing = args.gradient_checkpointing = False
    is_open = strategy.recompute is None and not options.get("plan")
    return options | {"strategy": strategy.model_copy(update={"recompute": True})} if is_open else options


def _seeded_apart(seed: int) -> bool:
    """Whether the trainer has added each process's number to the seed, as one that samples does."""
    return all(each == seed + process for process, each in enumerate(peers().objects(torch.initial_seed())))


class _TrainerAccelerator(Accelerator):
    def prepare_reference(self, model: nn.Module) -> None:
        """A model that is only called. No plan counts its memory beside the trained model's, so ZeRO shards it."""
        strategy = self._options["strategy"]
        sharding = strategy.model_copy(update={"zero": 3 if strategy.zero is None else strategy.zero})
        with replaced(self, "_options", self._options | {"strategy": sharding, "plan": None}):
            self.prepare_model(model.requires_grad_(False))

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:
            data_loader.worker_init_fn = partial(seeding, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)


class _Calling:
    """Stands for the model in a method of `Trainer`'s, and has `call` answer in its place."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        self._model, self._call = model, call

    def __call__(self, **inputs: Any) -> Any:
        return self._call(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _OnMesh(Trainer):
    accelerator: _TrainerAccelerator
    model_wrapped: CompiledModel
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Uses `step` for the model's own loss: that runs the schedule's micro-batches, and gathers no logits."""
        compiled, calls = compiled_model_of(model), list[dict[str, Any]]()
        if compiled and trl.has_own_loss(self, inputs, num_items_in_batch) and self._is_plain(inputs):
            stepping = trl.SupervisedStep(self, compiled, num_items_in_batch)
            model = _Calling(model, stepping)
            loss = super().training_step(model, inputs, num_items_in_batch)
            stepping.check()
            return loss
        if not (compiled and self._has_own_loss(inputs)):
            return super().training_step(model, inputs, num_items_in_batch)
        # `Trainer` scales the loss for accumulation, for the data ranks and for float16. A loss of 1 shows by how much.
        one = torch.ones((), device=self.args.device, requires_grad=True)
        probe: Any = _Calling(model, lambda **kwargs: calls.append(kwargs) or {"loss": one.clone()})  # type: ignore[func-returns-value]
        factor = super().training_step(probe, inputs, num_items_in_batch)
        with self.compute_loss_context_manager():
            return compiled.step(**calls[0], loss_scale=one.grad).reshape(()) * factor

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        compiled = compiled_model_of(model)
        labelled = self.label_names and all(inputs.get(name) is not None for name in self.label_names)
        if compiled and prediction_loss_only and labelled and self._has_own_loss(inputs):
            model = _Calling(model, lambda **arguments: {"loss": compiled.evaluate(**arguments)})
        with self.model_wrapped.as_one_forward(broadcast=False):  # `Trainer` evaluates without DDP.
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _has_own_loss(self, inputs: Any) -> bool:
        return getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss and self._is_plain(inputs)

    def _is_plain(self, inputs: Any) -> bool:
        wrapped = "forward" in vars(self.model_wrapped)
        return not (self.compute_loss_func or self.label_smoother or wrapped or _KEYWORDS_OF_STEP & inputs.keys())

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with trl.gathering_from_data_ranks(self):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with trl.gathering_from_data_ranks(self):
            return super().evaluation_loop(*args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._processes_each

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self._processes_each

    @property
    def _processes_each(self) -> int:
        return self.accelerator.data_ranks.processes // self.accelerator.num_processes

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, saved_weights(self.model) if state_dict is None else state_dict)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_optimizers(output_dir, [self.model], [self.optimizer])
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._loading = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._loading = str(self.state.best_model_checkpoint)
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """`Trainer` writes some weights, such as experts', in their published form, and has just skipped them."""
        if load_result.missing_keys and load_result.unexpected_keys:
            load_result = load(self._loading, self.model_wrapped, strict=False)
        super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and load_optimizers(checkpoint, [self.model], [self.optimizer]):
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:  # A job under DDP saved it.
            super()._load_optimizer_and_scheduler(checkpoint)
            follow_parameters(self.optimizer.optimizer)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self.accelerator.data_ranks.share_generators()
