"""Attention under masks made of positions and per-token vectors, and under masks that only look like those."""

from tests.fuzz.statements.registry import statement


@statement(2)
def masked_attention(body):
    x = body.value(lambda x: x.ndim == 3 and x.shape[-1] and x.batch_dims == [0])
    key, query = f"torch.arange({x.size(1)})", f"torch.arange({x.size(1)})[:, None]"
    # Not from `x`: rounding could tip a comparison of floats one way here and the other way in eager mode.
    sizes = {tuple(body.evaluate(name)): name for name in ("length", "samples") if not body.nested}
    shape = [x.shape[dim] or sizes.get(tuple(each[dim] for each in x.shapes)) for dim in (0, 1)]
    ids = body.argument(f"torch.randint(3, ({shape[0]}, {shape[1]}))") if all(shape) and sizes else f"({key}[None] % 3)"
    ids = body.pick(ids, f"({ids} == 0).cumsum(1)")
    of_keys, of_queries = f"{ids}[:, None, None, :]", f"{ids}[:, None, :, None]"

    def term():
        relation, shift = body.pick("<=", "<=", "<", ">=", ">", "==", "!="), body.pick(0, 0, 1, -2)
        return body.pick(
            f"({key} <= {query})",
            f"({key} {relation} {query} + {shift})",
            f"(({query} - {key}).abs() {relation} 2)",
            f"({query} + {key} >= {shift}).{body.pick('tril', 'triu')}({shift})",
            f"({of_keys} {relation} {of_queries})",
            f"({of_queries} == {of_keys})",
            f"({body.pick(of_keys, of_queries)} > 0)",
        )

    mask = term()
    for _ in range(body.pick(0, 1, 1, 2)):
        mask = f"{body.pick('', '', '', '~')}({mask} {body.pick('&', '&', '&', '|')} {term()})"
    if body.chance(0.2):
        mask = f"torch.where({mask}, {x}.new_zeros(()), {body.pick('-torch.inf', '-torch.inf', '-2.0')})"
    qkv = f"{body.layer(f'nn.Linear({x.shape[-1]}, 12)')}({x}).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)"
    mixed = body.let(f"F.scaled_dot_product_attention(*{qkv}, attn_mask={mask})")
    body.assign(f"{body.layer(f'nn.Linear(4, {x.shape[-1]})')}({mixed}.transpose(1, 2).flatten(2))")
