"""Layers with weights, further inputs, and blocks."""

from dataclasses import replace

from tests.fuzz.body import require
from tests.fuzz.statements.registry import add_statements, class_source, statement


def features(body, ndim=None):
    """A value whose last dimension has a fixed size, and that size."""
    x = body.value(lambda x: x.shape[-1] and x.ndim > 1 and ndim in (None, x.ndim))
    return x, x.shape[-1]


@statement(6)
def linear(body):
    x, width = features(body)
    body.assign(
        f"{body.layer(f'nn.Linear({width}, {body.pick(width, width, 4, 5, 6)}, bias={body.chance(0.7)})')}({x})"
    )


@statement(2)
def matmul(body):
    x, width = features(body)
    weight = body.parameter(body.pick(4, 5, 6), width)
    body.assign(
        body.pick(
            f"{x} @ {weight}.T",
            f"({x} @ {weight}.T).tanh() @ {weight}",
            f"torch.einsum('...i,oi->...o', {x}, {weight}.softmax(0))",
            f"{x} @ {weight}[0]",
            f"F.linear({x}, {weight} / {weight}.norm())",
        )
    )


@statement()
def weight_as_value(body):
    body.offer(body.pick(body.parameter(body.pick(4, 5), 6), body.attribute("weight", "nn.Parameter(randn(6, 4).t())")))


@statement()
def gated_mlp(body):
    x, width = features(body)
    up = body.let(f"{body.layer(f'nn.Linear({width}, 10)')}({x}).chunk(2, -1)")
    body.assign(f"{x} + {body.layer(f'nn.Linear(5, {width})')}(F.silu({up}[0]) * {up}[1])")


@statement(2)
def norm(body):
    x, width = features(body)
    require(width > 2)
    body.assign(f"{body.layer(body.pick(f'nn.LayerNorm({width})', f'nn.RMSNorm({width}, 1e-3)'))}({x})")


@statement()
def norm_of_channels(body):
    x = body.value(lambda x: x.ndim > 2 and x.shape[1] and x.batch_dims == [0])
    kinds = [f"nn.GroupNorm({body.pick(1, 2)}, {x.shape[1]})"]
    kinds += [f"nn.BatchNorm{x.ndim - 2}d({x.shape[1]})"] * 3 * (body.mixes_samples and not body.pure)
    # torch itself crashes in GroupNorm's backward pass on a channels_last input that needs no gradient.
    body.assign(f"{body.layer(body.pick(*kinds))}({x}.contiguous())")


@statement()
def convolution(body):
    x = body.value(lambda x: x.ndim > 2 and x.shape[1] and x.batch_dims == [0])
    options = f"{x.shape[1]}, {body.pick(x.shape[1], 4)}, 3, padding=1, groups={body.pick(1, 1, 2)}"
    body.assign(f"{body.layer(f'nn.Conv{x.ndim - 2}d({options})')}({x})")


@statement(2)
def embedding(body):
    # The gradient of a table of over 1 MiB is made from gathered rows.
    count = body.pick(7, 7, 11, 22_000)
    ids = body.argument(f"torch.randint({min(count, 11)}, (samples, length)) * {max(count // 11, 1)}")
    table = body.layer(f"nn.Embedding({count}, 6, padding_idx={body.pick(None, None, 0)})")
    x = body.assign(f"{table}({ids})")
    y = body.pick(*(y for y in body.values if y.shapes == x.shapes))
    body.assign(f"({x} + {y}).tanh() @ {table}.weight.T" if count < 100 and body.chance(0.4) else f"{x} + {y}")


@statement(2)
def attention(body):
    x = body.value(lambda x: x.ndim == 3 and x.shape[-1] and x.batch_dims == [0])
    heads = body.pick(1, 2, 3)
    qkv = f"{body.layer(f'nn.Linear({x.shape[-1]}, {6 * heads})')}({x}).unflatten(-1, (3, {heads}, 2))"
    positions = f"torch.arange({x.size(1)})"
    mask = body.pick(
        "is_causal=False",
        "is_causal=True",
        f"attn_mask={positions}[:, None] >= {positions}",
        f"attn_mask={positions}[:, None] <= {positions}",
        f"attn_mask=({x}[:, None, None, :, 0] > -0.3) | ({positions} == 0)",
        f"attn_mask={x}[:, None, None, :, 0]",
    )
    mixed = body.let(f"F.scaled_dot_product_attention(*{qkv}.permute(2, 0, 3, 1, 4), {mask})")
    body.assign(f"{body.layer(f'nn.Linear({2 * heads}, {x.shape[-1]})')}({mixed}.transpose(1, 2).flatten(2))")


@statement(2)
def cross_entropy(body):
    x = body.value(lambda x: x.shape[-1] and x.batch_dims == [0] and x.ndim > 1)
    sizes = {tuple(body.evaluate(name)): name for name in ("length", "samples") if not body.nested}
    shape = [x.shape[dim] or sizes.get(tuple(each[dim] for each in x.shapes)) for dim in range(x.ndim - 1)]
    require(all(shape))
    labels = body.argument(f"torch.randint(-1, {x.shape[-1]}, ({', '.join(map(str, shape))},))")
    weights = f"weight={body.buffer(f'randn({x.shape[-1]}).abs() + 0.1')}" if body.chance(0.2) else "weight=None"
    options = body.pick("", "", ", label_smoothing=0.1", ", reduction='sum'")
    arguments = f"{x}.flatten(0, -2), {labels}.flatten(), {weights}, ignore_index=-1{options}"
    body.add("forward", f"loss = loss + F.cross_entropy({arguments})")


@statement(4)
def grouped_attention(body):
    x = body.value(lambda x: x.ndim == 3 and x.shape[-1] and x.batch_dims == [0])
    heads = body.pick(1, 2)

    def projected(count):
        layer = body.layer(f"nn.Linear({x.shape[-1]}, {2 * count})")
        return f"{layer}({x}).unflatten(-1, ({count}, 2)).transpose(1, 2)"

    spread = "[:, :, None].expand(-1, -1, 2, -1, -1)", "[:, None].expand(-1, 2, -1, -1, -1)"
    key, value = (f"{projected(heads)}{body.pick(*[spread[0]] * 4, *spread)}.flatten(1, 2)" for _ in "kv")
    mixed = body.let(f"F.scaled_dot_product_attention({projected(2 * heads)}, {key}, {value}, is_causal=True)")
    body.assign(f"{body.layer(f'nn.Linear({4 * heads}, {x.shape[-1]})')}({mixed}.transpose(1, 2).flatten(2))")


@statement(4)
def pooled_position(body):
    x = body.value(lambda x: x.ndim == 3 and x.shape[-1] and x.batch_dims == [0])
    width, hidden = x.shape[-1], x.text
    if body.chance(0.5):
        heads = (f"{body.layer(f'nn.Linear({width}, 4)')}({x}).unflatten(-1, (2, 2)).transpose(1, 2)" for _ in "qkv")
        mixed = f"F.scaled_dot_product_attention({', '.join(heads)}, is_causal={body.chance(0.3)})"
        hidden = body.let(f"{x} + {body.layer(f'nn.Linear(4, {width})')}({mixed}.transpose(1, 2).flatten(2))")
    for _ in range(body.pick(1, 2)):
        y = body.let(f"{body.layer(f'nn.Linear({width}, {width})')}({hidden})")
        tokenwise = [f"{hidden} + F.gelu({y})", f"{y} * {y}.square().mean(-1, keepdim=True).add(1).rsqrt()"]
        tokenwise += [f"F.layer_norm({y}, [{width}]) * {x}", f"{y}.softmax(-1)", f"{y}.sin() * {x}[:, :1]"]
        mixing = [f"{y}.cumsum(1)", f"{y}.softmax(1)", f"{y} - {y}.mean(1, keepdim=True)", f"{y}.roll(1, 1)"]
        hidden = body.let(body.pick(*tokenwise * 3, *mixing))
    read = body.pick("[:, 0]", "[:, -1]", "[:, 1]", "[:, :1]", "[:, -2:]", "[:, 1:3]", ".transpose(0, 1)[0]")
    body.assign(f"{hidden}{read}")


@statement()
def log_probability(body):
    x = body.value(lambda x: x.ndim > 1 and x.shape[-1] and x.ndim - 1 not in x.batch_dims)
    scores, label = body.let(f"{x}.log_softmax(-1)"), body.pick(*range(x.shape[-1]))
    index = f"torch.full_like({x}[..., :{body.pick(1, 1, 2)}], {label}, dtype=torch.long)"
    body.assign(f"{x} + {scores}.gather(-1, {index}).mean(-1, keepdim=True){body.pick('', '', f' * {scores}')}")


@statement()
def pin(body):
    x, names = body.value(), [name for name in body.mesh if name in ("tp", "x", "y")]
    spec = ["..."] * x.ndim
    spec[body.pick(*(dim for dim in range(x.ndim) if dim not in x.batch_dims))] = repr(body.pick(*names))
    body.assign(f"autopar.reshard({x}.sin(), ({', '.join(spec)},))")


def block_class(body, x, pure):
    """Defines a module of random statements that keeps the shape of `x`, and returns its name."""
    require(not body.nested and x.shape[-1] and x.ndim > 1)
    examples = [{"x": tensor.detach().requires_grad_()} for tensor in body.evaluate(x.text)]
    block = replace(body, examples=examples, nested=True, pure=pure, lines=[], values=[])
    block.assign(f"{block.layer(f'nn.Linear({x.shape[-1]}, {x.shape[-1]})')}({block.offer('x')})")
    add_statements(block, body.pick(1, 2, 3))
    last = [value for value in block.values if value.shapes == x.shapes][-1]
    name = body.name("Block")
    for definition in block.section("module"):
        body.add("module", definition)
    body.add("module", class_source(name, block, "x", [f"return x + {last}.tanh()"]))
    return name, block.section("change")


@statement(4)
def repeated_blocks(body):
    x, recomputed = body.value(), body.chance(0.3)
    name, changes = block_class(body, x, pure=recomputed)
    count = body.pick(2, 2, 3, 4)
    shared = not recomputed and body.chance(0.15)
    blocks = f"[{name}()] * {count}" if shared else f"{name}() for _ in range({count})"
    blocks, hidden = body.attribute("blocks", f"nn.ModuleList({blocks})"), body.let(x)
    call = f"checkpoint(block, {hidden}, use_reentrant=False)" if recomputed else f"block({hidden})"
    body.write(f"for block in {blocks}: {hidden} = {call}")
    body.assign(hidden)
    for change in changes:
        body.add("change", change.replace("self.", f"{blocks}[1]."))


@statement()
def checkpointed(body):
    x, width = features(body)
    layer = body.layer(f"nn.Linear({width}, {width})")
    body.assign(f"checkpoint(lambda x: {layer}(x.sin()) * 2, {x}, use_reentrant=False)")


@statement()
def control_flow(body):
    require(not body.nested)
    x, width = features(body)
    layer, flag = body.layer(f"nn.Linear({width}, {width})"), body.argument("torch.tensor(call + 1)")
    branches = f"lambda x: {layer}(x).sin(), lambda x: {layer}(x * 2).cos()"
    loop = f"lambda i, x: i < {flag}, lambda i, x: (i + 1, {layer}(x).tanh())"
    body.assign(
        body.pick(
            f"torch.cond({flag} > 1, {branches}, ({x}.clone(),))",
            f"torch.while_loop({loop}, (torch.tensor(0), {x}.clone()))[1]",
        )
    )
