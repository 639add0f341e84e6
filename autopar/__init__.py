"""autopar: an auto-parallel compiler for unedited PyTorch models.

model = autopar.compile(model, autopar.ProcessMesh(pp=2, dp=2, tp=2))
loss = model.step(**batch)
"""

import importlib
from typing import TYPE_CHECKING, Any

from autopar.errors import Error as Error

if TYPE_CHECKING:
    from autopar.api import compile as compile
    from autopar.capture.annotations import reshard as reshard
    from autopar.capture.annotations import shard_tensor as shard_tensor
    from autopar.capture.decompositions.experts import routed_experts as routed_experts
    from autopar.checkpoint import full_state_dict as full_state_dict
    from autopar.checkpoint import load as load
    from autopar.checkpoint import save as save
    from autopar.distributed.mesh import ProcessMesh as ProcessMesh
    from autopar.frontend.module import CompiledModel as CompiledModel
    from autopar.ir.mesh import FakeMesh as FakeMesh
    from autopar.parameters.deferred import deferred_init as deferred_init
    from autopar.passes.collectives import CollectiveKind as CollectiveKind
    from autopar.planner.cost.cluster import Cluster as Cluster
    from autopar.planner.plan import Plan as Plan
    from autopar.planner.strategy import Strategy as Strategy
    from autopar.rules import register_rule as register_rule
    from autopar.runtime.cuda_graphs import release_cuda_graphs as release_cuda_graphs
    from autopar.schedules import Schedule as Schedule
    from autopar.verification import verify as verify

# Imported on first use, so that `autopar --help` need not wait for torch.
_HOMES = {
    "Cluster": "planner.cost.cluster",
    "CollectiveKind": "passes.collectives",
    "CompiledModel": "frontend.module",
    "FakeMesh": "ir.mesh",
    "Plan": "planner.plan",
    "ProcessMesh": "distributed.mesh",
    "Schedule": "schedules",
    "Strategy": "planner.strategy",
    "compile": "api",
    "deferred_init": "parameters.deferred",
    "full_state_dict": "checkpoint",
    "load": "checkpoint",
    "register_rule": "rules",
    "release_cuda_graphs": "runtime.cuda_graphs",
    "reshard": "capture.annotations",
    "routed_experts": "capture.decompositions.experts",
    "save": "checkpoint",
    "shard_tensor": "capture.annotations",
    "verify": "verification",
}
__all__ = ["Error", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autopar' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"autopar.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
