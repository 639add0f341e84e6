"""`autopar.verify`: one training step on a fake mesh against the same step on one device.

    print(autopar.verify(model, autopar.FakeMesh(dp=2, tp=2), kwargs=batch))

If they differ, the step runs again with every intermediate value recorded, to find the first that is wrong.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autopar.api import compile
from autopar.capture.trace import loss_of
from autopar.capture.trees import flatten
from autopar.errors import ExecutionError, PlanError, VerificationError
from autopar.frontend.module import CompiledModel
from autopar.ir.graph import Graph, Source, Value
from autopar.ir.mesh import FakeMesh, Mesh
from autopar.parameters.aliasing import check_parameters_unshared
from autopar.planner.plan import Plan
from autopar.planner.strategy import Strategy
from autopar.verification.probes import Probes

Results = dict[str, Tensor | None]
_GRADIENT = "the gradient of"


@dataclass(frozen=True)
class Verification:
    """What `verify` found. An error is a value's largest difference over its largest magnitude."""

    loss: float
    expected_loss: float
    errors: Mapping[str, float]  # by value compared
    tolerance: float
    dtype: torch.dtype  # the coarsest that the step computes in, which sets the tolerance
    reference: str  # what the mesh was compared with
    plan: Plan

    @property
    def worst(self) -> str:
        return max(self.errors, key=self.errors.__getitem__)

    def __str__(self) -> str:
        return (
            f"The mesh ({self.plan.mesh}) matches {self.reference}: loss {self.loss:.6g} against "
            f"{self.expected_loss:.6g}, {len(self.errors)} values compared. The largest error is "
            f"{self.errors[self.worst]:.1e}, in {self.worst}; the tolerance for {self.dtype} is {self.tolerance:.1e}."
        )

    __repr__ = __str__


def verify(
    model: nn.Module,
    mesh: Mesh | int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: Any = None,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Compares the loss, metrics, gradients and buffers of a step; raises, naming the first value that differs.

    `options` are `compile`'s. The model, its arguments and the random state are left as they were. Random masks cannot
    equal eager PyTorch's, so a model that draws them is compared with itself compiled for one device, under one seed,
    and with eager PyTorch in evaluation mode.
    """
    if not isinstance(model, nn.Module) or isinstance(model, CompiledModel):
        raise PlanError(f"verify() takes an nn.Module that is not compiled yet, not a {type(model).__name__}.")
    if not isinstance(mesh, Mesh | int):
        raise PlanError(f"verify() takes a FakeMesh or a device count, not {mesh!r}.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise PlanError(f"tolerance={tolerance!r} cannot tell right from wrong. Give a finite number, 0 or more.")
    check_parameters_unshared(model)  # the copies that are compared would hide it
    step = _Case(model, (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}), target, options)
    for name, tensor in [*model.named_parameters(), *model.named_buffers(), *step.inputs().items()]:
        if tensor.is_meta:
            raise PlanError(f"verify() needs real values, but {name!r} has none. Build a small model in the usual way.")
    with torch.random.fork_rng([]), torch.enable_grad():
        return _verify(step, _fake(mesh), tolerance)


def _fake(mesh: Mesh | int) -> FakeMesh:
    if isinstance(mesh, int):
        return FakeMesh(mesh)
    sizes: dict[str, Any] = {name: mesh.size(name) for name in mesh.dim_names}
    return mesh if isinstance(mesh, FakeMesh) else FakeMesh(**sizes)


@dataclass(frozen=True)
class _Case:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    options: dict[str, Any]

    def inputs(self) -> dict[str, Tensor]:
        return flatten({"args": self.args, **self.kwargs, "target": self.target})[0]

    def copied(self) -> "_Case":
        # deepcopy refuses tensors that autograd made, such as the weight that weight_norm leaves on a module.
        held = [*self.inputs().values(), *(x for module in self.model.modules() for x in vars(module).values())]
        made = {id(x): x.detach().clone().requires_grad_() for x in held if isinstance(x, Tensor) and x.grad_fn}
        step = _Case(*copy.deepcopy((self.model, self.args, self.kwargs, self.target), made), self.options)
        step.model.zero_grad()
        for tensor in step.inputs().values():
            tensor.grad = None
        return step

    def results(self, loss: Tensor, metrics: Mapping[str, Any]) -> Results:
        inputs = [(name, tensor) for name, tensor in self.inputs().items() if tensor.requires_grad]
        return {
            "the loss": loss.detach(),
            **{f"the metric {name!r}": torch.as_tensor(value).detach() for name, value in metrics.items()},
            **{f"the buffer {name!r}": buffer.detach() for name, buffer in self.model.named_buffers()},
            **{f"{_GRADIENT} {name!r}": x.grad for name, x in [*inputs, *self.model.named_parameters()][::-1]},
        }

    def eager(self) -> Results:
        step, loss_fn = self.copied(), copy.deepcopy(self.options.get("loss_fn"))
        output = step.model(*step.args, **step.kwargs)
        loss = loss_of(loss_fn(output, step.target) if loss_fn else output)
        metrics = {name: metric(output, step.target) for name, metric in (self.options.get("metrics") or {}).items()}
        loss.backward(inputs=[x for x in (*step.model.parameters(), *step.inputs().values()) if x.requires_grad])
        return step.results(loss, metrics)

    def compiled(
        self, mesh: FakeMesh | None, probes: Probes | None = None
    ) -> tuple[Plan, Graph, Callable[[], Results]]:
        """Compiles a copy, for one device if `mesh` is None, and gives a way to run it once."""
        step, options = self.copied(), dict(self.options)
        strategy = options["plan"].strategy if options.get("plan") else options.get("strategy") or Strategy()
        if mesh is None:
            dtypes = {name: getattr(strategy, name) for name in ("param_dtype", "master_dtype", "reduce_dtype")}
            options = {name: options.get(name) for name in ("loss_fn", "metrics")}
            options["strategy"] = Strategy(search="none", microbatches=1, recompute=False, backend="eager", **dtypes)
        model = compile(step.model, mesh or FakeMesh(dp=1), **options)
        graphs = []

        def after_pass(name: str, lowered: Any) -> None:
            graphs.append(lowered.context.graph)
            if probes and name == "partition":
                probes.insert(lowered)

        model.compiler.after_pass = after_pass
        plan = model.prepare(*step.args, target=step.target, **step.kwargs)

        def run() -> Results:
            torch.default_generator.manual_seed(0)
            return step.results(model.step(*step.args, target=step.target, **step.kwargs), model.metrics)

        return plan, graphs[-1], run


def _verify(step: _Case, mesh: FakeMesh, given: float | None, against_eager: bool = False) -> Verification | Any:
    if step.options.get("plan") and not isinstance(step.options["plan"], Plan):
        step.options["plan"] = Plan.load(step.options["plan"])
    plan, graph, run = step.compiled(mesh)
    random = bool(graph.sources[Source.SEED][""].users)
    if random and against_eager:
        return None
    dtypes = [value.dtype for op in graph.ops for value in op.results] + [plan.strategy.reduce_dtype]
    dtype = max((each for each in dtypes if each and each.is_floating_point), key=lambda each: torch.finfo(each).eps)
    tolerance = torch.finfo(dtype).eps ** 0.5 if given is None else given
    expected = step.compiled(None)[2]() if random else step.eager()
    _check_finite(expected, step.model)
    try:
        found = run()
    except ExecutionError as error:
        raise VerificationError(f"{_first_wrong_value(step, mesh, tolerance)} {error}".strip()) from error
    gradients = [x for name, x in expected.items() if name.startswith(_GRADIENT) and x is not None]
    floor = max(map(_magnitude, gradients), default=0.0) * _noise(tolerance)
    errors = {name: _error(found[name], x, floor * name.startswith(_GRADIENT)) for name, x in expected.items()}
    if wrong := [name for name, error in errors.items() if error > tolerance]:
        cause = _first_wrong_value(step, mesh, tolerance) or _no_wrong_value(wrong[0], graph)
        raise VerificationError(
            f"{cause} In the end {len(wrong)} of {len(errors)} results differ, the first being {wrong[0]}, by "
            f"{errors[wrong[0]]:.1e} of its size; the tolerance for {dtype} is {tolerance:.1e}."
        )
    reference = "one device"
    if random:
        reference += " under the same random masks"
        quiet = step.copied()
        quiet.model.eval()
        if not step.options.get("plan") and _verify(quiet, mesh, given, against_eager=True):
            reference += ", and eager PyTorch in evaluation mode"
    losses = (float(results["the loss"]) for results in (found, expected))  # type: ignore[arg-type]
    return Verification(next(losses), next(losses), errors, tolerance, dtype, reference, plan)


def _check_finite(expected: Results, model: nn.Module) -> None:
    """NaN on both sides proves nothing. A buffer may hold infinities, and the NaNs that it started with."""
    buffers = {f"the buffer {name!r}": buffer for name, buffer in model.named_buffers()}
    for name, value in expected.items():
        if value is None:
            continue
        value = value.to_dense()
        if value.isnan().sum() > buffers[name].isnan().sum() if name in buffers else not value.isfinite().all():
            raise VerificationError(
                f"On one device {name} is {'NaN' if value.isnan().any() else 'infinite'}, so a match would prove "
                "nothing. Verify with weights and a batch for which the model's results are finite."
            )


def _noise(tolerance: float) -> float:
    """A gradient that is zero but for rounding, such as a key bias's, is judged against this share of the largest."""
    return min(0.05, 30 * tolerance)


def _magnitude(x: Tensor) -> float:
    return float(x.detach().abs().double().nan_to_num(0, 0, 0).max()) if x.numel() and x.dtype != torch.bool else 0.0


def _error(found: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if found is None or expected is None or found.shape != expected.shape:
        return 0.0 if found is expected else torch.inf
    found, expected = found.to_dense().to(expected.device), expected.to_dense()
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    scale = _magnitude(expected) + floor
    if not scale or not (expected.is_floating_point() or expected.is_complex()):
        return torch.inf
    return float((found - expected)[differs].abs().double().nan_to_num(torch.inf).max()) / scale


def _first_wrong_value(step: _Case, mesh: FakeMesh, tolerance: float) -> str:
    """Compares each rank's shard of each intermediate value with that part of the value on one device."""
    full, parts = Probes(), Probes()
    _, graph, run = step.compiled(None, full)
    run()
    with contextlib.suppress(ExecutionError):  # What was recorded before a failure may hold its cause.
        step.compiled(mesh, parts)[2]()
    for op in graph.ops:
        operands = [full.value(value) for value in op.operands if value.dtype and value.dtype.is_floating_point]
        # A sum that cancels is only as exact as its terms.
        floor = min((_magnitude(x) for x in operands if x is not None), default=0.0) * _noise(tolerance)
        for value in op.results:
            if (expected := full.value(value)) is None:
                continue
            for found, take in parts.pieces(value):
                right = take(expected)
                error = _error(found, right, floor + _magnitude(expected) - _magnitude(right))
                if error > tolerance:
                    return (
                        f"The first value that differs is {_described(value)}, by {error:.1e} of its size. Its "
                        f"operands are right, so check the rule for {op.name}. If that only magnifies rounding, "
                        "verify in float64."
                    )
    return ""


def _described(value: Value) -> str:
    op = value.producer
    assert op is not None
    return f"{value.name!r}, which {op.name} makes in the {'backward' if op.backward else 'forward'} of {op.where}"


def _no_wrong_value(result: str, graph: Graph) -> str:
    named = {f"the {kind} {name!r}" if name else f"the {kind}": value for (kind, name), value in graph.outputs.items()}
    named |= {f"{_GRADIENT} {name!r}": terms[0] for name, terms in graph.gradients.items()}
    op = named[result].producer if result in named else None
    return (
        f"The first value that differs is {result}{f', from {op.where}' if op else ''}. Every intermediate value is "
        "the same on the mesh as when compiled for one device, so look for code that acts differently when traced."
    )
