"""The commands and their own flags. Each imports its work when it runs, so that `--help` does not wait for torch."""

import enum
import functools
import pkgutil
from collections.abc import Generator
from importlib import metadata
from typing import Annotated, Any

import typer

from autopar.cli.options import Options, with_options
from autopar.cli.paths import check_file, check_folder
from autopar.cli.progress import Event, follow

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_CONTEXT = {"help_option_names": ["--help", "-h"]}
command = functools.partial(app.command, context_settings=_CONTEXT)
Format = enum.StrEnum("Format", "TEXT JSON DOT HTML TRACE")


def _option(metavar: str | None, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **settings)


SeedFlag = Annotated[int, _option("N", "For the initial weights and random masks.", min=0, max=2**63 - 1)]
TimeoutFlag = Annotated[int, _option("SECONDS", "How long a rank waits for the others.", min=1, max=10**6)]


def _version(asked: bool) -> None:
    if asked:
        print(f"autopar {metadata.version('autopar')}")
        raise typer.Exit


@app.callback(context_settings=_CONTEXT)
def autopar(
    version: Annotated[bool, _option(None, "Prints the version.", "--version", callback=_version)] = False,
) -> None:
    """An auto-parallel compiler for unedited PyTorch models.

    Try: autopar plan hf:openai-community/gpt2 --mesh 8 --cluster h100
    """


@command()
@with_options
def plan(
    options: Options,
    save: Annotated[str | None, _option("FILE", "Writes the plan as JSON.", "--save", "--output", "-o")] = None,
    why: Annotated[
        list[str] | None, _option("GLOB", "Says why these tensors are laid out so.", "--why", "--explain")
    ] = None,
    diff: Annotated[str | None, _option("FILE", "Shows how a saved plan differs from this one.")] = None,
) -> None:
    """Plans a model without allocating it, and shows the result. MODEL may also be a saved plan."""
    check_file(save, "--save")
    from autopar.cli.planning import show_plan

    show_plan(options, save, why or [], diff)


@command()
@with_options
def dump(
    options: Options,
    format: Annotated[
        Format | None,
        _option("NAME", "text, json, dot, html or trace. Default: by --output's suffix.", case_sensitive=False),
    ] = None,
    output: Annotated[str | None, _option("FILE", "Default: standard output.", "--output", "-o")] = None,
    module: Annotated[list[str] | None, _option("GLOB", "Shows only these modules.")] = None,
    phase: Annotated[list[str] | None, _option("NAME", "Shows only forward, backward or update.")] = None,
    fold: Annotated[
        bool | None, _option(None, "Shows repeated layers once. Default: in all formats but JSON.", show_default=False)
    ] = None,
    after: Annotated[str | None, _option("PASS", "Shows the instructions after this pass.")] = None,
    rank: Annotated[int | None, _option("N", "Shows this rank's generated programs.")] = None,
    timings: Annotated[bool, _option(None, "Adds the time of each phase and pass.", "--timings")] = False,
) -> None:
    """Prints the annotated graph, a rank's programs, the visual report, or the timeline as a Chrome trace."""
    check_file(output, "--output")
    from autopar.cli.dumping import DumpView, show_dump

    show_dump(options, DumpView(format, module or [], phase or [], fold, after, rank, timings), output)


@command()
@with_options
def verify(
    options: Options,
    tolerance: Annotated[
        float | None, _option("X", "Of an error over its value's size. Default: by the dtype.", min=0)
    ] = None,
    seed: SeedFlag = 0,
) -> None:
    """Compares one step on a fake mesh with one device: the loss, every gradient and every buffer."""
    from autopar.cli.verifying import check

    follow(check(options, tolerance, seed))


@command()
@with_options
def run(
    options: Options,
    steps: Annotated[int, _option("N", "Optimizer steps, all on the example batch.", min=1)] = 5,
    lr: Annotated[float, _option("X", "The learning rate.", min=0)] = 1e-3,
    fake: Annotated[bool, _option(None, "Runs all ranks in this process.", "--fake")] = False,
    load: Annotated[str | None, _option("FOLDER", "Weights: a checkpoint, or Hugging Face safetensors.")] = None,
    save: Annotated[str | None, _option("FOLDER", "Writes a checkpoint at the end.")] = None,
    seed: SeedFlag = 0,
    timeout: TimeoutFlag = 600,
) -> None:
    """Trains on the example batch. It starts the ranks on this host, unless torchrun has."""
    from autopar.cli.launch import on_ranks

    check_folder(save, "--save")
    work = functools.partial(_lazily, "autopar.cli.training:train", options, fake, steps, lr, seed, timeout, load, save)
    # Optimizers import dynamo, which takes seconds on each rank unless it is done beforehand.
    preload = ["autopar.cli.training", "torch._dynamo"]
    preload += ["transformers.modeling_utils"] if options.model.startswith("hf:") else []
    follow(work() if fake else on_ranks(work, options.ranks(), timeout, preload))


@command()
def calibrate(
    output: Annotated[str, _option("FILE", "The cluster file to write.", "--output", "-o")] = "cluster.json",
    ranks: Annotated[int, _option("N", "Ranks to start, unless torchrun has.", min=2)] = 2,
    timeout: TimeoutFlag = 600,
) -> None:
    """Measures compute and communication here, and writes a file for --cluster."""
    from autopar.cli.launch import on_ranks

    check_file(output, "--output")
    work = functools.partial(_lazily, "autopar.cli.calibrating:measure", output, timeout)
    follow(on_ranks(work, ranks, timeout, ["autopar.cli.calibrating"]))


def _lazily(function: str, *args: Any) -> Generator[Event, None, None]:
    """Imports `function` only as it runs, so that the process that starts the ranks need not import torch."""
    yield from pkgutil.resolve_name(function)(*args)
