"""`autopar plan`."""

import dataclasses

from autopar.cli.options import Options
from autopar.cli.progress import Status, progress
from autopar.completion.pins import matching
from autopar.errors import Error
from autopar.planner.plan import Plan
from autopar.report.listing import pattern
from autopar.report.summary import diff_text, summary_text


def show_plan(options: Options, save: str | None, why: list[str], diff: str | None) -> None:
    other = None if diff is None else Plan.load(diff)
    saved = options.model.lower().endswith(".json") and not options.model.startswith("hf:")
    plan = _read(options) if saved else _make(options)
    if save is not None:
        plan.save(save)
    parts = [text for glob in why for text in _reasons(plan, glob)]
    if other is not None:
        parts.append(diff_text(plan, other, (options.model if saved else "this plan", str(diff))))
    print("\n\n".join(parts or [summary_text(plan)]))
    if save is not None:
        print(f"\nSaved the plan to {save}.")


def _read(options: Options) -> Plan:
    if dataclasses.replace(options, model="") != Options(""):
        raise Error(f"{options.model} is a finished plan, which flags cannot change. Give them with a model instead.")
    return Plan.load(options.model)


def _make(options: Options) -> Plan:
    from autopar.cli.job import load_job, make_mesh
    from autopar.ir.mesh import FakeMesh

    with progress() as show:
        show(Status("Building the model"))
        job = load_job(options, make_mesh(options, FakeMesh), meta=True)
        show(Status("Tracing and planning"))
        return job.compile().prepare(*job.example.args, **job.example.kwargs)


def _reasons(plan: Plan, glob: str) -> list[str]:
    """Explains the layouts of the tensors that match `glob`, once for all that repeat over layers in one layout."""
    alike: dict[object, list[str]] = {}
    for name in matching(glob, plan.tensors, "parameter, buffer or argument"):
        tensor = plan.tensors[name]
        alike.setdefault((pattern(name), tensor.spec, tensor.storage_spec), []).append(name)
    return [
        plan.explain(first) + (f"\n{len(rest)} more like it have the same layout." if rest else "")
        for first, *rest in alike.values()
    ]
