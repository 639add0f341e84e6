"""`autopar dump`."""

import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from torch import fx

from autopar.cli.job import load_job, make_mesh
from autopar.cli.options import Options
from autopar.cli.progress import Status, progress
from autopar.errors import Error, nearest
from autopar.frontend.module import CompiledModel
from autopar.ir.mesh import FakeMesh
from autopar.passes.chain import CHAIN, PROGRAM_PASSES, generate
from autopar.passes.lowered import Lowered
from autopar.report import listing
from autopar.report.dot import graph_dot
from autopar.report.listing import Row
from autopar.report.page import report_html
from autopar.report.records import graph_json, programs_json
from autopar.report.text import graph_text, programs_text, timings_text
from autopar.report.trace import chrome_trace

_SUFFIXES = {".json": "json", ".dot": "dot", ".gv": "dot", ".html": "html", ".htm": "html"}


@dataclass(frozen=True)
class DumpView:
    format: str | None
    modules: list[str]
    phases: list[str]
    fold: bool | None
    after: str | None
    rank: int | None
    timings: bool


class _PassRecorder:
    """Times each pass, and lists the instructions after one of them, before the next can change them."""

    def __init__(self, after: str | None) -> None:
        self.after, self.rows = after, list[Row]()
        self._marks: list[tuple[str, float, float]] = []

    def __call__(self, name: str, lowered: Lowered) -> None:
        ended = time.perf_counter()
        if name == self.after:
            self.rows = listing.instruction_rows(lowered)
        self._marks.append((name, ended, time.perf_counter()))

    def seconds(self, total: float) -> dict[str, float]:
        """The seconds of each pass, given the time from the start of the first to now."""
        starts = [self._marks[-1][2] - total, *(resumed for _, _, resumed in self._marks)]
        return {f"pass {name}": ended - start for (name, ended, _), start in zip(self._marks, starts)}


def show_dump(options: Options, view: DumpView, output: str | None) -> None:
    view = _checked(view, output)
    mesh, recorder, start = make_mesh(options, FakeMesh), _PassRecorder(view.after), time.perf_counter()
    if view.rank is not None:
        mesh.coordinates(view.rank)
    with progress() as show:
        show(Status("Building the model"))
        job = load_job(options, mesh, meta=True)
        model, seconds = job.compile(), {"build": time.perf_counter() - start}
        show(Status("Tracing and planning"))
        model.compiler.after_pass = recorder
        model.prepare(*job.example.args, **job.example.kwargs)
        seconds |= model.compiler.seconds
        seconds |= recorder.seconds(seconds.pop("passes"))
        show(Status("Writing"))
        text = _render(options.model, model, view, recorder.rows, seconds)
    if output is None:
        print(text)
    else:
        _write(output, text)
    if view.timings:
        print(timings_text(seconds), file=sys.stderr)


def _checked(view: DumpView, output: str | None) -> DumpView:
    """Refuses what cannot be shown before the model is traced."""
    format = view.format or _SUFFIXES.get(Path(output or "").suffix.lower(), "text")
    after, passes = view.after and view.after.strip().lower().replace("-", "_"), [run.__name__ for run in CHAIN]
    if after is not None and after not in passes:
        raise Error(f"--after {view.after!r} is no pass. In order, they are: {', '.join(passes)}.")
    emitted = after in [run.__name__ for run in PROGRAM_PASSES]
    view = replace(view, rank=0) if emitted and view.rank is None else view
    narrowed = view.modules or view.phases or (after and not emitted) or view.fold is not None
    if view.rank is not None and (narrowed or format not in ("text", "json")):
        raise Error(
            "--rank, and --after a pass on emitted code, print whole programs, as text or JSON. Drop that, or the "
            "other flags that choose a view."
        )
    if format == "trace" and narrowed:
        raise Error("--format trace is the whole timeline. Drop --module, --phase, --after and --fold.")
    if format == "html" and after:
        raise Error("--format html shows the finished plan. Give --after with text, json or dot.")
    if output is not None and not Path(output).parent.is_dir():
        raise Error(f"Cannot write {output!r}: there is no folder {str(Path(output).parent)!r}. Choose another path.")
    fold = format != "json" if view.fold is None else view.fold
    return replace(view, format=format, after=after, fold=fold, phases=[name.strip().lower() for name in view.phases])


def _programs(model: CompiledModel, view: DumpView, seconds: dict[str, float]) -> dict[str, fx.GraphModule]:
    """A rank's programs as emitted, or after the pass that was asked for. The passes' times are added to `seconds`."""
    programs = model.program(view.rank or 0)
    for name, module in programs.items():
        start = time.perf_counter()
        for done, graph in generate(module, model.plan.strategy.backend, model.executable.lowered.settings):
            seconds[f"pass {done}"] = seconds.get(f"pass {done}", 0.0) + time.perf_counter() - start
            if done == view.after:
                snapshot = fx.Graph()
                snapshot.output(snapshot.graph_copy(graph, {}))
                programs[name] = fx.GraphModule({}, snapshot, name)
            start = time.perf_counter()
    return programs


def _render(
    title: str, model: CompiledModel, view: DumpView, instructions: list[Row], seconds: dict[str, float]
) -> str:
    plan, executable = model.plan, model.executable
    programs = _programs(model, view, seconds) if view.timings or view.rank is not None else {}
    if view.format == "trace":
        return chrome_trace(plan)
    if view.rank is not None:
        return (programs_json if view.format == "json" else programs_text)(view.rank, plan.mesh, programs)
    rows = instructions if view.after else listing.graph_rows(executable.lowered, plan.strategy.stored_dtype)
    phases = list(dict.fromkeys(row.phase for row in rows))
    for phase in view.phases:
        if phase not in phases:
            raise Error(f"--phase {phase!r} is not in this view. Nearest: {nearest(phase, phases)}.")
    rows = [row for row in rows if row.phase in (view.phases or phases)]
    rows = listing.narrow(rows, view.modules, executable.graph.modules) if view.modules else rows
    rows = listing.fold(rows) if view.fold else rows
    if view.format == "html":
        return report_html(title, plan, executable.context, rows, model.compiler.weights.dtype_of)
    if view.format == "json":
        return graph_json(plan, rows, seconds if view.timings else None)
    return (graph_dot if view.format == "dot" else graph_text)(plan, rows)


def _write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text + "\n", "utf-8")
    except OSError as error:
        raise Error(f"Cannot write {path!r}: {error.strerror}. Choose another path.") from None
    print(f"Wrote {path}.", file=sys.stderr)
