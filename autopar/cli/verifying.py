"""`autopar verify`."""

import time
from collections.abc import Generator

from autopar.cli.job import load_job, make_mesh
from autopar.cli.options import Options
from autopar.cli.progress import Event, Line, Status
from autopar.ir.mesh import FakeMesh
from autopar.planner.plan.explain import format_seconds
from autopar.report.spelling import printable
from autopar.report.text import heading
from autopar.verification import verify


def check(options: Options, tolerance: float | None, seed: int) -> Generator[Event, None, None]:
    yield Status("Building the model")
    job = load_job(options, make_mesh(options, FakeMesh), meta=False, seed=seed)
    example, kwargs = job.example, dict(job.example.kwargs)
    yield Status(f"Running a step on {job.mesh.size()} fake ranks and on one device")
    start, target = time.perf_counter(), kwargs.pop("target", None)
    found = verify(example.model, job.mesh, example.args, kwargs, target=target, tolerance=tolerance, **example.options)
    yield Line(f"{heading(found.plan)}\n")
    yield Line(f"loss           {found.loss:.8g} on the mesh, {found.expected_loss:.8g} on one device")
    yield Line(f"largest error  {found.errors[found.worst]:.1e}, in {printable(found.worst)}")
    yield Line(f"tolerance      {found.tolerance:.1e}, for {str(found.dtype).removeprefix('torch.')}")
    yield Line(f"fallbacks      {', '.join(found.plan.fallbacks) or 'none'}")
    yield Line(f"time           {format_seconds(time.perf_counter() - start)}")
    yield Line(f"\nAll {len(found.errors)} values match {found.reference}.")
