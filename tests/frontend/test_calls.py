"""The compiled model's calls on a fake mesh: changing shapes, accumulation, outputs and changes to the model."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh
from tests.reference import assert_close, prepared
from tests.script import Language, assert_alike, batch, compiled, language, sgd, step_both, train_both


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear = function, prepared(nn.Linear(3, 3))

    def forward(self, x, other=None):
        return self.function(self.linear(x), other)


def both(function, mesh=None, **options):
    return compiled(Function(function), mesh or FakeMesh(dp=2), **options), Function(function)


def floats(*shape):
    return torch.randn(*shape, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def test_new_lengths_and_a_short_batch_keep_the_plan_and_the_gradients():
    model, reference = compiled(language(), FakeMesh(pp=2, dp=2, tp=2), zero=1, microbatches=2), language()
    plan = model.prepare(*batch(6, 9))
    for length in range(30, 0, -1):
        step_both(model, reference, *batch(6 if length % 7 else 3, length))
    assert_alike(model, reference)
    assert model.compiles == 3 and model.plan is plan


@pytest.mark.parametrize(
    "function",
    [
        lambda y, _: y.sum() if y.shape[1] % 2 else y.square().sum(),
        lambda y, _: F.pad(y, (0, 0, 0, -y.shape[1] % 4)).unflatten(1, (-1, 4)).amax(2).sum(),
        lambda y, _: y[:, 1:].softmax(1).square().mean() + y[:, :4].sum(),
        lambda y, _: sum(y[:, index].sum() * index for index in range(y.shape[1])),
        lambda y, _: y.sum() * {3: 1, 4: 2}.get(y.shape[1], 3),
        lambda y, _: y.sum() * (2 if y.shape[0] == y.shape[1] else 3),
    ],
    ids=["parity", "padding", "slices", "a loop", "a size as a key", "equal sizes"],
)
def test_a_program_serves_only_the_sizes_that_it_holds_for(function):
    models = both(function)
    for length in (4, 6, 7, 2, 8, 3):
        step_both(*models, floats(4, length))
    assert_alike(*models)


def test_sizes_that_moved_together_may_part_and_broadcast():
    models = both(lambda y, other: (y @ other.transpose(1, 2)).sin().sum())
    for rows, first, second in [(4, 3, 3), (4, 5, 5), (4, 5, 6), (1, 5, 6), (4, 9, 2)]:
        step_both(*models, floats(4, first), floats(rows, second))
    assert_alike(*models)
    assert models[0].compiles == 4


def test_loss_scale_gives_the_mean_over_several_steps_in_full_precision():
    model, reference = compiled(language(), FakeMesh(dp=2)), language()
    ids, labels = batch(12)
    for part in zip(ids.chunk(3), labels.chunk(3)):
        share = int((part[1] >= 0).sum()) / int((labels >= 0).sum())
        assert_close(model.step(*part, loss_scale=share), reference(*part).detach(), "unscaled loss", 1e-12)
    reference(ids, labels).backward()
    assert_alike(model, reference, 1e-13)
    with pytest.raises(autopar.Error, match="loss_scale"):
        model.step(ids, labels, loss_scale="half")


@pytest.mark.parametrize(
    ("function", "compiles"),
    [(lambda y, n: y.sum() / n, 2), (lambda y, n: y.sum() * (n if n > 4 else 0), 4)],
)
def test_a_changing_number_needs_a_program_only_if_the_model_looks_at_it(function, compiles):
    models = both(function)
    for number in (3, 5, 7, 9):
        step_both(*models, floats(4), number)
    assert_alike(*models)
    assert models[0].compiles == compiles


def test_train_evaluate_and_predict_are_traced_once_each():
    def loss_fn(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    metrics = {"right": lambda logits, labels: (logits.argmax(-1) == labels).sum(), "top": lambda x, _: x.max()}
    model = compiled(language(), FakeMesh(pp=2, dp=2), loss_fn=loss_fn, metrics=metrics, microbatches=2)
    reference = language()
    optimizers = sgd(model, reference)
    for seed in range(2):
        (ids, labels), shares = batch(8, seed=seed), []
        logits = reference(ids)
        expected = loss_fn(logits, labels)
        expected.backward()
        for call in (model.step, model.evaluate):
            loss, output = call(ids, target=labels, losses=shares, return_output=True)
            assert len(shares) == 2
            found = [loss, sum(shares), output, model.metrics]
            wanted = [expected, expected, logits, {name: f(logits, labels) for name, f in metrics.items()}]
            torch.testing.assert_close(found, wanted)
        with torch.inference_mode():
            torch.testing.assert_close(model(ids), logits)
        assert_alike(model, reference)
        for optimizer in optimizers:
            optimizer.step()
    assert model.compiles == 3


def test_arguments_may_be_spelled_by_position_or_by_name():
    class Named(Language):
        def forward(self, ids, unused=None, target=None):
            return super().forward(ids, target)

    model, (ids, labels) = compiled(Named(), FakeMesh(dp=2)), batch()
    expected = model.module(ids, None, labels).detach()
    for loss in (model.step(ids, None, labels), model.step(target=labels, ids=ids), model(ids, target=labels)):
        assert_close(loss.detach(), expected, "loss", 1e-6)
    with pytest.raises(autopar.Error, match="both by position and by name"):
        model.step(ids, ids=ids)
    with pytest.raises(autopar.Error, match="loss_fn"):
        compiled(language(), FakeMesh(dp=2)).step(ids, target=labels)


def test_results_share_no_memory_with_the_model_or_the_next_call():
    class Showing(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum(), "x": x, "weight": self.weight}

    model, x = (
        compiled(Showing(3, 3).double(), FakeMesh(1), metrics={"bias": lambda out, _: out["weight"][0]}),
        floats(4),
    )
    before = [x.clone(), model.weight.detach().clone()]
    loss, output = model.step(x, return_output=True)
    kept = loss.clone()
    with torch.no_grad():
        for tensor in (*output.values(), *model.metrics.values(), *model(x).values()):
            tensor.zero_()
    model.step(x + 1)
    torch.testing.assert_close([x, model.weight, loss], [*before, kept], rtol=0, atol=0)


def test_an_input_may_be_overwritten_between_forward_and_backward():
    model, reference = both(lambda y, _: y.square().sum())
    loss = model(x := floats(4))
    x.zero_()
    loss.backward()
    reference(floats(4)).backward()
    assert_alike(model, reference)


def test_hooks_on_parameters_see_the_whole_gradient():
    torch.manual_seed(0)
    with autopar.deferred_init():
        original = Language().double()
    torch.manual_seed(0)
    reference = Language().double()
    for each in (original, reference):
        each.head.weight.register_hook(torch.tanh)
    (early,) = sgd(original)
    model = compiled(original, FakeMesh(dp=2), microbatches=2)
    train_both(model, reference, sgd(model, reference))
    with pytest.raises(autopar.Error, match="after compile"):
        early.step()


def test_an_optimizer_from_before_compile_trains_on_a_fake_mesh():
    original, reference = language(), language()
    optimizers = sgd(original, reference)
    train_both(compiled(original, FakeMesh(pp=2)), reference, optimizers)


def test_a_module_replaced_after_compile_is_refused():
    model = compiled(language(), FakeMesh(dp=2))
    model.step(*batch())
    model.head = nn.Linear(6, 13).double()
    with pytest.raises(autopar.Error, match="'head' was added, replaced"):
        model.step(*batch())


def test_prepare_on_meta_allocates_nothing():
    with autopar.deferred_init():
        original = nn.Sequential(nn.Linear(1 << 20, 1 << 20), nn.Linear(1 << 20, 1 << 20))  # 8 TiB
    model = compiled(original, FakeMesh(dp=4, pp=2), loss_fn=lambda output, _: output.sum())
    x = torch.empty(1 << 20, 1 << 20, device="meta")
    assert model.prepare(x).mesh.size() == 8
    assert sum(parameter.numel() for parameter in model.parameters()) > 1 << 41
    with pytest.raises(autopar.Error, match="meta tensor"):
        model.step(x)


@pytest.mark.parametrize("name", ["frequencies", "head.weight"])
def test_a_deferred_tensor_has_its_value_as_soon_as_it_is_read(name):
    torch.manual_seed(0)
    with autopar.deferred_init():
        original = Language()
    model = compiled(original, FakeMesh(tp=2))
    torch.manual_seed(0)
    read = operator.attrgetter(name)
    torch.testing.assert_close(read(model), read(Language()), rtol=0, atol=0)
    assert type(model.head.weight) is nn.Parameter and type(model.frequencies) is torch.Tensor


def test_a_deferred_model_does_not_run_after_its_load_failed(tmp_path):
    autopar.save(tmp_path, language())
    with autopar.deferred_init():
        original = Language().double()
    model = compiled(original, FakeMesh(dp=2))
    autopar.load(tmp_path, model)
    for file in tmp_path.glob("*.distcp"):
        file.unlink()
    for _ in range(2):
        with pytest.raises(autopar.Error, match="Cannot load"):
            model.step(*batch())
