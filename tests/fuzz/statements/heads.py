"""Heads with their loss, which run as one op."""

from tests.fuzz.body import require
from tests.fuzz.statements.registry import statement

_REPEATS = 4  # tokens that are made of each of the value's


@statement(3)
def head_and_loss(body):
    x = body.value(lambda x: x.shape[-1] and x.batch_dims == [0] and 1 < x.ndim < 4)
    sizes = {tuple(body.evaluate(name)): name for name in ("length", "samples") if not body.nested}
    shape = [x.shape[dim] or sizes.get(tuple(each[dim] for each in x.shapes)) for dim in range(x.ndim - 1)]
    require(all(shape) and max(each[:-1].numel() for each in x.shapes) <= 64)
    width, classes = x.shape[-1], body.pick(13, 16, 40)
    hidden = body.let(f"({x}.unsqueeze(-2) * {body.parameter(_REPEATS, width)}).tanh()")
    if body.chance(0.6):
        logits = f"{body.layer(f'nn.Linear({width}, {classes}, bias={body.chance(0.5)})')}({hidden})"
    else:
        weight = body.parameter(width, classes)
        logits = f"({hidden} @ {weight}{body.pick('', '.detach()')}{body.pick('', f' + {body.parameter(classes)}')})"
    logits = body.let(body.pick(logits, logits, f"{logits} / 3", f"({logits} / 2).tanh() * 2"))
    drawn = f"torch.randint({-classes // 2}, {classes}, ({', '.join(map(str, shape))}, {_REPEATS}))"
    labels = body.let(body.argument(f"{drawn}.clamp(min=-1)"))
    scores, labels = body.pick(
        (logits, labels),
        (f"{logits}[..., :-1, :]", f"{labels}[..., 1:]"),
        (f"{logits}.transpose(1, -2)", f"{labels}.transpose(1, -1)"),
    )
    pair = body.pick(f"{scores}.flatten(0, -2), {labels}.flatten()", f"{scores}.movedim(-1, 1), {labels}")
    weights = body.buffer(f"randn({classes}).abs() + 0.1") if body.chance(0.2) else None
    loss = f"F.cross_entropy({pair}, {weights}, ignore_index=-1"
    loss = body.pick(
        f"{loss})", f"{loss})", f"{loss}, reduction='sum') / 99", f"{loss}, reduction='none').sin().mean()"
    )
    body.add("forward", f"loss = loss + {loss}{body.pick('', '', '', f' + {logits}.mean()')}")
