"""From the flags to a model, a mesh and the options of `autopar.compile`."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from autopar import api
from autopar.cli.options import Options
from autopar.cli.parsing import parse_count, parse_pairs, read_dimension, read_literal, read_recompute, read_spec
from autopar.distributed.fake_world import MAX_RUNNING_RANKS
from autopar.distributed.mesh import ProcessMesh
from autopar.errors import Error
from autopar.frontend.module import CompiledModel
from autopar.ir.mesh import FakeMesh
from autopar.models import Example, load_model
from autopar.planner.cost.cluster import Cluster
from autopar.planner.limits import check_limits
from autopar.planner.plan import Plan
from autopar.planner.strategy import Strategy

AnyMesh = TypeVar("AnyMesh", FakeMesh, ProcessMesh)
_MAX_TOKENS = 1 << 32  # so that the size of a step's tensors fits torch's 64 bits
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class Job:
    example: Example  # its options are the function's, with the flags' laid over them
    mesh: FakeMesh | ProcessMesh

    def compile(self) -> CompiledModel:
        return api.compile(self.example.model, self.mesh, **self.example.options)


def make_mesh(options: Options, kind: type[AnyMesh], **settings: Any) -> AnyMesh:
    sizes: Any = options.mesh_sizes()
    return kind(sizes, **settings) if isinstance(sizes, int) else kind(**sizes, **settings)


def load_job(options: Options, mesh: FakeMesh | ProcessMesh, *, meta: bool, seed: int = 0) -> Job:
    """Reads every flag and file before it builds the model, which may be slow."""
    if not meta and isinstance(mesh, FakeMesh) and mesh.size() > MAX_RUNNING_RANKS:
        raise Error(
            f"A fake mesh runs at most {MAX_RUNNING_RANKS} ranks, not {mesh.size()}. `plan` and `dump` take more."
        )
    pins: dict[str, dict[str, Any]] = {
        "shardings": parse_pairs(options.shardings or (), "--shard", "*.up.weight=tp,-", read_spec),
        "stages": parse_pairs(options.stages or (), "--stage", "blocks.2=1", int),
        "batch_dims": parse_pairs(options.batch_dims or (), "--batch-dim", "mask=none", read_dimension),
    }
    overrides = parse_pairs(options.overrides or (), "--set", "num_hidden_layers=4", read_literal)
    batch = None if options.batch is None else parse_count(options.batch, "--batch")
    sequence = None if options.sequence is None else parse_count(options.sequence, "--sequence")
    if (batch or 1) * (sequence or 1) > _MAX_TOKENS:
        raise Error(
            f"--batch {batch} times --sequence {sequence} is too large. A step has at most {_MAX_TOKENS} tokens."
        )
    dtype = None if options.dtype is None else _dtype(options.dtype, "--dtype")
    fields = _strategy_fields(options)
    check_limits(mesh, Strategy(**fields))
    given: dict[str, Any] = {}
    if options.cluster is not None:
        given["cluster"] = Cluster.resolve(options.cluster.strip())
    if options.plan is not None:
        given["plan"] = Plan.load(options.plan)

    torch.manual_seed(seed)
    example = load_model(options.model, batch, sequence, meta=meta, dtype=dtype, overrides=overrides)
    own = example.options.get("strategy") or Strategy()
    given["strategy"] = Strategy(**{name: getattr(own, name) for name in own.model_fields_set} | fields)
    given |= {name: {**(example.options.get(name) or {}), **flags} for name, flags in pins.items()}
    return Job(replace(example, options=example.options | given), mesh)


def _strategy_fields(options: Options) -> dict[str, Any]:
    fields = {name: value for name in Strategy.model_fields if (value := getattr(options, name, None)) is not None}
    for name, value in fields.items():
        if name.endswith("_dtype"):
            fields[name] = _dtype(value, "--" + name.replace("_", "-"))
        elif name == "recompute":
            fields[name] = read_recompute(value)
    return fields


def _dtype(text: str, flag: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise Error(f"{flag} {text!r} is no floating-point type. Write one of {', '.join(_SHORT_DTYPES.values())}.")
    return dtype
