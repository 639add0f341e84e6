"""Whether a forward that changes Python state would do the same when called again.

A stash that the same call reads, or a cache that is filled once, is harmless; a counter, a log or a hidden state that
the next call reads is not. To tell them apart the step is traced a second time, on new tensors, from the state that
the first left. It must compute the same, use no data of the first, and leave the same state.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from autopar.capture.constants import origins
from autopar.capture.guards.state import Change, PythonState
from autopar.capture.request import Key
from autopar.errors import CaptureError
from autopar.ir.graph import Source
from autopar.torch_private import disable_dispatch_modes

Outputs = Mapping[Key, fx.Node]
aten = torch.ops.aten
IDENTITIES = (aten.alias.default, aten.detach.default)


def check_repeats(
    state: PythonState,
    first: Outputs,
    again: Callable[[], Outputs],
    varying: set[fx.Node],
    nodes_of: Callable[[Any], list[fx.Node]],
    numbers: Callable[[], dict[fx.Node, int]],
) -> None:
    """`varying` are the first call's sources whose values differ from call to call."""
    before = state.structures()
    held = [(change, origins(nodes_of(change.value))) for change, _ in before.values()]
    second, after = again(), state.structures()
    used = origins(second.values())
    if not varying.isdisjoint(used):
        carried = [change for change, nodes in held if not varying.isdisjoint(nodes)]
        read = [change for change in carried if not used.isdisjoint(nodes_of(change.value))]
        change = (read or carried or [held[0][0]])[0]
        raise CaptureError(
            f"{state.place(change)} leaves a tensor in {change.name!r} that the next call reads, but a compiled "
            "program keeps none there. Make it a buffer with register_buffer(), or return it and pass it back in."
        )
    for key, (change, structure) in (before | after).items():
        if key not in before or key not in after or before[key][1] != structure:
            raise _refusal(state, change, "on every call, which a compiled program would not do again")
    for change, _ in after.values():
        if not varying.isdisjoint(origins(nodes_of(change.value))):
            raise _refusal(state, change, "on every call, keeping data of earlier ones, which a program would not")
    number = numbers()
    if {key: number[node] for key, node in first.items()} != {key: number[node] for key, node in second.items()}:
        raise _refusal(state, held[0][0], "so that the second call computes something else than the first")


def _refusal(state: PythonState, change: Change, why: str) -> CaptureError:
    return CaptureError(
        f"{state.place(change)} changes {change.name!r} {why}. Keep it in a buffer, return it from forward or as one "
        "of the metrics, or change it outside forward. What happens once can run in an eager call before compile()."
    )


def value_numbers(root: Any, graph: fx.Graph, sources: Mapping[fx.Node, tuple[Source, str]]) -> dict[fx.Node, int]:
    """Equal numbers for nodes that do the same to sources of the same name."""
    numbers: dict[fx.Node, int] = {}
    known: dict[Hashable, int] = {}
    for node in graph.nodes:
        key: Hashable
        if node in sources:
            key = sources[node], str(node.meta["val"].shape)
        elif node.op == "get_attr":
            key = _content(operator.attrgetter(str(node.target))(root))
        elif node.target in IDENTITIES:
            numbers[node] = numbers[node.all_input_nodes[0]]
            continue
        elif _is_known_number(node.meta.get("val")):
            key = str(node.meta["val"])
        elif any(sources.get(operand, ("",))[0] is Source.SEED for operand in node.all_input_nodes):
            key = node.target  # Draws are numbered through both calls.
        else:
            key = node.target, str(fx.node.map_arg((node.args, node.kwargs), lambda operand: [[numbers[operand]]]))
        numbers[node] = known.setdefault(key, len(known))
    return numbers


def _is_known_number(example: Any) -> bool:
    is_number = not isinstance(example, Tensor | tuple | list | None)
    return is_number and (not hasattr(example, "node") or example.node.has_hint())


def _content(attribute: Any) -> Hashable:
    if not isinstance(attribute, Tensor) or attribute.is_meta:
        return getattr(attribute, "code", None)
    with disable_dispatch_modes():
        return attribute.dtype, tuple(attribute.shape), str(attribute.tolist())
