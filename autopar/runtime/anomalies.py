"""Under `torch.autograd.detect_anomaly`, finds the op from which a NaN or an infinity came.

Each rank runs its programs op by op, notes every value that is not finite, and goes on to the end of the step, so that
none waits for a rank that has stopped. Then the ranks pool their notes. If the loss or a gradient is not finite, its
operands are followed back, through any ranks and stages, to the first op whose own were finite. What reaches neither,
like the -inf of a mask, is left alone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from autopar.capture.request import Key
from autopar.errors import ExecutionError
from autopar.ir.graph import Op, Value
from autopar.ir.instructions import Accumulate, Instruction, Nested
from autopar.ir.program import LOOP, Local
from autopar.runtime.executable import Executable
from autopar.torch_private import tree_leaves

NAN, ABOVE, BELOW = "a NaN", "an infinity", "a negative infinity"
Name = tuple[int, int]  # of a value, on all ranks: its program's checksum and its number there


def detecting_anomalies() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


class Finding(NamedTuple):
    """A value that is not finite on one rank."""

    order: float  # of its op in the graph
    microbatch: int  # -1 outside the loop over micro-batches
    rank: int
    kinds: tuple[str, ...]  # the worst first
    subject: str  # what made it or holds it, with a verb
    operands: tuple[Name, ...] = ()
    masks: bool = False  # whether it is a -inf that the model asked for; of a result, whether it may hold one

    def __str__(self) -> str:
        microbatch = f", micro-batch {self.microbatch}" if self.microbatch >= 0 else ""
        return f"{self.subject} {self.kinds[0]}, on rank {self.rank}{microbatch}"


class Notes(NamedTuple):
    """What one rank has found."""

    computed: dict[Name, list[Finding]]
    passed_on: dict[Name, list[Finding]]  # by a collective or an earlier program; a sum may overflow on the way
    results: dict[str, Finding]  # the loss, gradients and outputs, with the values that they are made of as operands


class Inspector:
    """Runs one rank's programs, for one call, and takes its notes."""

    def __init__(self, executable: Executable, rank: int) -> None:
        self.executable, self.rank, self.names = executable, rank, _names(executable)
        self.notes = Notes(defaultdict(list), defaultdict(list), {})

    def run(self, module: fx.GraphModule, rank: Any, sizes: Any) -> None:
        """`module` is a program as emitted, before any pass has fused its ops or had them overwrite their operands."""
        _Interpreter(module, lambda each, result: self._inspect(each, result, rank.microbatch)).run(rank, sizes)

    def _inspect(self, instruction: Instruction, result: Any, microbatch: int) -> None:
        results = [result] if instruction.slots is None else [result[slot] for slot in instruction.slots]
        microbatch = microbatch if instruction.place.section in LOOP else -1
        for local, tensor in zip(instruction.results, results):
            if kinds := _kinds(tensor):
                value, operands = local.value, self._named(_operands(instruction))
                computes = instruction.op and value.source is None and not _passes_on(instruction, local)
                op = instruction.op if computes else value.producer
                given = value.source is not None and not instruction.operands
                masks = kinds == (BELOW,) and (given or _writes_mask(instruction))
                order, subject = (-1, _holder(value)) if given else _maker(op or instruction.op)
                found = (self.notes.computed if computes or given else self.notes.passed_on)[self.names[value]]
                if all(each.kinds != kinds for each in found):
                    found.append(
                        Finding(order, microbatch, self.rank, kinds, subject, operands * bool(computes), masks)
                    )

    def _named(self, operands: Iterable[Local]) -> tuple[Name, ...]:
        return tuple(self.names[local.value] for local in operands)

    def finish(self, outputs: Mapping[Key, Tensor], gradients: Mapping[str, Tensor]) -> Notes:
        graph, results = self.executable.graph, self.notes.results
        results.clear()
        has_loss = any(kind in ("loss", "losses") for kind, _ in graph.outputs)
        for (kind, name), tensor in outputs.items():
            label = {"loss": "the loss", "losses": "the loss", "input_gradient": f"the gradient of the input {name!r}"}
            label |= {} if has_loss else {"output": f"the output {name!r}" if name else "the output"}
            if kind in label and (kinds := _kinds(tensor)):
                value = graph.outputs.get((kind, name)) or graph.outputs["loss", ""]
                order, subject = _maker(value.producer)
                made_of = (self.names[value],) if value in self.names else ()
                results[label[kind]] = Finding(order, -1, self.rank, kinds, subject, made_of, masks=kind == "output")
        terms: dict[str, list[Instruction]] = defaultdict(list)
        for instruction in self.executable.lowered.instructions if gradients else ():
            if isinstance(instruction, Accumulate):
                terms[instruction.name].append(instruction)
        for name, tensor in gradients.items():
            if kinds := _kinds(tensor):
                operands = self._named(local for term in terms[name] for local in term.operands)
                order, subject = _maker(next((term.op for term in terms[name]), None))
                results[f"the gradient of {name!r}"] = Finding(order, -1, self.rank, kinds, subject, operands)
        return self.notes


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, inspect: Callable[[Instruction, Any], None]) -> None:
        super().__init__(module)
        self.inspect, self.extra_traceback = inspect, False

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if (instruction := n.meta.get("instruction")) and instruction.results:
            self.inspect(instruction, result)
        return result


_NAMES: WeakKeyDictionary[Executable, dict[Value, Name]] = WeakKeyDictionary()


def _names(executable: Executable) -> dict[Value, Name]:
    def values(instructions: Iterable[Instruction]) -> Iterator[Value]:
        for each in instructions:
            yield from (local.value for local in (*_operands(each), *each.results))
            if isinstance(each, Nested):
                yield from (local.value for local in each.program.args[0].arguments)
                yield from values(each.body)

    if executable not in _NAMES:
        distinct = dict.fromkeys(values(executable.lowered.instructions))
        _NAMES[executable] = {value: (executable.digest, number) for number, value in enumerate(distinct)}
    return _NAMES[executable]


def _operands(instruction: Instruction) -> list[Local]:
    return instruction.operands + (instruction.program.args[0].results if isinstance(instruction, Nested) else [])


def _passes_on(instruction: Instruction, result: Local) -> bool:
    """Whether the result is a value that exists already, in another layout or another program."""
    is_reshard = any(local.value is result.value for local in _operands(instruction))
    return is_reshard or (not instruction.operands and bool(instruction.method))


def _kinds(x: Any) -> tuple[str, ...]:
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.is_complex()):
        return ()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.float() if x.dtype.itemsize == 1 else x
    if x.isfinite().all():
        return ()
    return tuple(kind for kind, at in ((NAN, x.isnan()), (ABOVE, x.isposinf()), (BELOW, x.isneginf())) if at.any())


def _writes_mask(instruction: Instruction) -> bool:
    numbers = (x for x in tree_leaves(instruction.arguments) if type(x) is float)
    return instruction.op is not None and not instruction.op.backward and any(map(math.isinf, numbers))


def _maker(op: Op | None) -> tuple[float, str]:
    if op is None:
        return math.inf, "a sum over ranks or micro-batches makes"
    return op.index, f"{op.name} in the {'backward' if op.backward else 'forward'} pass of {op.where} makes"


def _holder(value: Value) -> str:
    kind = value.source.value if value.source else ""
    subjects = {"cotangent": "the gradient that the model is given", "constant": "a tensor that the model keeps"}
    user = next((f", which {op.where} reads," for op in value.users), "")
    return f"{subjects.get(kind, f'the {kind} {value.name!r}')}{user} holds"


def raise_first_anomaly(everyones: Sequence[Notes]) -> None:
    """From all ranks' notes, so all come to the same end."""

    @cache
    def findings(name: Name) -> list[Finding]:
        computed = [each for notes in everyones for each in notes.computed.get(name, ())]
        return computed or [each for notes in everyones for each in notes.passed_on.get(name, ())]

    def causes(finding: Finding) -> list[Finding]:
        """A NaN comes from a NaN if there is one, whatever infinities lie beside it."""
        found = [each for name in finding.operands for each in findings(name)]
        return [each for each in found if NAN in each.kinds and NAN in finding.kinds] or found

    reached: dict[Finding, str] = {}  # with a result that it spoils
    for label, result in (pair for notes in everyones for pair in notes.results.items()):
        pending = [result]
        while pending:
            if (finding := pending.pop()) not in reached:
                reached[finding] = label
                pending += causes(finding)
    results = {each for notes in everyones for each in notes.results.values()}
    origins = {each for each in reached if not causes(each)}
    nans = {each for each in reached if NAN in each.kinds and all(NAN not in cause.kinds for cause in causes(each))}
    faults = {each for each in origins - results if not each.masks}
    # A lone -inf may well be a mask that came about by arithmetic.
    faults = {each for each in faults if each.kinds != (BELOW,)} or faults
    # Failing those: the sum of a gradient's terms, or a mask that has reached the loss.
    suspects = faults | (nans - results) or nans or (set() if all(each.masks for each in results) else origins)
    if suspects:
        first = min(suspects)
        then = f" Then {min(nans)}." if nans and NAN not in first.kinds else ""
        raise ExecutionError(f"Anomaly detection: {first}.{then} It reaches {reached[first]}.")
