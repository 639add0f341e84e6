"""Whole programs on padded batches. Many let the padding leak into their results on purpose, and must still match.

`h` keeps the shape (samples, length, 6), so that any line of a forward can be left out.
"""

import random

from autopar.frontend import padding
from tests.fuzz import outcomes, programs

TEMPLATE = """\
from tests.fuzz.prelude import *


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}
        self.double()

    def forward(self, ids, mask, labels, x):
        {forward}


def batch(samples, length, call):
    torch.manual_seed(call + {seed})
    at, kept = torch.arange(length), torch.randint({shortest}, length + 1, (samples, 1))
    {batch}
    return [ids, mask], dict(labels=labels, x=x)


def train(model, run):
    {train}


compiled = assert_matches_eager(
    Model,
    train,
    {options},
)
"""
PADDINGS = [
    *["at < kept"] * 4,
    *["at >= length - kept"] * 3,
    "(at - length // 2).abs() * 2 < kept",
    "(at < kept) & (at != 2)",
    "torch.rand(samples, length) < 0.6",
    "at < (kept if call else kept + length)",
]
UNLABELLED = [
    *["~valid"] * 4,
    "~valid | (valid.cumsum(1) < 3)",
    "~valid | (torch.rand(samples, length) < 0.6)",
    "~valid | (torch.arange(samples)[:, None] % 3 > 0)",
    "torch.rand(samples, length) < 0.5",  # some padding has a label
]
KEYS, CAUSAL = "valid[:, None, None, :]", "(at[:, None] >= at)"
MASKS = [
    *[f"{KEYS} & {CAUSAL}"] * 4,
    *[KEYS] * 3,
    f"{KEYS} & {CAUSAL} & (at[:, None] - at < 3)",
    f"{KEYS} & ((at[:, None] - at).abs() < 2)",
    f"{KEYS} & valid[:, None, :, None]",
    f"{CAUSAL} & (documents[:, None, :, None] == documents[:, None, None, :])",
    f"{KEYS} | (at[:, None] == at)",
    CAUSAL,
    # These show some padding.
    f"{KEYS}.roll(1, -1)",
    f"{KEYS} | (at == at.shape[0] - 1)",
    "(at[:, None] + 1 >= at)",
    f"~{KEYS} & {CAUSAL}",
    "(h[:, None, None, :, 0] > -0.3)",
]
FILLS = ["-torch.inf", "-torch.inf", "torch.finfo(h.dtype).min", "torch.finfo(h.dtype).min", "-3.0"]
LEAKS = [
    "h + h.mean(1, keepdim=True)",
    "h + h.amax(1, keepdim=True)",
    "h + h.cumsum(1) / 4",
    "h + h.flip(1)",
    "h + h.roll(1, 1)",
    "h + h[:, -1:]",
    "h + h.sum((0, 1)) / 50",
    "h + h.softmax(1)",
    "h + (h * ~valid[..., None]).sum(1, keepdim=True) / 4",
    "h + (h * (mask[..., None] + 0.5)).sum(1, keepdim=True) / 4",
    "h + h.gather(1, (ids % at.shape[0])[..., None].expand_as(h))",
    "h + h[rows, ids[:, 0] % at.shape[0]][:, None]",
    "h + torch.cat([h[:, 1:], h[:, :1]], 1)",
    "h + F.pad(h, (0, 0, 1, 0))[:, :-1]",
    "h + F.pad(h, (0, 0, 0, 1), value=1.0)[:, 1:]",
    "h + (h @ h.mT).tanh() @ h / 8",
    "h + h.flip(0)",
    "h + F.normalize(h, dim=1)",
]
# Zeros in place of the dead tokens would make these NaN.
UNSAFE = ["h / h.norm(dim=-1, keepdim=True)", "h.square().sum(-1, keepdim=True).log() * h", "h * h.abs().rsqrt()"]


class _Writer:
    def __init__(self, draw):
        self.draw, self.init, self.forward, self.mixes_samples = draw, [], [], False

    def pick(self, *options):
        return self.draw.choice(options)

    def chance(self, probability):
        return self.draw.random() < probability

    def layer(self, expression):
        self.init.append(f"self.layer{len(self.init)} = {expression}")
        return f"self.layer{len(self.init) - 1}"

    def linear(self, inputs=6, outputs=6):
        frozen = ".requires_grad_(False)" * self.chance(0.1)
        return self.layer(f"nn.Linear({inputs}, {outputs}, bias={self.chance(0.6)}){frozen}")

    def weight(self, *shape):
        return self.layer(f"nn.Parameter(randn({', '.join(map(str, shape))}) / 2)")

    def mlp(self):
        inner = f"{self.pick('F.gelu', 'F.silu', 'torch.tanh')}({self.linear(6, 8)}(h))"
        return f"h + {self.linear(8, 6)}({inner})"

    def tokenwise(self):
        return self.pick(
            self.mlp,
            self.mlp,
            lambda: f"{self.layer(self.pick('nn.LayerNorm(6)', 'nn.RMSNorm(6, eps=1e-3)'))}(h)",
            lambda: f"checkpoint(lambda h: {self.mlp()}, h, use_reentrant=False)",
            lambda: f"h + {self.weight(40, 6)}[: at.shape[0]]",
            lambda: "h * (at[:, None] / 3.0).double().cos() + h.flip(-1) * (at[:, None] / 3.0).double().sin()",
            lambda: f"h + {self.layer('nn.Embedding(41, 6)')}(mask.cumsum(1).long())",
            lambda: f"h * {self.linear()}(x[:, :1]).sigmoid()",
            lambda: "h * (1 + rows[:, None, None] / 8)",
            lambda: "h * mask[..., None]",
            lambda: "h.masked_fill(~valid[..., None], 0.5)",
            lambda: f"{self.linear()}(h.transpose(0, 1)).transpose(0, 1)",
            lambda: f"{self.linear()}(h.flatten(0, 1)).softmax(-1).view_as(h)",
            lambda: self.pick(*UNSAFE),
            lambda: f"F.glu({self.linear(6, 12)}(h))",
            lambda: "torch.view_as_real(torch.view_as_complex(h.unflatten(-1, (3, 2)).contiguous()) * 1j).flatten(2)",
            lambda: f"h + {self.linear()}((h * mask[..., None]).sum(1) / (1 + mask.sum(1, keepdim=True)))[:, None]",
        )()

    def attention(self, source="h", mask=None):
        heads, mask, fill = self.pick(1, 2), mask or self.pick(*MASKS), self.pick(*FILLS)
        q = f"{self.linear(6, 4)}(h).unflatten(-1, (2, 2)).transpose(1, 2)"
        k, v = (f"{self.linear(6, 2 * heads)}({source}).unflatten(-1, ({heads}, 2)).transpose(1, 2)" for _ in "kv")
        bias, scores = f"torch.where({mask}, h.new_zeros(()), {fill})", f"({q} @ {k}.mT / 2)"
        fused = f"F.scaled_dot_product_attention({q}, {k}, {v}, enable_gqa=True"
        finite = "torch.finfo(h.dtype).min"
        mixed = self.pick(
            *[f"{fused}, attn_mask={mask})"] * 5,
            f"{fused}, attn_mask={bias.replace(finite, '-torch.inf')})",
            f"{fused}, is_causal={source == 'h' and self.chance(0.7)})",
            f"{fused}, attn_mask={bias.replace(finite, '-torch.inf')} + {self.weight(2, 1, 1)})",
            f"({scores} + {bias.replace('-torch.inf', finite)}).softmax(-1) @ {v}",
            f"{scores}.masked_fill(~({mask}), {finite}).softmax(-1) @ {v}",
            f"({scores}.tanh() + (1 - ({mask}).double()) * {finite}).softmax(-1) @ {v}",
            # A second mask, which the host cannot know, may leave a row nothing but padding.
            f"({scores} + {bias}).masked_fill({scores} > 0.2, {finite}).softmax(-1) @ {v}",
            f"({scores} * ({mask})) @ {v} / 4",
        )
        return f"h + {self.linear(4, 6)}(({mixed}).transpose(1, 2).flatten(2))"

    def crossed(self):
        """To another sequence, shorter by one, with padding of its own."""
        self.forward.append(f"memory = {self.linear()}({self.linear()}(x[:, 1:]).tanh())")
        return self.attention("memory", "valid.flip(0)[:, None, None, 1:]" if self.chance(0.2) else f"{KEYS}[..., :-1]")

    def leak(self):
        found = self.pick(
            *[lambda: self.pick(*LEAKS)] * 6,
            lambda: f"h + {self.layer('nn.Conv1d(6, 6, 3, padding=1)')}(h.mT).mT",
            lambda: f"h + {self.layer('nn.Conv1d(6, 6, 3, padding=1)')}((h * mask[..., None]).mT).mT",
            lambda: f"{self.layer('nn.BatchNorm1d(6)')}(h.flatten(0, 1)).view_as(h)",
        )()
        self.mixes_samples |= "flip(0)" in found or "(0, 1)" in found
        return found

    def loss(self):
        logits = f"{self.linear(6, 16)}(h)"
        each = f"F.cross_entropy({logits}.mT, labels.clamp(min=0), reduction='none')"
        pooled = self.pick(
            "h[:, 0]",
            "h[rows, (at * valid).argmax(1)]",
            "(h * mask[..., None]).sum(1) / (1 + mask.sum(1, keepdim=True))",
            "h.masked_fill(~valid[..., None], -9.0).amax(1)",
            f"({self.linear(6, 1)}(h).masked_fill(~valid[..., None], torch.finfo(h.dtype).min).softmax(1) * h).sum(1)",
            "h.mean(1)",
        )
        return self.pick(
            *[f"F.cross_entropy({logits}.flatten(0, 1), labels.flatten())"] * 3,
            *[f"F.cross_entropy({logits}[:, :-1].flatten(0, 1), labels[:, 1:].flatten())"] * 2,
            f"F.cross_entropy({logits}.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())",
            f"F.cross_entropy({logits}.mT, labels, label_smoothing=0.1)",
            f"({each} * (labels >= 0)).sum() / (labels >= 0).sum()",
            f"({each} * mask).mean()",
            f"F.logsigmoid(({each} * mask).sum(1) / 9).mean()",
            f"({self.pick(*UNSAFE)} * mask[..., None]).sin().sum() / 9",
            f"(({self.pick(*UNSAFE).replace('h', 'h[:, 1:]')}) * mask[:, 1:, None]).sum() / 9",
            *[f"{self.linear(6, 2)}({pooled}).sin().mean()"] * 4,
            f"({each} * (mask + 0.01)).mean()",
            "(F.mse_loss(h, x, reduction='none').sum(-1) * mask).sum() / 99",
            "torch.where(valid, F.logsigmoid(h).sum(-1), 0).mean()",
        )


def run(seed):
    """Its outcome, and whether it matched with some tokens skipped."""
    packed = []
    padding._SKIPPERS.clear()
    outcome = outcomes.run(generate(seed), lambda: packed.extend(x._packed for x in padding._SKIPPERS.values()))
    return outcome, any(any(forms.values()) for forms in packed)


def generate(seed):
    write = _Writer(random.Random(seed))
    pick, chance, lines = write.pick, write.chance, write.forward
    lines += [
        "valid, rows, at = mask > 0, torch.arange(ids.shape[0]), torch.arange(ids.shape[1])",
        "documents, outputs = (ids < 3).cumsum(1), {}",
        f"h = {pick(lambda: write.layer('nn.Embedding(11, 6)') + '(ids)', lambda: write.linear() + '(x)')()}",
    ]
    blocks = [write.mlp, write.attention, *(pick(write.tokenwise, write.tokenwise, write.attention) for _ in range(2))]
    blocks += [write.leak] * chance(0.4) + [write.crossed] * chance(0.15)
    write.draw.shuffle(blocks)
    for block in (*blocks, write.mlp):
        lines.append(f"h = {block()}")
        if chance(0.03):
            lines.append(f"outputs['h{len(lines)}'] = {pick('h', 'h[:, -1]', 'h * mask[..., None]')}")
        elif chance(0.02):
            write.mixes_samples = True
            lines.append(f"{write.layer('nn.Buffer(randn(6))')}.add_(h.detach().mean((0, 1)))")
    lines.append(f"loss = {write.loss()}")
    lines += [f"loss = loss + {pick('h.square().mean() / 9', 'h[:, -1].sum() / 9', write.loss())}"] * chance(0.15)
    lines.append("return dict(loss=loss, **outputs)")
    batch = [
        f"valid = {pick(*PADDINGS)}",
        f"ids, x = torch.randint(11, valid.shape), randn(samples, length, 6){'.requires_grad_()' * chance(0.2)}",
        f"mask = valid{pick('', '.long()', '.long()', '.double()')}",
        f"labels = torch.randint(16, valid.shape).masked_fill({pick(*UNLABELLED)}, -100)",
    ]
    sizes = [(pick(1, 2, 3, 4, 5, 7, 8, 8), pick(5, 7, 8, 12))] * 2
    sizes += [(pick(3, 5, 8), pick(7, 9, 12)) for _ in range(2 * chance(0.1))]
    kind = pick(*["step"] * 6, "step_with_output", "backward", "evaluate")
    train = [f"run.{kind}(*batch({samples}, {length}, call={call}))" for call, (samples, length) in enumerate(sizes)]
    return TEMPLATE.format(
        init="\n        ".join(write.init),
        forward="\n        ".join(lines),
        seed=seed,
        shortest=pick(0, 1, 2, 2),
        batch="\n    ".join(batch),
        train="\n    ".join(train),
        options=",\n    ".join(_options(write, pick(*(mesh for mesh in programs.MESHES if "cp" not in mesh)))),
    )


def _options(write, mesh):
    pick, chance, fields = write.pick, write.chance, {"skip_padding": True}
    if chance(0.3) and any(name.startswith("dp") for name in mesh):
        fields["zero"] = pick(1, 3)
    if chance(0.5) and not write.mixes_samples:
        fields["microbatches"] = pick(2, 2, 3)
    if "pp" in mesh and chance(0.4):
        fields["schedule"] = pick("1f1b", "zb-h1", "vpp", "zb-v")
    if chance(0.4):
        fields["recompute"] = pick(True, ".ops")
    if chance(0.15):
        fields["backend"] = "inductor"
    if chance(0.15) and not write.mixes_samples and "ep" not in mesh:
        fields["inputs"] = pick("local", "per_rank")
    options = [f"autopar.FakeMesh({', '.join(f'{name}={size}' for name, size in mesh.items())})"]
    options += [f"{name}={value!r}" for name, value in fields.items()]
    if axes := [name for name in mesh if name in ("tp", "x")]:
        matrices = [line.split(" = ")[0].removeprefix("self.") for line in write.init if "nn.Linear" in line]
        pins = {f"{name}.weight": pick((axes[0], None), (None, axes[0])) for name in matrices if chance(0.3)}
        options += [f"shardings={pins}"] * bool(pins)
    return options
