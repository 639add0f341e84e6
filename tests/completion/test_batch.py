"""Models whose samples do not interact, though the shapes or the strides suggest it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh
from tests.reference import assert_trains_alike, prepared
from tests.rules.test_arithmetic import Model, randn


def scored(m, x, labels, table=None):
    return F.cross_entropy(m.f(x).tanh() @ F.normalize(m.table if table is None else table).T, labels)


@pytest.mark.parametrize("search", ["none", "exact"])
@pytest.mark.parametrize("kind", ["buffer", "parameter", "argument"])
def test_a_table_as_long_as_the_batch(kind, search):
    model, table = Model(scored, f=nn.Linear(3, 5)), randn(4, 5)
    if kind != "argument":
        model.table = nn.Parameter(table) if kind == "parameter" else nn.Buffer(table)
    args = (randn(4, 3), torch.tensor([3, 0, 0, 1]), *[table] * (kind == "argument"))
    assert_trains_alike(model, FakeMesh(dp=2), args, steps=1, microbatches=2, search=search)


def test_a_table_that_comes_first():
    model = Model(lambda m, table, x: (m.f(x) @ table.T).logsumexp(1).mean(), f=nn.Linear(3, 5))
    assert_trains_alike(model, FakeMesh(dp=2), (randn(4, 5), randn(4, 3)), steps=1, microbatches=2)


def test_a_table_and_a_batch_whose_size_changes():
    model, table = Model(lambda m, x, table: torch.cdist(m.f(x), table).amin(1).mean(), f=nn.Linear(3, 5)), randn(4, 5)
    compiled = assert_trains_alike(model, FakeMesh(dp=2), (randn(4, 3), table), steps=1, microbatches=2)
    weight, bias = (compiled.get_parameter(f"f.{name}").detach() for name in ("weight", "bias"))
    for x in (randn(6, 3), randn(7, 3), randn(4, 3)):
        expected = torch.cdist(F.linear(x, weight, bias), table).amin(1).mean()
        torch.testing.assert_close(compiled.step(x, table).item(), expected.item())


def test_local_inputs_must_say_whether_a_table_is_shared():
    args, options = (randn(4, 3), torch.tensor([3, 0, 0, 1]), randn(4, 5)), {"inputs": "local", "steps": 1}
    with pytest.raises(autopar.Error, match=r"test_batch.py:\d+.*batch_dims=\{'arg2': None\}"):
        assert_trains_alike(Model(scored, f=nn.Linear(3, 5)), FakeMesh(dp=2), args, **options)
    assert_trains_alike(Model(scored, f=nn.Linear(3, 5)), FakeMesh(dp=2), args, batch_dims={"arg2": None}, **options)
    # If each rank brings its own rows of the table, a label no longer says which row it means.
    with pytest.raises(autopar.Error, match="picks samples by their position"):
        assert_trains_alike(Model(scored, f=nn.Linear(3, 5)), FakeMesh(dp=2), args, batch_dims={"arg2": 0}, **options)


def test_swin_pools_each_sample_apart():
    from transformers import SwinConfig, SwinForImageClassification

    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}
    model = prepared(SwinForImageClassification(SwinConfig(drop_path_rate=0.0, num_labels=3, **sizes)))
    batch = {"pixel_values": randn(4, 3, 8, 8), "labels": torch.tensor([0, 1, 2, 1])}
    assert_trains_alike(model, FakeMesh(dp=2), kwargs=batch, steps=1, microbatches=2, tolerance=1e-6)
