"""Random small networks, on random meshes with random pins, train as on one device."""

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import autopar
from tests.reference import assert_trains_alike

# From an earlier value [rows, 4, 6], another, and a weight [4, 6] to a value of the first shape.
LAYERS = {
    "product": lambda x, y, w: x @ w.t() @ w / 4,
    "gate": lambda x, y, w: F.silu(x + w) * y,
    "attention": lambda x, y, w: (
        F.scaled_dot_product_attention(*(z.unflatten(2, (3, 2)).transpose(1, 2) for z in (x * w, y, x)))
        .transpose(1, 2)
        .flatten(2)
    ),
    "convolution": lambda x, y, w: F.conv1d(x, w.view(4, 2, 3), w[:, 0], padding=1, groups=2),
    "layer norm": lambda x, y, w: F.layer_norm(x, (6,), w[0], w[1]),
    "group norm": lambda x, y, w: F.group_norm(x, 2, w[:, 0], w[:, 1]),
    "batch norm": lambda x, y, w: F.batch_norm(x, None, None, w[:, 0], w[:, 1], training=True),
    "softmax": lambda x, y, w: (x * w).softmax(1) + y,
    "spread": lambda x, y, w: x * (y * w).std((1, 2), keepdim=True) + x.logsumexp(2, keepdim=True),
    "sum, then square": lambda x, y, w: x + ((y * w).sum(2, keepdim=True) / 6 + 3).square() / 9,
    "over the batch": lambda x, y, w: x - (y * w).amax(0),
    "halves": lambda x, y, w: torch.cat([(x * w).chunk(2, 2)[1], y.chunk(2, 2)[0]], 2),
    "regroup": lambda x, y, w: (x * w).transpose(1, 2).reshape(x.shape),
    "roll": lambda x, y, w: x.roll(1, 2).flip(1) * w.tril(),
    "sort": lambda x, y, w: y.gather(2, (x + w).argsort(2)) * w.cumsum(0),
    "pool": lambda x, y, w: F.interpolate(F.avg_pool1d(x * w, 2), scale_factor=2.0),
}
MESHES = [{"dp": 3}, {"tp": 3}, {"dp": 2, "tp": 2}, {"x": 2, "y": 3}, {"pp": 2, "tp": 2}, {"pp": 2, "dp": 2}]


class Layer(nn.Module):
    def __init__(self, name, other):
        super().__init__()
        self.name, self.other, self.weight = name, other, nn.Parameter(torch.randn(4, 6, dtype=torch.float64) / 2)

    def forward(self, values):
        return LAYERS[self.name](values[-1], values[self.other % len(values)], self.weight)


class Network(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer(*layer) for layer in layers)

    def forward(self, x):
        values = [x]
        for layer in self.layers:
            values.append(layer(values))
        return values[-1].sin().mean()


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_random_graphs(data):
    layers = data.draw(st.lists(st.tuples(st.sampled_from(list(LAYERS)), st.integers(0, 3)), min_size=2, max_size=5))
    sizes, rows = data.draw(st.sampled_from(MESHES)), data.draw(st.sampled_from([5, 2, 7, 1]))
    names = [name for name in sizes if name not in ("dp", "pp")]
    specs = [None, *(pair for pair in [(a, b) for a in (*names, None) for b in (*names, None)] if pair[0] != pair[1])]
    pins = {f"layers.{index}.weight": data.draw(st.sampled_from(specs)) for index in range(len(layers))}
    options = {"zero": data.draw(st.integers(0, 3)), "shardings": {name: spec for name, spec in pins.items() if spec}}
    if not {name for name, _ in layers} & {"batch norm", "over the batch"}:
        options["microbatches"] = data.draw(st.sampled_from([2, 1, 3]))
    torch.manual_seed(0)
    x = torch.randn(rows, 4, 6, dtype=torch.float64)
    model = assert_trains_alike(Network(layers), autopar.FakeMesh(**sizes), (x,), steps=1, tolerance=1e-8, **options)
    assert model.plan.fallbacks == []
