"""Builds the joint graph op by op, sharing duplicates and leaving out what nothing uses."""

from collections.abc import Hashable
from typing import Any

import torch

from autopar.ir.graph import Op, Value, ancestors
from autopar.rules.registry import is_opaque


def _freeze(argument: Any, operands: list[Value]) -> Hashable:
    """An argument as a key, with the type and shape of each value, which is added to `operands`."""
    if isinstance(argument, Value):
        operands.append(argument)
        return argument.shape, argument.dtype
    if isinstance(argument, (list, tuple)):
        return tuple([_freeze(item, operands) for item in argument])
    if isinstance(argument, dict):
        return tuple([(key, _freeze(item, operands)) for key, item in argument.items()])
    # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
    return repr(argument) if isinstance(argument, (float, bool, complex)) else argument


def signature_of(target: Any, args: Any, kwargs: Any, results: list[Value], operands: list[Value]) -> Hashable:
    return target, _freeze(args, operands), _freeze(kwargs, operands), _freeze(results, [])


def linked(sources: list[Value], ops: list[Op]) -> list[Value]:
    """Numbers the values and the ops, links each value to its users, and returns all values."""
    values, present = [*sources, *(result for op in ops for result in op.results)], set(ops)
    for index, value in enumerate(values):
        value.index, value.users = index, []
    for index, op in enumerate(ops):
        op.index = index
        op.origins = tuple(origin for origin in op.origins if origin in present)
        for operand in dict.fromkeys(op.operands):
            operand.users.append(op)
    return values


class Builder:
    """`context` holds the fields that the next ops get: their module, line, and so on."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ops: list[Op] = []
        self.context: dict[str, Any] = {}
        self._known: dict[Hashable, Op] = {}
        self._signatures: dict[Hashable, int] = {}

    def add(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Value], slots: Any = None
    ) -> list[Value]:
        operands: list[Value] = []
        frozen = signature_of(target, args, kwargs, results, operands)
        signature = self._signatures.setdefault(frozen, len(self._signatures))
        # Factories are never shared: one `arange` for two dimensions of equal length would tie the two together.
        # Nor is a forward op shared with the backward pass, which would keep its result alive until then.
        context = self.context
        key = (signature, *operands, context["backward"], context.get("guard"), context.get("loops"))
        if key in self._known:
            return self._known[key].results
        op = Op(target, args, kwargs, operands, results, slots, signature, **context)
        for result in results:
            result.producer = op
        self.ops.append(op)
        if operands and not is_opaque(target) and torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
            self._known[key] = op
        return results

    def call(self, target: Any, like: Value, *args: Any, **kwargs: Any) -> Value:
        """Adds an op whose one result has the name, type and shape of `like`."""
        return self.add(target, args, kwargs, [Value(like.name, like.shape, like.dtype, contiguous=like.contiguous)])[0]

    def finish(self, sources: list[Value], outputs: list[Value]) -> tuple[list[Op], list[Value]]:
        """The ops that `outputs` need and all values."""
        needed = ancestors(outputs)
        ops = [op for op in self.ops if op in needed]
        return ops, linked(sources, ops)
