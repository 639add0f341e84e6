"""Accelerate's `Accelerator` on a mesh.

    accelerator = Accelerator({"dp": 2, "tp": 4}, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

`prepare` compiles a model where Accelerate would wrap it in DDP. Its processes are the data ranks: `num_processes` is 2
here, and `gather` gives two parts.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DistributedType, DynamoBackend, recursively_apply
from torch import Tensor, nn

from autopar import checkpoint
from autopar.errors import PlanError
from autopar.frontend.module import CompiledModel
from autopar.integrations.common import OPTIONS, DataRanks, follow_parameters, per_rank_options, replaced
from autopar.integrations.in_place import compile_in_place, compiled_model_of
from autopar.planner.plan import ModelIdentity
from autopar.torch_private import scheduler_steps

OPTIMIZER_FOLDER = "optimizer_shards"
_OTHER_SHARDERS = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)


class Accelerator(accelerate.Accelerator):
    """Takes a mesh, and then the arguments of Accelerate's own and the options of `autopar.compile`."""

    data_ranks: DataRanks
    _models: list[Any]  # Accelerate's lists of what it has prepared
    _optimizers: list[Any]

    def __init__(self, mesh: Any, *args: Any, **kwargs: Any) -> None:
        options = per_rank_options({name: kwargs.pop(name) for name in OPTIONS if name in kwargs})
        data_ranks = DataRanks.of(mesh, options.get("timeout"))
        if data_ranks.processes > 1 and "nccl" not in dist.get_backend_config() and len(args) < 5:
            kwargs.setdefault("cpu", True)  # Without it, Accelerate takes each CPU process for a job of its own.
        self.data_ranks = data_ranks
        super().__init__(*args, **kwargs)
        check_settings(self, data_ranks)
        self.attach(data_ranks, options)

    def attach(self, data_ranks: DataRanks, options: dict[str, Any]) -> None:
        """The part of the constructor that an accelerator of Accelerate's own still lacks."""
        self.data_ranks, self._options = data_ranks, options
        self._first: ModelIdentity | None = None
        data_ranks.share_generators()

    @property
    def num_processes(self) -> int:
        return self.data_ranks.size

    @property
    def process_index(self) -> int:
        return self.data_ranks.rank

    @property
    def is_last_process(self) -> bool:
        return self.data_ranks.process == self.data_ranks.processes - 1

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> CompiledModel:
        if not (compiled := compiled_model_of(model)):
            if isinstance(model, CompiledModel):
                raise PlanError("This model is compiled already. Give the plain one, and compile's options beside it.")
            super().prepare_model(model, device_placement=False, evaluation_mode=True)  # puts autocast in its forward
            self._models.remove(model)
            compiled = compile_in_place(model, self.data_ranks.mesh, self._options_for(model))
            if compiled._replicas and self.ddp_handler:
                compiled._replicas.broadcast_buffers = self.ddp_handler.broadcast_buffers is not False
            self.data_ranks.share_generators()
        if compiled not in self._models:
            self._models.append(compiled)
        for optimizer in self._optimizers:
            follow_parameters(optimizer.optimizer)
        return compiled

    def _options_for(self, model: nn.Module) -> dict[str, Any]:
        """Options that name modules are for the first model, and for any other that is built like it."""
        identity = ModelIdentity.of(model, {})
        self._first = self._first or identity
        if identity == self._first:
            return self._options
        strategy = self._options["strategy"]
        named = {"split_points": ()} | ({"recompute": None} if isinstance(strategy.recompute, tuple) else {})
        general = {name: self._options.get(name) for name in ("cluster", "timeout")}
        return general | {"strategy": strategy.model_copy(update=named)}

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        follow_parameters(getattr(optimizer, "optimizer", optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if not (self.split_batches or isinstance(prepared, _Scheduler)):
            prepared.__class__, prepared.split_batches, prepared.times = _Scheduler, True, self.num_processes
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.data_ranks.are_the_processes:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        if self.dispatch_batches:
            raise PlanError(
                f"dispatch_batches=True gives each process a batch of its own, but on ({self.data_ranks.mesh}) "
                "several share one. Leave it out: each process then reads the data set."
            )
        self.data_ranks.share_generators()
        with replaced(self.dataloader_config, "dispatch_batches", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)

    def unwrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """The script's own model, whose calls still run on the mesh."""
        return model.module if isinstance(model, CompiledModel) else super().unwrap_model(model, *args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        ranks, everyones = self.data_ranks, super().gather(tensor)

        def of_leaders(x: Tensor) -> Tensor:
            return x.unflatten(0, (ranks.processes, len(x) // ranks.processes))[ranks.leaders].flatten(0, 1)

        return everyones if ranks.are_the_processes else recursively_apply(of_leaders, everyones)

    def gather_object(self, items: Any) -> list[Any]:
        return [item for each in self.data_ranks.objects(items) for item in each]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.data_ranks.are_the_processes or (_only_tensors(input_data) and not use_gather_object):
            return super().gather_for_metrics(input_data, use_gather_object)
        # Accelerate joins what every process gives it, and then drops the samples that its loader repeated.
        joined = self.gather_object(input_data)
        return super().gather_for_metrics(joined if self.is_main_process else [], use_gather_object=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        repeats = reduction not in ("mean", "max") and self.data_ranks.process not in self.data_ranks.leaders
        return super().reduce(recursively_apply(torch.zeros_like, tensor) if repeats else tensor, reduction, scale)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        view = SimpleNamespace(num_processes=self.num_processes, process_index=self.process_index, device=self.device)
        with accelerate.PartialState.split_between_processes(view, inputs, apply_padding) as part:
            yield part

    def get_state_dict(self, model: Any, unwrap: bool = True) -> dict[str, Any]:
        """Full tensors on the main process, and nothing on the others. All call it."""
        return checkpoint.full_state_dict(compiled_model_of(model) or model)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """As Accelerate's, but each rank writes its own shards of the optimizers' state."""
        optimizers = self._optimizers
        with replaced(self, "_optimizers", []):
            folder = super().save_state(output_dir, *args, **kwargs)
        save_optimizers(folder, self._models, optimizers)
        return folder

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        optimizers = self._optimizers

        def load(models: list[nn.Module], folder: str) -> None:
            """Runs after the script's own hooks, which take the models that they have loaded out of the list."""
            files = [Path(folder, f"model{f'_{index}' if index else ''}.safetensors") for index in range(len(models))]
            if all(file.exists() for file in files):
                for file, model in zip(files, models):
                    checkpoint.load(file, model, strict=kwargs.get("strict", True))
                models.clear()
            if not load_optimizers(folder, self._models, optimizers):  # A job under DDP saved them.
                for index, optimizer in enumerate(optimizers):
                    optimizer.load_state_dict(torch.load(Path(folder, f"optimizer{f'_{index}' if index else ''}.bin")))
                    follow_parameters(optimizer.optimizer)

        with self.register_load_state_pre_hook(load), replaced(self, "_optimizers", []):
            super().load_state(input_dir, *args, **kwargs)
        self.data_ranks.share_generators()


def check_settings(accelerator: accelerate.Accelerator, data_ranks: DataRanks) -> None:
    if accelerator.distributed_type in _OTHER_SHARDERS or accelerator.parallelism_config:
        raise PlanError(
            "Accelerate is set up to shard the model itself, and so is autopar. Drop the FSDP, DeepSpeed or "
            "parallelism_config settings, and say how to shard by the mesh and by Strategy(zero=)."
        )
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO or accelerator.fp8_enabled:
        raise PlanError(
            'autopar runs neither torch.compile nor fp8 around a model. Drop those; Strategy(backend="inductor") '
            "compiles its kernels."
        )
    if accelerator.state.num_processes != data_ranks.processes:
        raise PlanError(
            f"Accelerate counts {accelerator.state.num_processes} processes, and the mesh ({data_ranks.mesh}) runs in "
            f"{data_ranks.processes}. On CPUs, pass use_cpu=True to TrainingArguments; with torchrun, no FakeMesh."
        )


class _Scheduler(AcceleratedScheduler):
    """Accelerate's steps once for each process. This one does so for each data rank."""

    times: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        repeated = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self.times if repeated else 1):
            if not repeated or scheduler_steps(self.scheduler) <= getattr(self.scheduler, "total_steps", torch.inf):
                super().step(*args, **kwargs)


def _only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _trained(models: list[nn.Module], optimizers: list[Any]) -> nn.Module:
    """The optimizers' parameters alone, so that a checkpoint of adapters does not hold the frozen model too."""
    names = {p: f"{i}.{name}" for i, model in enumerate(models) for name, p in model.named_parameters()}
    trained = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    return nn.ParameterDict({names.get(p, str(index)).replace(".", "/"): p for index, p in enumerate(trained)})


def save_optimizers(folder: str | os.PathLike[str], models: list[nn.Module], optimizers: list[Any]) -> None:
    if optimizers:
        inner = [getattr(each, "optimizer", each) for each in optimizers]
        checkpoint.save(Path(folder, OPTIMIZER_FOLDER), _trained(models, optimizers), inner)


def load_optimizers(folder: str | os.PathLike[str], models: list[nn.Module], optimizers: list[Any]) -> bool:
    """False if the folder has no shards of optimizers."""
    if not (optimizers and Path(folder, OPTIMIZER_FOLDER).is_dir()):
        return False
    inner = [getattr(each, "optimizer", each) for each in optimizers]
    checkpoint.load(Path(folder, OPTIMIZER_FOLDER), _trained(models, optimizers), inner)
    return True
