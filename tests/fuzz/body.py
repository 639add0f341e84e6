"""The source of one module, which runs on example batches as it is written.

So a statement's generator sees real shapes, and need not know when an op is legal: a statement that eager mode
rejects, forward or backward, is taken back.

    x = body.value()                                 # an earlier value
    body.assign(f"{x}.softmax({body.dim(x)})")       # writes `v3 = v2.softmax(1)`, and offers v3 to later statements
"""

import itertools
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from tests.fuzz import prelude
from tests.fuzz.compare import python_control_flow

# How an argument is packed by the caller, and unpacked by the forward.
CONTAINERS = [
    *[("{}", "{}")] * 7,
    ("[3, {}]", "{}[1]"),
    ("({},)", "{}[0]"),
    ("dict(b={}, a=None)", "next(iter({}.values()))"),
    ("dict(a=[dict(b={})])", "{}['a'][0]['b']"),
    ("Pair(None, {})", "{}.second"),
    ("Box({})", "{}.value"),
    ("OrderedDict(b={})", "{}['b']"),
    ("defaultdict(list, b={})", "{}['b']"),
    ("deque([{}])", "{}[0]"),
]
_LARGEST_VALUE, _MOST_ELEMENTS = 300, 20_000


class Rejected(Exception):
    """A statement does not fit here."""


def require(condition):
    if not condition:
        raise Rejected


@dataclass(frozen=True)
class Value:
    """A tensor's expression, and its shape in each example. The first and last examples differ in batch size alone."""

    text: str
    shapes: tuple[torch.Size, ...]

    def __str__(self):
        return self.text

    @property
    def ndim(self):
        return len(self.shapes[0])

    @property
    def shape(self):
        """With None for a size that differs between calls."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes))

    @property
    def batch_dims(self):
        return [dim for dim in range(self.ndim) if self.shapes[0][dim] != self.shapes[-1][dim]]

    def size(self, dim):
        return self.shape[dim] or f"{self}.shape[{dim}]"


@dataclass
class Body:
    """`examples` are the variables with which each example run starts."""

    random: object
    examples: list[dict]
    mesh: dict
    mixes_samples: bool  # whether one sample's result may depend on another's, which rules out micro-batches
    nested: bool = False  # a block has no arguments of its own
    pure: bool = False  # no writes: `checkpoint` would repeat them
    numbers: itertools.count = field(default_factory=itertools.count)
    # Each line with where it goes: "module", "batch", "init", "forward", or "change" for between two calls.
    lines: list[tuple[str, str]] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)

    def __post_init__(self):
        self._replay()

    def pick(self, *options):
        require(options)
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def value(self, fits=lambda value: True):
        """An earlier value, most often the latest."""
        found = [value for value in self.values if fits(value)]
        return found[-1] if found and self.chance(0.6) else self.pick(*found)

    def dim(self, x, fixed=False):
        """A dimension of `x` along which an op may combine elements; if `fixed`, one whose size never changes."""
        dims = [dim for dim in range(x.ndim) if self.mixes_samples or dim not in x.batch_dims]
        return self.pick(*(dim for dim in dims if x.shape[dim] or not fixed))

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def let(self, expression):
        """A variable for this statement alone."""
        name = self.name("t")
        self.add("forward", f"{name} = {expression}")
        return name

    def assign(self, expression):
        name = self.name("v")
        self.add("forward", f"{name} = {expression}")
        return self.offer(name)

    def offer(self, text):
        """Makes a tensor available to later statements."""
        tensors = self.evaluate(text)
        require(all(x.dtype == torch.float64 and 0 < x.ndim < 5 and 0 < x.numel() < _MOST_ELEMENTS for x in tensors))
        require(len({x.ndim for x in tensors}) == 1 and tensors[0].abs().max() < _LARGEST_VALUE)
        self.values.append(Value(text, tuple(x.shape for x in tensors)))
        return self.values[-1]

    def write(self, line):
        """A line that writes in place."""
        require(not self.pure)
        self._written = True
        self.add("forward", line)

    def attribute(self, stem, expression):
        name = f"self.{self.name(stem)}"
        self.add("init", f"{name} = {expression}")
        return name

    def parameter(self, *shape):
        frozen = ", requires_grad=False" if self.chance(0.05) else ""
        return self.attribute("weight", f"nn.Parameter(randn({', '.join(map(str, shape))}) / 2{frozen})")

    def layer(self, expression):
        """A submodule: a new one or, to share its weights, an equal one from before."""
        equal = [line.split(" = ")[0] for line in self.section("init") if line.endswith(f" = {expression}.double()")]
        return self.pick(*equal) if equal and self.chance(0.5) else self.attribute("layer", f"{expression}.double()")

    def buffer(self, expression):
        return self.attribute("buffer", f"nn.Buffer({expression})")

    def argument(self, expression):
        """A further argument of the forward, made from `samples`, `length` and the call's number, `call`."""
        require(not self.nested)
        name, (pack, unpack) = self.name("a"), self.pick(*CONTAINERS)
        self.add("batch", f"{name} = {pack.format(expression)}")
        return unpack.format(name)

    def section(self, wanted):
        return [line for section, line in self.lines if section == wanted]

    def unused(self):
        """The values that only their own line mentions."""
        text = "\n".join(self.section("forward"))
        return [x for x in self.values if len(re.findall(rf"{re.escape(x.text)}\b", text)) <= x.text.startswith("v")]

    def add(self, section, line):
        self.lines.append((section, line))
        self._run(section, line)

    def evaluate(self, text):
        return [eval(text, variables) for variables in self._variables]

    @contextmanager
    def attempt(self):
        """Takes back the lines that are added inside, if they are rejected."""
        lines, values, self._written = len(self.lines), len(self.values), False
        try:
            yield
            if self._written:
                self._check_writes()
        except (Rejected, RuntimeError, IndexError, ValueError):  # the last three are torch's
            del self.lines[lines:], self.values[values:]
            if self._written:
                self._replay()

    def _check_writes(self):
        """A write must leave alone the parameters, and what the backward pass reads."""
        for variables, start in zip(self._variables, self._starts):
            require(not any(weight._version > start.get(weight, 0) for weight in variables["self"].parameters()))
            tensors = [eval(value.text, variables) for value in self.values]
            require(all(x.abs().max() < _LARGEST_VALUE for x in tensors))
            tensors.append(torch.as_tensor(variables.get("loss", 0)))
            torch.autograd.backward([x.sum() for x in tensors if x.requires_grad], retain_graph=True)

    def _replay(self):
        self._variables, self._starts = [], []
        for example in self.examples:
            copies = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in example.items()}
            self._variables.append(vars(prelude) | copies | {"self": nn.Module()})
            self._starts.append({})
        for section, line in self.lines:
            self._run(section, line)

    def _run(self, section, line):
        if section == "change":
            return
        code = compile(line, "<statement>", "exec")
        for variables, start in zip(self._variables, self._starts):
            with python_control_flow():
                exec(code, variables)
            if section == "init":
                start.update(
                    {weight: weight._version for weight in variables["self"].parameters() if weight not in start}
                )
