"""Pointwise ops, casts, constants and reductions."""

from tests.fuzz.body import require
from tests.fuzz.statements.registry import along, statement


@statement(2)
def unary(body):
    x = body.value()
    options = f"{x}.tanh()", f"F.gelu({x})", f"F.silu({x})", f"{x}.relu()", f"{x}.sigmoid()", f"-{x}", f"{x}.square()"
    body.assign(body.pick(*options, f"({x}.square() + 1).rsqrt()", f"{x}.detach()"))


@statement(3)
def binary(body):
    x = body.value()
    y = body.pick(*(y for y in body.values if y.shapes == x.shapes or not y.batch_dims or body.mixes_samples))
    body.assign(
        body.pick(
            f"{x} + {y}",
            f"{x} + {y}.sin() * {x}",
            f"torch.add({x}, {y}, alpha={body.pick(1, -2)})",
            f"{x}.sin() * {y} - {x}.sin()",
            f"{x} / ({y}.square() + 1)",
            f"torch.where({y} > 0.1, {x}, {body.pick(y, 0.0)})",
        )
    )


@statement(2)
def nearly_nothing(body):
    """Ops that change nothing, and their near misses."""
    ops = "+ 0", "* 1", "/ 1", "** 1", "* 1.0", "+ 0.0", "- 0", "+ 1", "* -1", "* 0", "** 0", "* True"
    x = body.value()
    body.assign(f"(({x} {body.pick(*ops[:4])}) {body.pick(*ops)}).to({x}.dtype, copy=True).expand_as({x})")


@statement(2)
def narrowed_weight(body):
    """As under autocast; and the near miss, a weight that is also read in its own type."""
    x, weight = body.value(), body.parameter(1)
    body.assign(f"{x} * {weight}.detach().float(){body.pick('', '', '', f' + {weight}')}")


@statement(2)
def scale_broadcast(body):
    x = body.value()
    dim = body.dim(x)
    spread = f"{x}{along(dim, ':1')}.expand_as({x})"
    body.assign(
        body.pick(
            f"{spread} * {body.pick(3, x, spread, f'{x}.detach().float()', body.parameter(1))}",
            f"{spread} / ({x}.square() + 1)",
            f"{spread} ** 2 / 3",
            f"{x} * ({x}.pow(2).mean({dim}, keepdim=True) + 1).rsqrt()",
        )
    )


@statement(2)
def constant(body):
    x = body.value()
    made = body.pick(
        f"torch.zeros_like({x})",
        f"torch.ones_like({x}, dtype=torch.int64)",
        f"torch.full_like({x}, 2.7, dtype={body.pick('torch.int32', 'torch.float32', 'torch.bool')})",
        f"{x}.new_full({x}.shape[-1:], 0.3)",
        f"{x}.new_ones(())",
        "torch.tensor([0.1])",
        f"torch.arange({x.size(-1)})",
        f"torch.linspace(0, 1, {x.size(-1)}, dtype={x}.dtype)",
    )
    body.assign(f"{x} {body.pick('+', '*', '-')} {made}")


@statement(2)
def cast(body):
    """There and back, so that the result is as exact as the rest, and rounding in another place shows."""
    x = body.value()
    x = body.pick(x, f"{x}.sum({body.dim(x)}, keepdim=True)")
    narrow = body.pick("float()", "bfloat16()", "half()", "mul(3.3).long()", "gt(0.1)", "gt(0.1).to(torch.uint8)")
    body.assign(f"{x}.detach().{narrow}.double() + {x}.sin()")


@statement()
def cast_with_gradient(body):
    x = body.value(lambda x: x.batch_dims)
    body.assign(f"{x}.{body.pick('float', 'bfloat16')}().double()")


@statement(3)
def reduce(body):
    x = body.value()
    dim, keep = body.dim(x), body.chance(0.6)
    reduced = body.assign(f"{x}.{body.pick('sum', 'sum', 'mean', 'amax', 'logsumexp', 'var')}({dim}, keepdim={keep})")
    if keep:
        body.assign(f"{x} {body.pick('-', '*')} {reduced}")


@statement(2)
def after_a_sum(body):
    """A sum over a sharded dimension is partial, and only what is linear may be applied to the parts."""
    x = body.value()
    total = body.let(f"{x}.sum({body.dim(x)}, keepdim=True)")
    body.assign(
        body.pick(
            f"{total} + 1",
            f"{total} * {total} / 10",
            f"2 - {total} / 3",
            f"({total}.detach() / 0).clamp(-1, 1).nan_to_num() * {total}",
            f"F.pad({total}, (0, 0), value=1.0).masked_fill({total} > 0.1, 2.0)",
            f"{total}.div(0.37, rounding_mode='floor') / 10",
        )
    )


@statement(2)
def along_a_dimension(body):
    x = body.value()
    body.assign(f"{x}.{body.pick('softmax', 'log_softmax', 'cumsum', 'logcumsumexp')}({body.dim(x)})")


@statement()
def pairs_of_samples(body):
    require(body.mixes_samples)
    x = body.value(lambda x: x.batch_dims == [0])
    flat = body.let(f"{x}.reshape({x}.shape[0], -1).tanh()")
    body.assign(body.pick(f"({flat} @ {flat}.T).softmax(1) @ {flat}", f"{flat} @ {flat}.T"))


@statement()
def random_mask(body):
    """Its bits are not eager mode's, so it cancels; that takes the same mask in each use, forward and backward."""
    x = body.value()
    mask = body.let(body.pick(f"F.dropout(torch.ones_like({x}), 0.5) / 2", f"(torch.rand_like({x}) > 0.5).double()"))
    body.assign(f"{x}.sin() * {mask} + {x}.sin() * (1 - {mask})")


@statement()
def op_without_a_rule(body):
    x = body.value()
    require(body.mixes_samples)
    body.assign(f"{x} + custom_cosine({x}.detach()) * custom_cosine(torch.tensor(0.5))")


@statement()
def determinant(body):
    x = body.value(lambda x: x.shape[-1] and x.shape[-1] > 3)
    matrices = f"({x}[..., :4].unflatten(-1, (2, 2)).tanh() + 3 * torch.eye(2)){body.pick('', '.contiguous()', '.mT')}"
    body.assign(body.pick(f"torch.linalg.det({matrices}) / 9", f"torch.linalg.slogdet({matrices})[1]"))


@statement(2)
def order_statistic(body):
    x = body.value()
    dim = body.dim(x)
    options = f"max({dim}).values", f"sort(dim={dim}, stable=True).values", f"cummax({dim}).values", f"amin({dim})"
    body.assign(f"({x} + torch.arange({x.size(-1)}) / 7).{body.pick(*options)}")


@statement()
def batched_matmul(body):
    x = body.value(lambda x: x.ndim > 2 and x.batch_dims == [0])
    y = body.value(lambda y: y.shapes == x.shapes)
    body.assign(f"({x} @ {y}.mT / 6){body.pick('', '.tril()', f'.softmax(-1) @ {x}')}")
