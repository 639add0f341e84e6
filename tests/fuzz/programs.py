"""A whole program from a seed, as Python source. Each line that could be left out is a line of its own."""

import random
import re
import warnings

import torch

from tests.fuzz.body import Body
from tests.fuzz.statements.python import INPUTS
from tests.fuzz.statements.registry import STATEMENTS, add_statements, class_source

MESHES = [
    *[{"dp": 2}, {"dp": 3}, {"tp": 2}, {"tp": 3}, {"pp": 2}, {"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}] * 2,
    {"dp": 1},
    {"dp": 4},
    {"pp": 3},
    {"x": 2},
    {"pp": 2, "tp": 2},
    {"dp_replicate": 2, "dp_shard": 2},
    {"pp": 2, "dp": 2, "tp": 2},
    *[{"ep": 2}, {"ep": 3}, {"dp": 2, "ep": 2}, {"ep": 2, "tp": 2}, {"cp": 2}, {"cp": 3}, {"ep": 2, "cp": 2}],
]
RESULTS = ["dict(loss=loss, **outputs)", "(loss, *outputs.values())", "Pair(loss, [outputs, None, 3])"]

TEMPLATE = """\
from tests.fuzz.prelude import *


{classes}


def batch(samples, length, call):
    torch.manual_seed(call)
    {batch}


def train(model, run):
    {train}


compiled = assert_matches_eager(
    Model,
    train,
    {options},
)
"""


def generate(seed):
    draw = random.Random(seed)
    sizes = _sizes(draw)
    # One more example, with another batch size, shows which dimensions hold the samples.
    shapes = [*dict.fromkeys(sizes), (11, sizes[0][1])]
    examples = [{"samples": samples, "length": length, "call": 0, "loss": 0} for samples, length in shapes]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        body = Body(draw, examples, draw.choice(MESHES), mixes_samples=draw.random() < 0.4)
        body.add("batch", f"x = {body.pick(*INPUTS)}")
        body.offer("x")
        # Consecutive seeds take each kind of statement in turn, so that a short run has them all.
        for count, generators in (
            (draw.randrange(3), None),
            (1, [list(STATEMENTS)[seed % len(STATEMENTS)]]),
            (3, None),
        ):
            add_statements(body, count, generators)
        ending = _ending(body)
    names = [line.split(" = ")[0] for line in body.section("batch")]
    positional = draw.randint(1, len(names))
    keywords = ", ".join(f"{name}={name}" for name in reversed(names[positional:]))
    parameters = names
    if keywords and draw.random() < 0.3:
        parameters = [*names[:positional], "**others"]
        body.lines.insert(0, ("forward", f"[{', '.join(reversed(names[positional:]))}] = others.values()"))
    body.lines.insert(0, ("forward", "loss, outputs = 0, {}"))
    return TEMPLATE.format(
        classes="\n\n\n".join([*body.section("module"), class_source("Model", body, ", ".join(parameters), ending)]),
        batch="\n    ".join([*body.section("batch"), f"return [{', '.join(names[:positional])}], dict({keywords})"]),
        train="\n    ".join(_training_loop(body, sizes)),
        options=",\n    ".join(_options(body)),
    )


def _sizes(draw):
    """The batch size and length of each call."""
    sizes = [(draw.choice([2, 3, 4, 4, 5, 6, 7, 8]), draw.choice([2, 3, 4, 4, 6]))] * draw.choice([1, 2, 2, 3])
    if draw.random() < 0.12:
        sizes[1:] = [(draw.choice([1, 3, 4, 5, 8]), draw.choice([sizes[0][1], 4, 6])) for _ in range(2)]
    return sizes


def _ending(body):
    """Every value that nothing uses goes into the loss, and so does one that a write may have changed."""
    last = body.values[-1]
    # A weight for each position, so that the loss has a gradient and sees elements that are out of order.
    weight = body.attribute("head", f"nn.Parameter(randn({', '.join(str(size or 1) for size in last.shape)}))")
    lines = [f"loss = loss + ({last} * {weight}).sin().mean()"]
    for x in dict.fromkeys([*body.unused(), body.pick(*body.values), last]):
        term = body.pick(f"{x}.sin().mean()", f"{x}.cos().sum() / 10", f"({x} - 1).square().mean() / 10")
        lines += [f"loss = loss + {term}"] * (x is not last) + [f"outputs['{x}'] = {x}"] * body.chance(0.6)
    return [*lines, f"return {body.pick(*RESULTS)}"]


def _training_loop(body, sizes):
    kinds = ["step", "step", "step", "step_with_output", "step_with_output", "backward", "backward", "evaluate"]
    kind, lines = body.pick(*kinds), []
    for call, (samples, length) in enumerate(sizes):
        if call:
            lines += [line.replace("self.", "model.") for line in body.section("change") if body.chance(0.6)]
            lines += ["run.update()"] * body.chance(0.6)
            kind = body.pick(*kinds) if body.chance(0.15) else kind
        lines.append(f"run.{kind}(*batch({samples}, {length}, call={call}))")
    if kind == "evaluate":
        lines.append(f"run.decode(*batch({samples}, {length}, call={call + 1}))")
    return lines


def _options(body):
    """The search is left at its default. Pins make it shard what is too small to be worth sharding."""
    fields = {}
    if body.chance(0.5) and any(name.startswith("dp") for name in body.mesh):
        fields["zero"] = body.pick(1, 2, 3, 3)
    # Where samples interact, micro-batches must be refused; a few programs check that.
    if body.chance(0.03 if body.mixes_samples else 0.6):
        fields["microbatches"] = body.pick(2, 2, 3)
    if "pp" in body.mesh and body.chance(0.6):
        fields["schedule"] = body.pick("fthenb", "1f1b", "zb-h1", "zb-h1", "vpp", "zb-vpp", "zb-v")
    if body.chance(0.5):
        fields["recompute"] = body.pick(True, ".ops")
    if body.chance(0.08) and not body.mixes_samples:
        fields["inputs"] = "local"
    if body.chance(0.1):
        fields["backend"] = "inductor"
    options = [f"autopar.FakeMesh({', '.join(f'{name}={size}' for name, size in body.mesh.items())})"]
    options += [f"{name}={value!r}" for name, value in fields.items()]
    if axes := [name for name in body.mesh if name in ("tp", "x")]:
        matrices = re.findall(r"self\.(\w+) = nn\.(?:Linear|Embedding)", "\n".join(body.section("init")))
        pins = {f"{name}.weight": body.pick((axes[0], None), (None, axes[0])) for name in matrices if body.chance(0.4)}
        options += [f"shardings={pins}"] * bool(pins)
    return (
        options + ["as_gpu=True"] * body.chance(0.3) + ["skip_padding=True"] * body.chance(0.5)
    )  # By default, steps this small are not searched.
