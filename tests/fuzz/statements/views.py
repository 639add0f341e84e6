"""Views, copies and indexing."""

from tests.fuzz.body import require
from tests.fuzz.statements.registry import along, statement


def view_of(body, x):
    """An expression for some of the elements of `x`, in its memory."""
    dim = body.dim(x)
    index = body.pick(":", "1:", ":-1", "::2", "1::2", ":2", "-2:", "0", "-1", ":99", "None")
    return body.pick(
        *[f"{x}{along(dim, index)}"] * 3,
        f"{x}.narrow({dim}, 1, 2)",
        f"{x}.chunk(2, {dim})[{body.pick(0, -1)}]",
        f"{x}.split(2, {dim})[{body.pick(0, -1)}]",
        f"{x}.transpose({dim}, -1)",
        f"{x}.unflatten({dim}, (2, -1))",
    )


@statement(3)
def view(body):
    body.assign(view_of(body, body.value()))


@statement(2)
def reshape(body):
    x = body.value()
    dim = body.random.randrange(x.ndim)
    body.assign(
        body.pick(
            f"{x}.flatten({dim}, {min(dim + 1, x.ndim - 1)})",
            f"{x}.reshape({x}.shape[0], -1)",
            f"{x}.view(-1, {x.size(-1)})",
            f"{x}.unsqueeze({dim})",
            f"{x}.unsqueeze({dim}).squeeze({dim})",
            f"{x}.flatten().view_as({x})",
            f"{x}.transpose({body.dim(x)}, {body.dim(x)}).reshape({x}.shape)",
            f"{x}.unflatten({body.dim(x)}, (-1, {body.pick(2, 3)}))",
        )
    )


@statement(2)
def permute(body):
    x = body.value(lambda x: x.ndim > 1)
    order = body.random.sample(range(x.ndim), x.ndim)
    body.assign(body.pick(f"{x}.permute({order})", f"{x}.mT", f"{x}.mT.mT", f"{x}.mT.contiguous().movedim(-1, 0)"))


@statement()
def repeat(body):
    x = body.value()
    dim, sizes = body.dim(x), [-1] * (x.ndim + 1)
    sizes[dim] = 2
    body.assign(
        body.pick(
            f"{x}.unsqueeze({dim}).expand({sizes})",
            f"{x}{along(dim, ':1')}.expand_as({x})",
            f"{x}.repeat_interleave(2, {dim})",
            f"{x}.repeat({[2 if each == dim else 1 for each in range(x.ndim)]})",
        )
    )


@statement()
def move_elements(body):
    x = body.value()
    dim = body.dim(x)
    padding = [0, 0] * (x.ndim - 1 - dim) + [body.pick(0, 1), body.pick(-1, 0, 2)]
    body.assign(
        body.pick(
            f"{x}.roll({body.pick(1, -2, 0)}, {dim})",
            f"{x}.flip({dim})",
            f"{x}.unfold({dim}, 2, {body.pick(1, 2)}){body.pick('', '.clone()')}",
            f"{x}.diagonal({body.pick(0, 1)}, {dim}, {body.dim(x)})",
            f"F.pad({x}, {padding}, value={body.pick(0.0, 0.5)})",
        )
    )


@statement()
def concatenate(body):
    x = body.value()
    y = body.value(lambda y: y.shapes == x.shapes)
    body.assign(f"torch.{body.pick('cat', 'cat', 'stack')}([{x}, {y}.cos()], {body.dim(x)})")


@statement()
def concatenate_with_nothing(body):
    x = body.value()
    dim = body.dim(x)
    empty = body.let(f"torch.cat([{x}{along(dim, ':0')}] * 2, {dim})")
    alone = body.let(f"torch.cat([{empty}, {x}], {dim})")
    body.assign(f"torch.cat([{alone}, {empty}, {x}.detach().float()], {dim})")


@statement(2)
def two_slices(body):
    """They make up the tensor, or just fail to."""
    x = body.assign(f"{body.value()} * {body.parameter(1)}")
    dim, (stop, start) = body.dim(x), body.pick((2, 2), (1, 1), (-1, -1), (2, 1), (1, 2), (2, -2))
    head, tail = f"{x}{along(dim, f':{stop}')}", f"{x}{along(dim, f'{start}:')}"
    body.assign(f"torch.cat([{tail}.sin(), -{head}], {dim})")


@statement()
def as_strided(body):
    x = body.value(lambda x: x.ndim > 1 and x.shape[-1] and x.shape[-1] > 2 and set(x.batch_dims) <= {0})
    x, width = body.let(f"{x}.clone(memory_format=torch.contiguous_format)"), x.shape[-1]
    windows = f"{x}.as_strided(({x}.shape[0], {width - 1}, 2), ({x}.stride(0), 1, 1))"
    part = f"{x}.as_strided(({x}.shape[0], 2), ({x}.stride(0), 1), 1)"
    itself, nothing = f"{x}.as_strided({x}.shape, {x}.stride())", f"{x}.as_strided((0,), (1,))"
    transposed = f"{x}.as_strided({x}.mT.shape, {x}.mT.stride())"
    for target in body.random.sample([part, itself, transposed, nothing], body.pick(0, 3, 4)):
        body.write(f"{target}.mul_(1.5)")
    body.assign(f"{body.pick(windows, part, itself, transposed)} + {nothing}.sum()")


@statement(3)
def computed_index(body):
    """An index that is made of ranges: all positions in order, or a near miss."""
    x = body.value()
    dim = body.dim(x)
    n = x.size(dim)
    positions = f"torch.arange({n})"
    index = body.pick(
        positions,
        f"{positions}.view(2, -1).reshape(-1)",
        f"{positions}.view(2, -1).t().reshape(-1)",
        f"{positions}.view(-1, 2).t().flatten()",
        f"{positions}.view(2, -1).t()",
        f"{positions}.flip(0)",
        f"({positions} + 1) % {n}",
        f"{positions} - {n}",
        f"{positions} // 2",
        f"torch.arange(1, {n})",
        f"torch.arange(0, {n}, 2)",
        f"{positions}[:1].expand({n})",
    )
    body.assign(body.pick(*[f"{x}{along(dim, index)}"] * 3, f"{x}.index_select({dim}, {index})"))


@statement()
def index_of_each_sample(body):
    x = body.value(lambda x: x.batch_dims == [0] and x.ndim > 1)
    samples = f"torch.arange({x}.shape[0])"
    samples = body.pick(samples, f"{samples}.flip(0)") if body.mixes_samples else samples
    positions = f"{x}.detach().reshape({x}.shape[0], {x}.shape[1], -1)[..., 0].argmax(1)"
    body.assign(body.pick(f"{x}[{samples}, {positions}]", f"{x}[{samples}[:, None], torch.arange({x.size(1)})]"))


@statement(2)
def gather(body):
    x = body.assign(f"{body.value()} * {body.parameter(1)}")
    dim = body.dim(x)
    index = body.let(f"{x}.argsort(dim={dim}, stable=True){body.pick('', ' // 2')}")
    body.assign(
        body.pick(
            f"{x}.gather({dim}, {index}) + {x}.sin()",
            f"{x}.cos() * {x}.gather({dim}, {index})",
            f"{x} + torch.full_like({x}, {body.pick(0, 0, 1)}).scatter_add({dim}, {index}, {x}.sin())",
        )
    )


@statement()
def gather_one(body):
    x = body.assign(f"{body.value()} * {body.parameter(1)}")
    dim = body.dim(x)
    body.assign(f"{x}.cos() * {x}.gather({dim}, {x}.argmax({dim}, keepdim=True))")


@statement()
def size_from_data(body):
    require(body.mixes_samples and "pp" not in body.mesh)
    x = body.value()
    body.assign(f"{x} + {x}[{x} > 0.1].sin().sum() / 10")
