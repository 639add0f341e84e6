"""Which rule belongs to which op."""

from collections.abc import Callable
from typing import Any

import torch

from autopar.ir.graph import Op
from autopar.rules.rule import Rule, describe
from autopar.torch_private import OpOverload

RuleFunction = Callable[[Op], Rule | None]

RULES: dict[Any, RuleFunction] = {}
TAGGED: dict[torch.Tag, RuleFunction] = {}
CONTEXTUAL: set[Any] = set()  # ops whose rule looks at how their operands were made, so equal ops may differ


def overloads(target: Any) -> list[Any]:
    """The functional overloads of an op given as one overload, a packet, a custom op or its qualified name."""
    if isinstance(target, str):
        namespace, name = target.split("::")
        target = getattr(getattr(torch.ops, namespace), name)
    target = getattr(target, "_opoverload", target)
    if not hasattr(target, "overloads"):
        return [target]
    return [op for op in (getattr(target, name) for name in target.overloads()) if not op._schema.is_mutable]


def rule(*targets: Any, contextual: bool = False) -> Callable[[RuleFunction], RuleFunction]:
    """Registers a function from an op to its rule, or to None where this call cannot be cut."""

    def register(function: RuleFunction) -> RuleFunction:
        for overload in (overload for target in targets for overload in overloads(target)):
            RULES[overload] = function
            if contextual:
                CONTEXTUAL.add(overload)
        return function

    return register


def register_rule(target: Any, labels: str, **options: Any) -> None:
    """Tells autopar how an op may be cut.

    >>> register_rule(torch.ops.mine.scale_rows, "... n, n -> ... n")

    `labels` names the dimensions of the tensor arguments, then of the results. A label that a result lacks is summed
    over. `whole="n"` forbids cutting `n`; `linear=[[0]]` says that the op is linear in its first tensor.
    """
    rule(target)(lambda op: describe(op, labels, **options))


def rule_function(target: Any) -> RuleFunction | None:
    tags = target.tags if isinstance(target, OpOverload) else ()
    return RULES.get(target) or next((TAGGED[tag] for tag in tags if tag in TAGGED), None)


def rules_of(ops: list[Op]) -> list[Rule | None]:
    """Each op's rule. Ops of one signature share one."""
    known: dict[Any, Rule | None] = {}
    keys = [op if op.target in CONTEXTUAL else op.signature for op in ops]
    for op, key in zip(ops, keys):
        if key not in known:
            function = rule_function(op.target)
            known[key] = function(op) if function and all(v.dtype for v in (*op.operands, *op.results)) else None
    return [known[key] for key in keys]
