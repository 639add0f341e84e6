"""`autopar.compile`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autopar.compiler import Compiler
from autopar.completion import Pins
from autopar.distributed.devices import local_device
from autopar.distributed.mesh import ProcessMesh
from autopar.distributed.peers import peers
from autopar.errors import PlanError
from autopar.frontend.batch_split import data_dims
from autopar.frontend.dispatch import Dispatcher
from autopar.frontend.module import CompiledModel
from autopar.frontend.per_rank import PerRankDispatcher
from autopar.ir.mesh import FakeMesh, Mesh
from autopar.parameters.full_store import FullWeights
from autopar.parameters.sharded_store import ShardedWeights
from autopar.parameters.store import StoredTypes, Weights
from autopar.planner.cost.cluster import Cluster
from autopar.planner.limits import check_limits
from autopar.planner.plan import Plan
from autopar.planner.strategy import Strategy


def compile(
    model: nn.Module,
    mesh: Mesh | DeviceMesh | int,
    *,
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
    metrics: Mapping[str, Callable[[Any, Any], torch.Tensor]] | None = None,
    shardings: Mapping[str, Sequence[Any]] | None = None,
    stages: Mapping[str, int] | None = None,
    batch_dims: Mapping[str, int | None] | None = None,
    strategy: Strategy | None = None,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> CompiledModel:
    """Takes over a single-device model, to run it on `mesh`. It is traced and planned at the first call.

    `timeout` is how many seconds a rank waits for the others; by default, the `ProcessMesh`'s.
    """
    if not isinstance(model, nn.Module) or isinstance(model, CompiledModel):
        raise PlanError(f"compile() takes an nn.Module that is not compiled yet, not a {type(model).__name__}.")
    if not isinstance(strategy, Strategy | None):
        raise PlanError(f"strategy= takes an autopar.Strategy, not {strategy!r}.")
    device_type = mesh.device_type if isinstance(mesh, DeviceMesh) else None
    mesh, machine = mesh_of(mesh, timeout), Cluster.resolve(cluster)
    if plan is not None:
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
        strategy = _planned_strategy(plan, mesh, strategy)
    strategy = strategy or Strategy()
    if mesh.unshaped and strategy.inputs != "global":
        raise PlanError('A device count needs inputs="global": the data ranks are not known until the plan is made.')
    if plan is None:
        check_limits(mesh, strategy)
    # A model without weights is only planned, for the cluster's devices. Any other runs where it is put.
    planned_only = isinstance(mesh, FakeMesh) and any(parameter.is_meta for parameter in model.parameters())
    weights = _take_over(model, mesh, device_type, strategy)
    if cluster is None and isinstance(mesh, ProcessMesh):
        machine = Cluster.local(weights.device)
    strategy = strategy.on(machine.device_type if planned_only else weights.device.type)
    pins = Pins(dict(shardings or {}), dict(stages or {}), dict(batch_dims or {}), weights.aliases)
    compiler = Compiler(model, weights, mesh, pins, strategy, machine, plan)
    # A lone data rank's own call is the global one.
    separate = strategy.inputs == "per_rank" and data_dims(mesh)
    return CompiledModel((PerRankDispatcher if separate else Dispatcher)(compiler, loss_fn, dict(metrics or {})))


def mesh_of(mesh: Any, timeout: float | None) -> Mesh:
    limit = getattr(mesh, "timeout", None) if timeout is None else timeout
    if isinstance(mesh, int):
        return ProcessMesh(mesh, timeout=limit)
    if isinstance(mesh, DeviceMesh):
        return ProcessMesh(mesh.mesh.tolist(), mesh.mesh_dim_names, timeout=limit)
    if isinstance(mesh, ProcessMesh) and limit != mesh.timeout:
        return ProcessMesh(torch.tensor(mesh.process_ids).view(mesh.shape).tolist(), mesh.dim_names, timeout=limit)
    if not isinstance(mesh, (FakeMesh, ProcessMesh)):
        raise PlanError(f"The mesh must be a ProcessMesh, a FakeMesh, a DeviceMesh or a device count, not {mesh!r}.")
    return mesh


def _planned_strategy(plan: Plan, mesh: Mesh, strategy: Strategy | None) -> Strategy:
    if plan.mesh != mesh and not (mesh.unshaped and plan.mesh.process_ids == mesh.process_ids):
        raise PlanError(f"The plan was made for the mesh ({plan.mesh}), not ({mesh}). Use that mesh, or plan anew.")
    for name in sorted(strategy.model_fields_set - {"search"}) if strategy else ():
        wanted, planned = getattr(strategy, name), getattr(plan.strategy, name)
        if wanted not in (None, "auto", planned):
            raise PlanError(f"The plan has {name}={planned!r}, but the strategy asks for {wanted!r}. Drop one of them.")
    return plan.strategy


def _take_over(model: nn.Module, mesh: Mesh, device_type: str | None, strategy: Strategy) -> Weights:
    device = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
    types = StoredTypes(strategy.stored_dtype, None if strategy.master_dtype else strategy.param_dtype)
    if not isinstance(mesh, ProcessMesh):
        return FullWeights(model, mesh, device, types)
    peers(mesh.timeout)
    device = local_device(device_type, device)
    replicated = strategy.zero == 0 and mesh.size("dp") * mesh.size("dp_replicate") * mesh.size("cp") == mesh.size()
    return ShardedWeights(model, mesh, device, types, spread=device.type != "cpu" and not replicated)
