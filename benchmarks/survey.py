"""Compiles stock Hugging Face architectures, with no per-model code, and compares each with one device.

    python -m benchmarks.survey [MODEL_TYPE ...]

The comparison is written out here, and does not use `autopar.verify`, so that the two check each other. The batches
are padded, and dead tokens are skipped wherever autopar can prove them dead, although these steps are small. A model of
text in which it can then takes a second batch, padded on the left.
"""

import copy
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import autopar
from benchmarks.architectures import ARCHITECTURES, build

MESH = {"pp": 2, "dp": 2, "tp": 2}
# Hugging Face takes losses and norms in float32, whatever the model's type.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 2e-3}


@dataclass(frozen=True)
class Row:
    result: str
    sharded: str = ""
    fallbacks: tuple[str, ...] = ()
    note: str = ""
    padding: str = ""


def on_one_device(model_type: str, dtype: torch.dtype) -> tuple[torch.nn.Module, dict[str, Any], dict[str, Any]]:
    """A model with no bias or gain at its neutral value, its batch, and what one step of a copy of it gives."""
    torch.manual_seed(0)
    example = build(model_type, batch=8, dtype=dtype)
    with torch.no_grad():
        for parameter in example.model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return example.model, example.kwargs, eager_step(copy.deepcopy(example.model), example.kwargs)


def eager_step(model: torch.nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
    loss = model(**copy.deepcopy(batch)).loss
    loss.backward()
    return results(model, loss)


def padded_left(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: x.flip(1) if getattr(x, "ndim", 0) == 2 else x for name, x in batch.items()}


def padding_of(compiled: Any) -> str:
    """The share of the matmuls that skipped dead tokens in the latest step, and what keeps the others from it."""
    text = re.sub(r" at \S+", "", compiled.plan.padding).removesuffix(".").replace(".default", "")
    if not text.startswith("Padding is skipped"):
        return f"no: {text.partition('because ')[2]}".removesuffix(": ")
    programs = (program for rank in (0, compiled.plan.mesh.size() - 1) for program in compiled.program(rank).values())
    packed = any("token_slots" in program.code for program in programs)
    return text.partition(" in ")[2].replace(" of the matmul FLOPs", "" if packed else ", but no token was dead")


def results(model: torch.nn.Module, loss: torch.Tensor) -> dict[str, Any]:
    gradients = {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    return {"loss": loss.detach(), **gradients, **{f"buffer {name}": buffer for name, buffer in model.named_buffers()}}


def first_difference(found: dict[str, Any], expected: dict[str, Any], tolerance: float) -> str:
    # A gradient that is zero but for rounding, such as a key bias's, is judged against the others.
    largest = max(x.abs().max() for name, x in expected.items() if name.startswith("gradient") and x is not None)
    for name, right in expected.items():
        if (right is None) != (found[name] is None):
            return f"{name} is None on one side only"
        if right is not None and not torch.equal(found[name], right):
            error, scale = (found[name].double() - right.double()).abs().max(), right.double().abs().max()
            if not error <= tolerance * (scale + 1e-3 * largest):
                return f"{name} is off by {error:.1e} in {scale:.1e}"
    return ""


def survey(model_type: str, dtype: torch.dtype = torch.float64) -> Row:
    try:
        model, batch, expected = on_one_device(model_type, dtype)
    except RuntimeError:  # Some kernels, grouped matmuls among them, have no float64 form.
        dtype = torch.float32
        model, batch, expected = on_one_device(model_type, dtype)
    reference = copy.deepcopy(model)
    try:
        compiled = autopar.compile(model, autopar.FakeMesh(**MESH), strategy=autopar.Strategy(skip_padding=True))
        difference = first_difference(results(model, compiled.step(**batch)), expected, TOLERANCE[dtype])
        padding = padding_of(compiled)
        if not (difference or padding.startswith("no")) and "input_ids" in batch:
            model.zero_grad()
            expected, loss = eager_step(reference, padded_left(batch)), compiled.step(**padded_left(batch))
            # A softmax in float32 takes the lowest float64 for -inf, and so a query that sees no key gets NaN.
            if dtype is torch.float64 and expected["loss"].isnan():
                return survey(model_type, torch.float32)
            difference = first_difference(results(model, loss), expected, TOLERANCE[dtype])
    except Exception as error:
        # An Error that only passes on another exception is not a refusal that helps anyone.
        refused = isinstance(error, autopar.Error) and not str(error).startswith(("Rank ", "Tracing failed"))
        return Row("refused" if refused else "crashed", note=f"{type(error).__name__}: {error}".partition("\n")[0])
    matrices = [compiled.plan.tensors[name] for name, parameter in model.named_parameters() if parameter.ndim > 1]
    sharded = f"{sum('tp' in str(tensor.spec) for tensor in matrices)}/{len(matrices)}"
    return Row("WRONG" if difference else "match", sharded, tuple(compiled.plan.fallbacks), difference, padding)


def main(model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Architecture | Result | Matrices sharded by tp | Fallbacks | Padding skipped | Note |")
    print("|---" * 6 + "|")
    rows = []
    for model_type in model_types:
        rows.append(row := survey(model_type))
        names = ", ".join(name.removeprefix("aten.").removesuffix(".default") for name in row.fallbacks)
        print(
            f"| {model_type} | {row.result} | {row.sharded} | {names} | {row.padding} | {row.note[:400]} |", flush=True
        )
    counts = Counter(row.result for row in rows)
    print("\n" + ", ".join(f"{counts[result]} {result}" for result in ("match", "refused", "crashed", "WRONG")), end="")
    print(f" of {len(rows)}: {counts['match'] / len(rows):.0%} match.")
    fallbacks = Counter(name for row in rows for name in row.fallbacks)
    print("Fallbacks:", ", ".join(f"{name} ({count})" for name, count in fallbacks.most_common()) or "none")


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))
