"""Arguments and Python state, which change between calls."""

from tests.fuzz.statements.registry import statement

# Batches, as the caller may have laid them out in memory.
INPUTS = [
    *["randn(samples, length, 6)"] * 4,
    "randn(samples, 6)",
    "randn(6, samples).t()",
    "randn(length, samples, 6).transpose(0, 1)",
    "randn(samples, 6, length).mT",
    "randn(samples, length, 12)[..., ::2]",
    "randn(samples + 1, length, 8)[1:, :, 2:]",
    "randn(samples, 1, 6).expand(-1, length, -1)",
    "randn(samples, length + 5).unfold(1, 6, 1)",
    "randn(samples, 4, length, 6).contiguous(memory_format=torch.channels_last)",
]


def scaled_by(body, number):
    """The latest value, changed by a small whole number: as arithmetic, or as Python looks at it."""
    x = body.value()
    body.assign(
        body.pick(
            *[f"{x} * {number}"] * 3,
            f"{x} / ({number} + 0.5)",
            f"{x}.sin() if {number} > 1 else {x}.cos()",
            f"{x} * {{2: 3.0}}.get({number}, 1.0)",
            f"{x} + ({number} in {{2, 3}})",
            f"{x} * (2 if isinstance({number}, int) else 3)",
            f"{x} + str({number}).count('2')",
            f"{x} * max({number}, 1.5)",
        )
    )


@statement(2)
def tensor_argument(body):
    body.assign(body.argument(body.pick(*INPUTS, "randn(samples, length, 6).requires_grad_()", "randn(1, 6)")))


@statement(2)
def number_argument(body):
    scaled_by(body, body.argument(body.pick("call", "call + 1", "call + 1.0", "call / 2", "call == 1")))


@statement(2)
def python_state(body):
    made, place = body.pick(
        ("1", "{}"),
        ("dict(gain=1)", "{}['gain']"),
        ("[0, [1]]", "{}[1][0]"),
        ("SimpleNamespace(gain=1)", "{}.gain"),
        ("Box(Box(1))", "{}.value.value"),
    )
    place = place.format(body.attribute("state", made))
    body.add("change", f"{place} += 1")
    scaled_by(body, place)


@statement()
def state_elsewhere(body):
    if body.chance(0.5):
        place = f"SETTINGS['{body.name('gain')}']"
        body.add("init", f"{place} = 1")
    else:
        trainer = body.attribute("trainer", "Box(1)")
        place = body.attribute("proxy", f"weakref.proxy({trainer})") + ".value"
    body.add("change", f"{place} += 1")
    scaled_by(body, place)


@statement()
def size_as_number(body):
    x = body.value()
    scaled_by(body, f"{x}.shape[{body.random.randrange(x.ndim)}]")


@statement()
def training_flag(body):
    x = body.value()
    body.add("change", "self.train(not self.training)")
    body.assign(f"{x}.sin() if self.training else F.dropout({x}, 0.5, self.training)")


@statement()
def odd_argument(body):
    x = body.value()
    if body.chance(0.5):
        body.assign(f"{body.argument('partial(torch.add, other=call)')}({x})")
    else:
        body.assign(f"{x} * (2 if {body.argument(body.pick('x', 'None', 'x if call else None'))} is x else 3)")
