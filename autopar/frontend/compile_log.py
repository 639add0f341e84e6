"""One line in the log for each compile, with its time and its reason.

Compiled program 2 for step() in 2.5 s: new sizes, 'input_ids' (4, 56)
"""

import logging
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from autopar.capture.guards.checks import Guards
from autopar.compiler import Compiler
from autopar.frontend.batch_split import BatchSplit
from autopar.frontend.pinned_sizes import Dimension
from autopar.frontend.shape_variants import ShapeVariants
from autopar.planner.search.progress import showing_progress

LOG = logging.getLogger("autopar")
_REMEMBERED = 16
_PLAIN = (bool, int, float, str, type(None))


class Circumstances(NamedTuple):
    """What a program is compiled for, besides the tensors' sizes."""

    mode: Hashable
    arguments: Hashable  # their names and containers, and all values but the tensors
    types: tuple[tuple[Any, ...], ...]  # of the tensors, each after its name
    weights: Hashable
    autocast: Hashable
    python: Hashable
    values: Mapping[str, Any]  # the arguments as they were passed; only numbers and strings are kept


class CompileLog:
    def __init__(self, compiler: Compiler, guards: Guards) -> None:
        self.compiler, self.guards = compiler, guards
        self._reason = ""
        self.earlier: list[Circumstances] = []
        self._warned: set[Dimension] = set()

    @contextmanager
    def because(self, reason: str) -> Iterator[None]:
        self._reason = reason
        try:
            yield
        finally:
            self._reason = ""

    @contextmanager
    def compiling(
        self, what: str, now: Circumstances, variants: ShapeVariants, batch_split: BatchSplit, rank: int
    ) -> Iterator[None]:
        now = now._replace(values={name: x for name, x in now.values.items() if isinstance(x, _PLAIN)})
        reason = _other_sizes(variants, batch_split) if variants.executables else self._other_circumstances(now)
        start = time.perf_counter()
        with showing_progress(f"compiling program {self.compiler.compiles + 1}"):
            yield
        seconds, self.earlier = time.perf_counter() - start, [now, *self.earlier[:_REMEMBERED]]
        LOG.info(
            "Compiled program %d for %s() in %.1f s: %s", self.compiler.compiles, what, seconds, self._reason or reason
        )
        causes = {each: cause for each, cause in variants.pinned.causes.items() if each not in self._warned}
        self._warned.update(causes)
        for cause in dict.fromkeys(causes.values()) if rank == 0 else ():
            dimensions = " and ".join(
                f"dimension {dim} of {name!r}" for name, dim in causes if causes[name, dim] == cause
            )
            LOG.warning(
                "autopar compiles once for each size of %s: %s. Pad the batches to a few sizes, or use the size only "
                "in tensor operations, without len(), range() or int().",
                dimensions,
                cause,
            )

    def _other_circumstances(self, now: Circumstances) -> str:
        """How the call differs from the most similar one that has a program."""
        differences = min((list(self._differences(now, then)) for then in self.earlier), key=len, default=None)
        if differences is None:
            return "the first call"
        return "; ".join(differences) or "the keywords come in another order, or an earlier program was dropped"

    def _differences(self, now: Circumstances, then: Circumstances) -> Iterator[str]:
        if now.mode != then.mode:
            yield "other outputs or gradients are asked for"
        if now.arguments != then.arguments:
            changed = [f"{name}={x!r}" for name, x in now.values.items() if then.values.get(name, ...) != x]
            yield f"other arguments{', ' * bool(changed)}{', '.join(changed)}"
        elif changed := [repr(each[0]) for each in now.types if each not in then.types]:
            yield f"another dtype, number of dimensions or requires_grad of {', '.join(changed)}"
        if now.weights != then.weights:
            yield "a parameter was frozen, unfrozen or cast, or the buffers changed"
        if now.autocast != then.autocast:
            yield "autocast changed"
        if now.python != then.python:
            yield f"{self.guards.changed() or 'Python state that the model reads'} changed"


def _other_sizes(variants: ShapeVariants, batch_split: BatchSplit) -> str:
    executable, (_, traced) = next(reversed(variants.executables.items()))
    if traced.strides != batch_split.strides:
        names = (name for name in batch_split.longest if traced.strides.get(name) != batch_split.strides.get(name))
        return f"other strides of {', '.join(map(repr, names))}"
    shapes = batch_split.longest
    sizes = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items() if shape != traced.longest[name])
    place = executable.captured.shapes.excluded_by(shapes)
    reason = f"new sizes, {sizes}" if sizes else "another split of the batch over the data ranks"
    if (bound := executable.captured.shapes.bind(shapes)) is not None and executable.graph.is_outgrown(bound):
        return f"{reason}, which are large enough for another program to do better"
    return reason + (f", which {place} treats otherwise" if place else "")
