"""Finds which arguments hold the batch's samples, from their shapes and then from what the graph does with them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from autopar.errors import PlanError
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op, Value


def _key(name: str, given: Mapping[str, int | None]) -> str:
    return name if name in given else name.partition(".")[0]


def batch_dims(shapes: Mapping[str, Sequence[Any]], given: Mapping[str, int | None]) -> dict[str, int]:
    """Each batched input's batch dimension. By default it is the first, if that is as long as most inputs' is."""
    found, assumed = {}, {}
    for name, shape in shapes.items():
        key = _key(name, given)
        if key not in given:
            assumed.update({name: 0} if shape else {})
        elif (dim := given[key]) is not None:
            if not -len(shape) <= dim < len(shape):
                raise PlanError(f"batch_dims gives {name!r} dimension {dim}, but its shape is {tuple(shape)}.")
            found[name] = dim % len(shape)
    sizes = Counter(shapes[name][dim] for name, dim in (found or assumed).items())
    batch_size = sizes.most_common(1)[0][0] if sizes else None
    return found | {name: 0 for name in assumed if shapes[name][0] == batch_size}


def tables(context: DistributedContext, given: Mapping[str, int | None]) -> list[Value]:
    """Arguments that only happen to be as long as the batch, such as `table` in `f(x) @ table.T`.

    No op lines their rows up with the samples, and one pairs each sample with all of them, before any parameter has
    touched them. Every rank has all of the arguments, so a wrong guess costs only speed. With local inputs it would
    change what the call means, so there the user must say.
    """

    def families(value: Value) -> set[int]:
        pairs = zip(context.factoring.families[value.index], context.factoring.factors(value))
        return {family for family, (_, factor) in pairs if factor.batch}

    arguments: dict[int, list[Value]] = {}
    for value in context.graph.inputs.values():
        for family in families(value):
            arguments.setdefault(family, []).append(value)
    for op in context.graph.ops if len(arguments) > 1 else ():
        paired = [family for family in arguments if family in families(op.results[0])]
        computed = {family for value in op.operands if value not in context.input_only for family in families(value)}
        for family in reversed(paired) if len(paired) > 1 else ():
            if family not in computed and all(_key(value.name, given) not in given for value in arguments[family]):
                if context.local_inputs:
                    raise _ambiguous(op, arguments[family][0].name)
                return arguments[family]
    return []


def _ambiguous(op: Op, name: str) -> PlanError:
    return PlanError(
        f'{op.name} in {op.where} pairs each sample with every row of {name!r}. With inputs="local" that may be one '
        f"table for all ranks, or each rank's part of the batch. Say which: batch_dims={{{name!r}: None}} for a "
        f"table, or batch_dims={{{name!r}: 0}}."
    )
