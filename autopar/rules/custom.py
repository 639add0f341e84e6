"""Rules that users give their own ops."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from autopar.errors import PlanError, nearest
from autopar.ir.graph import Op
from autopar.ir.layout import PARTIAL
from autopar.rules.registry import overloads, rule
from autopar.rules.rule import Misfit, Rule, Site, describe
from autopar.torch_private import OpOverload, overload_of, schema_of

_LABEL = r"[A-Za-z]\w*\b"
_DIMENSIONS = rf"(?:\s*(?:{_LABEL}|_\b|\((?:\s*{_LABEL})+\s*\)))*"
_TENSOR = re.compile(rf"{_DIMENSIONS}(?:\s*\.\.\.{_DIMENSIONS})?\s*")


def register_rule(
    target: Any,
    labels: str,
    *,
    whole: str | Iterable[str] = (),
    summed: str | Iterable[str] = (),
    linear: Iterable[Iterable[int]] = (),
    sizes: Mapping[str, int] | None = None,
    contraction: bool = False,
) -> None:
    """Tells autopar how an op may be sharded.

        register_rule(torch.ops.mine.scale_rows, "... n, n -> ... n")
        register_rule("mine::matmul", "m k, k n -> m n", summed="k", linear=[[0], [1]])

    `labels` names the dimensions of the tensor arguments, then of the results. A label is sharded in every tensor that
    has it, unless it is in `whole`. One that a result lacks stays replicated too, unless `summed` says that the result
    is a sum over it. `linear` lists the sets of tensor arguments, by position, in which the op is linear. `sizes` gives
    the size of a label that no dimension shows. A `contraction` does work in proportion to all its labels' sizes.
    """
    sides = [side.split(",") for side in labels.split("->")] if isinstance(labels, str) else []
    if len(sides) != 2 or not all(_TENSOR.fullmatch(tensor) for side in sides for tensor in side):
        raise PlanError(
            f"The rule {labels!r} is malformed. Write the arguments, `->` and the results, with commas between tensors "
            "and spaces between dimensions, as in '... k, k n -> ... n'."
        )
    fixed, sums = (set(names.split() if isinstance(names, str) else names) for names in (whole, summed))
    valid = {*re.findall(_LABEL, labels), *re.findall(r"\.\.\.", labels)}
    for name in sorted({*fixed, *sums, *(sizes or ())} - valid):
        raise PlanError(f"The rule {labels!r} has no label {name!r}. Nearest: {nearest(name, valid)}.")
    sets = [list(positions) if isinstance(positions, Iterable) else [] for positions in linear]
    if not all(positions and set(positions) <= set(range(len(sides[0]))) for positions in sets):
        raise PlanError(
            f"linear={linear!r} does not suit the rule {labels!r}. Give lists of positions among its {len(sides[0])} "
            "tensor arguments, such as [[0]]."
        )

    def function(op: Op) -> Rule:
        def expanded(names: set[str]) -> set[Any]:
            return {*names, *(range(-max(v.ndim for v in (*op.operands, *op.results)), 0) if "..." in names else ())}

        options: dict[str, Any] = {"sizes": sizes, "linear": sets, "contraction": contraction}
        try:
            lacking = describe(op, labels, reduction=None, **options).whole
        except Misfit as misfit:
            raise PlanError(str(misfit)) from None
        forbidden = expanded(fixed) | (lacking - expanded(sums))
        # A kernel that is not ours may count on the contiguous tensors that it is given on one device.
        return describe(op, labels, whole=forbidden, reduction=PARTIAL, local=Site.packed, **options)

    rule(*_resolve(target))(function)


def _resolve(target: Any) -> list[OpOverload]:
    found = overload_of(target)
    if isinstance(target, str):
        namespace, _, name = target.partition("::")
        found = getattr(getattr(torch.ops, namespace), name, None) if namespace and name else None
    ops = overloads(found)
    if not all(isinstance(op, OpOverload) for op in ops):
        raise PlanError(
            f"{target!r} is not a torch.library op. Define the op first, and give it as torch.ops.space.name, as "
            "'space::name', or as what torch.library.custom_op returned."
        )
    if not ops or schema_of(ops[0]).is_mutable:
        raise PlanError(f"{target!r} writes to an argument, so it cannot have a rule. Make it return a new tensor.")
    return ops
