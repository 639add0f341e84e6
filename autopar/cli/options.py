"""The flags that the commands share, as one record. Nothing here imports torch, so `--help` is quick."""

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from autopar.cli.parsing import mesh_notes, parse_mesh
from autopar.errors import Error


def _flag(panel: str, metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


_model, _mesh, _strategy = (functools.partial(_flag, panel) for panel in ("Model", "Mesh and pins", "Strategy"))
Text = str | None
Texts = list[str] | None
Integer = int | None


@dataclass(frozen=True)
class Options:
    """What the user wrote, unread. A field that `Strategy` also has goes to it."""

    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="file.py:function, or hf:NAME for a Hub name or a config's folder.")
    ]
    batch: Annotated[Text, _model("N", "The global batch size, in samples.", "--batch", "--batch-size", "-b")] = None
    sequence: Annotated[Text, _model("N", "Tokens in a sample: 512, 8k.", "--sequence", "--seq", "--seq-len")] = None
    dtype: Annotated[Text, _model("TYPE", "Converts the model and its inputs: bfloat16, float64.", "--dtype")] = None
    overrides: Annotated[
        Texts, _model("NAME=VALUE", "A field of the config, or an argument of the function.", "--set")
    ] = None

    mesh: Annotated[Text, _mesh("SIZES", "dp=2,tp=4, or a device count for the planner to shape.", "--mesh")] = None
    cluster: Annotated[Text, _mesh("NAME", "A preset such as h100, or a JSON file. Default: this machine.")] = None
    plan: Annotated[Text, _mesh("FILE", "A saved plan: no search, and --mesh may be left out.")] = None
    shardings: Annotated[Texts, _mesh("GLOB=SPEC", "Pins a layout: '*.up.weight=tp,-'.", "--shard")] = None
    stages: Annotated[Texts, _mesh("GLOB=N", "Pins modules to a stage: 'blocks.2=1'.", "--stage")] = None
    batch_dims: Annotated[Texts, _mesh("NAME=N", "An argument's batch dimension, or none.", "--batch-dim")] = None

    microbatches: Annotated[Integer, _strategy("N", "Micro-batches in a step.")] = None
    schedule: Annotated[Text, _strategy("NAME", "fthenb, 1f1b, vpp, zb-h1, zb-vpp or zb-v.")] = None
    chunks: Annotated[Integer, _strategy("N", "Stages on each pipeline rank.")] = None
    zero: Annotated[Integer, _strategy("0-3", "The ZeRO level.")] = None
    reduce_every: Annotated[Text, _strategy("WHEN", "step, or microbatch to hold no full gradients.")] = None
    recompute: Annotated[Text, _strategy("GLOBS", "true, false, or module globs between commas.")] = None
    split_points: Annotated[
        Texts, _strategy("GLOB", "Modules before which a stage may begin.", "--split-points", "--split-point")
    ] = None
    search: Annotated[Text, _strategy("NAME", "exact (default), mcmc, or none for the pins alone.")] = None
    search_seed: Annotated[Integer, _strategy("N", "The seed of the mcmc search.")] = None
    search_budget: Annotated[Integer, _strategy("N", "Steps in each chain of the mcmc search.")] = None
    param_dtype: Annotated[Text, _strategy("TYPE", "Of the parameters while computing.")] = None
    master_dtype: Annotated[Text, _strategy("TYPE", "Of the stored parameters.")] = None
    reduce_dtype: Annotated[Text, _strategy("TYPE", "Of the gradients while they are summed.")] = None
    optimizer: Annotated[Text, _strategy("NAME", "adamw (default), sgd, or bytes of state an element.")] = None
    memory_limit: Annotated[Text, _strategy("SIZE", "Of one device: 80GiB. Default: the cluster's.")] = None
    backend: Annotated[Text, _strategy("NAME", "auto (default: inductor on a GPU), eager or inductor.")] = None
    cuda_graphs: Annotated[Text, _strategy("BOOL", "true replays each step as a CUDA graph.")] = None
    skip_padding: Annotated[Text, _strategy("BOOL", "false computes padding; true skips it even in small steps.")] = (
        None
    )
    inputs: Annotated[Text, _strategy("NAME", "global (default), or for own samples local or per_rank.")] = None

    def __post_init__(self) -> None:
        if self.mesh is not None:
            parse_mesh(self.mesh)  # The commonest mistake need not wait for torch.

    def mesh_sizes(self) -> dict[str, int] | int:
        if self.mesh is not None:
            return parse_mesh(self.mesh)
        if self.plan is None:
            raise Error("There is no mesh. Give one, such as --mesh dp=2,tp=2 or --mesh 8, or a saved --plan.")
        from autopar.planner.plan import Plan

        mesh = Plan.load(self.plan).mesh
        return dict(zip(mesh.dim_names, mesh.shape))

    def ranks(self) -> int:
        sizes = self.mesh_sizes()
        return sizes if isinstance(sizes, int) else math.prod(sizes.values())


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `Options` in place of the command's first parameter."""
    names = [field.name for field in dataclasses.fields(Options)]

    @functools.wraps(command)
    def gathered(**flags: Any) -> None:
        options = Options(**{name: flags.pop(name) for name in names})
        for note in mesh_notes(options.mesh) if options.mesh else ():
            print(note, file=sys.stderr)
        command(options, **flags)

    shared, own = (list(inspect.signature(each).parameters.values()) for each in (Options, command))
    gathered.__signature__ = inspect.Signature([*shared, *own[1:]])  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared, *own[1:])}
    return gathered
