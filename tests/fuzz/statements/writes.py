"""Writes in place: to values, through views, and to inputs and buffers."""

from tests.fuzz.statements.registry import along, statement
from tests.fuzz.statements.views import view_of


def overwrite(body, target):
    body.write(
        body.pick(
            f"{target} /= 4",
            f"{target} += 0.5",
            f"{target}.mul_({body.parameter(1)}.detach())",
            f"{target}.add_({body.parameter(1)})",
            f"{target}.clamp_(-0.7, 0.9)",
            f"{target}.copy_({target}.detach().cos())",
            f"{target}.masked_fill_({target} > 0.3, -1.0)",
            f"{target}.{body.pick('zero_()', 'fill_(0.25)', 'neg_()', 'tanh_()')}",
        )
    )


def any_value(body):
    """Early values are the likeliest to have views, or to be the caller's."""
    return body.pick(body.value(), body.pick(*body.values), body.values[0])


@statement(2)
def write(body):
    overwrite(body, any_value(body))


@statement(3)
def write_through_view(body):
    overwrite(body, body.assign(view_of(body, any_value(body))))


@statement(4)
def write_to_copy_or_alias(body):
    """Whether the write reaches `x` depends on its strides, or on the op."""
    x = any_value(body)
    result = body.pick(
        *[f"{x}.contiguous()"] * 3,
        f"{x}.reshape({x}.shape[0], -1)",
        f"{x}.flatten(-2)",
        f"{x}.mT.contiguous()",
        f"{x}.contiguous(memory_format=torch.channels_last)",
        f"{x}.clone()",
        f"{x}.double()",
        f"{x}.to(torch.float64, copy=True)",
        f"{x} * 1",
        f"torch.cat([{x}])",
        f"{x}.unfold({body.dim(x)}, 2, 1).clone()",
        f"{x}[..., None].expand(*{x}.shape, 2).clone()",
    )
    result = body.assign(result)
    overwrite(body, body.pick(result, result, body.let(view_of(body, result))))


@statement(2)
def assign_to_part(body):
    x = body.pick(any_value(body), body.assign(f"{body.value()}.clone()"))
    y, dim = body.value(lambda y: y.shapes == x.shapes), body.dim(x)
    index = along(dim, body.pick(":", "0", "1:", "::2", ":99", "[1, 0]", "torch.arange(2)"))
    source = body.pick("0.5", f"{y}{index}.sin()", f"{y}{index}.detach().float()", f"{body.parameter(1, 1)}.sin()")
    body.write(f"{x}{index} {body.pick('=', '=', '+=')} {source}")


@statement()
def fill_new_tensor(body):
    x = body.value()
    y, dim = body.let(body.pick(f"torch.empty_like({x})", f"{x}.new_zeros({x}.shape)")), body.dim(x)
    body.write(f"{y}{along(dim, ':1')} = {x}{along(dim, '-1:')}")
    body.write(f"{y}{along(dim, '1:')} = {x}{along(dim, ':-1')}")
    body.assign(y)


@statement(2)
def running_statistic(body):
    x = body.value(lambda x: x.shape[-1])
    buffer = body.buffer(body.pick(f"randn({x.shape[-1]})", f"randn({2 * x.shape[-1]})[::2]"))
    mean = f"{x}.detach().reshape(-1, {x.shape[-1]}).mean(0)"
    body.assign(f"{x} * {buffer}.clone()")
    body.write(
        body.pick(
            f"{buffer}.mul_(0.9).add_({mean}, alpha=0.1)",
            f"{buffer} = 0.9 * {buffer} + 0.1 * {mean}",
            f"{buffer}[1:] = {mean}[1:]",
            f"{buffer}.data.copy_({mean})",
            f"if self.training: {buffer}.lerp_({mean}, 0.5)",
        )
    )
    if body.mixes_samples:
        body.assign(f"{x} - {buffer}")


@statement()
def counter(body):
    count = body.buffer("torch.tensor(1)")
    body.write(f"{count} += 1")
    body.assign(f"{body.value()} / {count}.clone()")


@statement()
def buffer_as_value(body):
    buffer = body.buffer(body.pick("randn(4, 6)", "randn(6, 4).t()"))
    body.add("change", f"{buffer}.mul_(0.5)")
    body.offer(buffer)
    body.pick(write, write_through_view, write_to_copy_or_alias, lambda body: None)(body)
