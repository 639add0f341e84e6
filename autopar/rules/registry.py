"""Which rule belongs to which op."""

from collections.abc import Callable
from typing import Any

import torch

from autopar.errors import CaptureError
from autopar.ir.graph import Op
from autopar.rules.rule import Misfit, Rule, unshardable
from autopar.torch_private import OpOverload, schema_of

RuleFunction = Callable[[Op], Rule | None]

RULES: dict[Any, RuleFunction] = {}  # by overload, or by qualified name for an op that need not be defined yet
TAGGED: dict[torch.Tag, RuleFunction] = {}
CONTEXTUAL: set[Any] = set()  # ops whose rule looks at how their operands were made, so equal ops may differ


def overloads(target: Any) -> list[Any]:
    """The functional overloads of a packet; anything else stands for itself."""
    if not hasattr(target, "overloads"):
        return [target]
    return [op for op in (getattr(target, name) for name in target.overloads()) if not schema_of(op).is_mutable]


def rule(*targets: Any, contextual: bool = False) -> Callable[[RuleFunction], RuleFunction]:
    """Registers a function from an op to its rule, or to None where this call cannot be sharded."""

    def register(function: RuleFunction) -> RuleFunction:
        for overload in (overload for target in targets for overload in overloads(target)):
            RULES[overload] = function
            if contextual:
                CONTEXTUAL.add(overload)
        return function

    return register


def rule_function(op: Op) -> RuleFunction | None:
    if op.target in RULES or not isinstance(op.target, OpOverload):
        return RULES.get(op.target)
    if op.target.name() in RULES:
        return RULES[op.target.name()]
    if not op.operands and op.target.namespace == "aten":
        return unshardable  # a constant: each rank makes it, and takes its part
    return next((TAGGED[tag] for tag in op.target.tags if tag in TAGGED), None)


def is_opaque(target: Any) -> bool:
    """Whether this is a custom op, whose kernel may do anything. Two calls of one need not give the same result."""
    if getattr(target, "namespace", "aten") in ("aten", "prims", "autopar"):
        return False
    return target.name() not in RULES


def drawing_refusal(op: Op) -> str:
    return (
        f"{op.name} in {op.where} draws random numbers inside its kernel, so ranks that must agree would not. "
        "Draw them with torch.rand, torch.randn or dropout, and pass them to the op."
    )


def _refuse_if_random(op: Op) -> None:
    """Torch's own random ops are gone by now. Any other would draw apart on each replica, and on recomputation."""
    if torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ()) and op.arguments.get("dropout_p") != 0:
        raise CaptureError(drawing_refusal(op))


def rule_of(op: Op) -> Rule | None:
    _refuse_if_random(op)
    function = rule_function(op)
    if function is None or not all(value.dtype for value in (*op.operands, *op.results)):
        return None
    try:
        return function(op)
    except Misfit:
        # Two symbolic sizes may be equal without that being provable. The op then runs replicated, and is listed.
        return None


def rules_of(ops: list[Op]) -> list[Rule | None]:
    """Each op's rule. Ops of one signature share one."""
    known: dict[Any, Rule | None] = {}
    keys = [op if op.target in CONTEXTUAL else op.signature for op in ops]
    for op, key in zip(ops, keys):
        if key not in known:
            known[key] = rule_of(op)
    return [known[key] for key in keys]
