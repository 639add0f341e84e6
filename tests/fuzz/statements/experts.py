"""Routed experts, with activations that treat each row by itself and with some that do not."""

from tests.fuzz.statements.layers import features
from tests.fuzz.statements.registry import statement

ACTIVATIONS = [
    "h.tanh()",
    "h * h.flip(1).sigmoid()",
    "h.softmax(1)",
    "F.layer_norm(h, (4,))",
    "h.view(-1, 2, 2).cumsum(1).flatten(1)",
]


@statement(4)
def routed_experts(body):
    (x, width), count = features(body), body.pick(1, 3, 4)
    scores = body.let(f"{body.layer(f'nn.Linear({width}, {count})')}({x}).softmax(-1)")
    # A fixed preference breaks ties, and leaves some experts idle.
    experts = body.let(f"({scores} + torch.arange({count}) / 7).topk({body.pick(1, min(count, 2), count)}).indices")
    activation = body.pick(*ACTIVATIONS, *["h.roll(1, 0)", "h - h.mean(0)"] * body.mixes_samples)
    tables = f"{body.parameter(count, 4, width)}, {body.parameter(count, width, 4)}, lambda h: {activation}"
    biases = f", {body.parameter(count, 4)}, {body.parameter(count, width)}" * body.chance(0.4)
    routed = f"autopar.routed_experts({x}, {experts}, {scores}.gather(-1, {experts}), {tables}{biases})"
    body.assign(f"{routed} + {body.layer(f'nn.Linear({width}, {width})')}({x})" if body.chance(0.7) else routed)
