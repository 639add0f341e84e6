"""A Lightning strategy that runs the `LightningModule` on a mesh.

    trainer = lightning.Trainer(strategy=AutoparStrategy({"dp": 2, "tp": 4}), devices=8)

`training_step` stays eager Python, free to log and to branch. Each call that it makes of the module, or of a submodule
with parameters, runs a compiled program.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from torchmetrics import Metric

from autopar.checkpoint import full_state_dict
from autopar.errors import PlanError
from autopar.frontend.module import CompiledModel
from autopar.integrations.common import DataRanks, follow_parameters, per_rank_options
from autopar.integrations.in_place import compile_in_place, compiled_model_of
from autopar.parameters.sharded import ShardedTensor
from autopar.torch_private import tree_map_only


def _as_one_forward(step: Callable[..., Any]) -> Callable[..., Any]:
    """Under DDP a whole step is the forward pass, before which buffers come from rank 0."""

    def run(strategy: "AutoparStrategy", *args: Any, **kwargs: Any) -> Any:
        with strategy.compiled.as_one_forward():
            return step(strategy, *args, **kwargs)

    return run


class AutoparStrategy(DDPStrategy):
    """Takes a mesh, and the options of `autopar.compile`. Processes start as under `strategy="ddp"`."""

    data_ranks: DataRanks
    compiled: CompiledModel
    _layer_sync: Any  # Lightning's, for sync_batchnorm

    def __init__(self, mesh: Any, **options: Any) -> None:
        super().__init__()
        self._mesh, self._options = mesh, per_rank_options(options)

    def setup_distributed(self) -> None:
        super().setup_distributed()
        self.data_ranks = DataRanks.of(self._mesh, self._options.get("timeout"))
        if self.data_ranks.processes != self.world_size:
            raise PlanError(f"A FakeMesh runs in one process, not {self.world_size}. Pass devices=1, or a real mesh.")
        self._data_group = self.data_ranks.group
        self.data_ranks.share_generators()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.lightning_module is not None
        if self._layer_sync:
            raise PlanError("sync_batchnorm=True is not supported: each data rank normalises its own batch. Drop it.")
        self.accelerator.setup(trainer)
        module, mesh = self.lightning_module, self.data_ranks.mesh
        if not (compiled := compiled_model_of(module)):
            self.precision_plugin.convert_module(module)
            compiled = compile_in_place(module, mesh, self._options, submodules=True)
        elif compiled.compiler.mesh != mesh:
            raise PlanError(
                f"The module is sharded over ({compiled.compiler.mesh}) already, not ({mesh}). Build a new one, and "
                "give it the weights by ckpt_path=."
            )
        self.compiled = compiled
        self.model_to_device()
        for metric in module.modules():
            if isinstance(metric, Metric) and metric.process_group is None:
                metric.process_group = self._data_group
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                follow_parameters(optimizer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Leaves the shards where they are: Lightning's own would move the model to the CPU."""
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()
        if self.cluster_environment:
            self.cluster_environment.teardown()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_ranks.size, "rank": self.data_ranks.rank}

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().reduce(tensor, self._over_data_ranks(group), reduce_op)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        return super().all_gather(tensor, self._over_data_ranks(group), sync_grads)

    def _over_data_ranks(self, group: Any) -> Any:
        return self._data_group if group in (None, dist.group.WORLD) else group

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.compiled.no_sync():
            yield

    training_step = _as_one_forward(DDPStrategy.training_step)
    validation_step = _as_one_forward(DDPStrategy.validation_step)
    test_step = _as_one_forward(DDPStrategy.test_step)
    predict_step = _as_one_forward(DDPStrategy.predict_step)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return full_state_dict(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """In full on rank 0, so that a checkpoint is Lightning's usual file, and opens on any mesh or none."""

        def gathered(tensor: ShardedTensor) -> Any:
            full = tensor.full_tensor()
            return full.cpu() if self.is_global_zero else None

        return tree_map_only(ShardedTensor, gathered, super().optimizer_state(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            optimizer.load_state_dict(state)
            follow_parameters(optimizer)
