"""Faults of training scripts, on two real ranks: parameters, optimizers, modes and models without memory."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import autopar
from autopar import ProcessMesh
from tests.reference import assert_close, prepared, whole
from tests.script import Language, Launch, assert_alike, batch, compiled, language, sgd, step_both, train_both

on_two_ranks = Launch(2)


def layouts():
    return [(ProcessMesh(pp=2), {}), (ProcessMesh(dp=2), {"zero": 3}), (ProcessMesh(tp=2), {})]


@on_two_ranks
def an_optimizer_made_after_compile_or_after_a_forward_trains():
    for late in (False, True):
        model, reference = compiled(language(), ProcessMesh(dp=2), zero=3), language()
        if late:
            with torch.inference_mode():
                assert_close(model(batch()[0]), reference(batch()[0]), "logits", 1e-9)
        train_both(model, reference, sgd(model, reference))


@on_two_ranks
def what_compile_replaced_fails_loudly():
    original = language()
    (early,) = sgd(original)
    model = compiled(original, ProcessMesh(dp=2))
    model.step(*batch())
    for stale in (early.step, early.zero_grad):
        with pytest.raises(autopar.Error, match="after compile"):
            stale()
    for stale in (original, original.forward):
        with pytest.raises(autopar.Error, match="taken it over"):
            stale(*batch())
    with pytest.raises(autopar.Error, match="compiled already"):
        compiled(original, ProcessMesh(dp=2))


@on_two_ranks
def no_form_of_adamw_skips_a_stage():
    model, reference = compiled(language(), ProcessMesh(pp=2)), language()
    for form in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, **form) for each in (model, reference)]
        train_both(model, reference, optimizers, tolerance=1e-7)
    assert model.spare.weight.grad is None


@on_two_ranks
def groups_schedules_and_clipping_are_right():
    for mesh, options in layouts():
        models = compiled(language(), mesh, **options), language()
        groups = [[{"params": m.head.parameters(), "lr": 0.3}, {"params": m.blocks.parameters()}] for m in models]
        optimizers = [torch.optim.SGD(each, lr=0.1) for each in groups]
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
        for step in range(3):
            step_both(*models, *batch(seed=step))
            assert_close(*(nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in models), "norm", 1e-9)
            for each in (*optimizers, *schedulers):
                each.step()
            assert_alike(*models)


@on_two_ranks
def optimizers_that_are_not_elementwise_are_right():
    def build():
        torch.manual_seed(0)
        return prepared(nn.Sequential(nn.Linear(10, 7, bias=False), nn.Tanh(), nn.Linear(7, 10, bias=False)))

    x = torch.randn(4, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    for mesh, options in layouts()[:2]:
        model, reference = compiled(build(), mesh, loss_fn=nn.functional.mse_loss, **options), build()
        for kind in (torch.optim.Adafactor, torch.optim.Muon):
            optimizers = [kind(each.parameters(), lr=0.1) for each in (model, reference)]
            for _ in range(3):
                model.step(x, target=x)
                nn.functional.mse_loss(reference(x), x).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                assert_alike(model, reference, 1e-6)


@on_two_ranks
def no_mode_is_frozen_into_the_graph():
    models = model, reference = (
        compiled(language(dropout=1.0).float(), ProcessMesh(pp=2)),
        language(dropout=1.0).float(),
    )
    for _ in range(2):
        counted = model.compiles
        for training, gain, frozen in [
            (True, 1.0, False),
            (False, 1.0, False),
            (False, 0.5, False),
            (False, 0.5, True),
        ]:
            for each in models:
                each.train(training).zero_grad()
                each.blocks[1].gain = gain
                each.embed.requires_grad_(not frozen)
            step_both(*models, *batch(), tolerance=1e-5)
            assert_alike(*models, 1e-5)
        with torch.no_grad():
            assert_close(model(batch()[0]), reference(batch()[0]), "logits", 1e-5)
            with torch.autocast("cpu", torch.bfloat16):
                assert_close(model(batch()[0]), reference(batch()[0]), "logits under autocast", 2e-2)
    assert model.compiles == counted


@on_two_ranks
def ranks_that_start_apart_take_rank_0s_weights():
    def build(seed):
        model = language(seed)
        model.frequencies.normal_()
        model.blocks[0].gain = torch.rand(6, dtype=torch.float64)
        return model

    model, reference = (
        autopar.compile(build(dist.get_rank()), init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))),
        build(0),
    )
    train_both(model, reference, sgd(model, reference))


@on_two_ranks
def rank_0s_seed_gives_the_masks_of_any_mesh():
    losses = []
    for mesh in (autopar.FakeMesh(1), ProcessMesh(dp=2), ProcessMesh(tp=2)):
        model = compiled(language(dropout=0.5), mesh)
        torch.manual_seed(dist.get_rank() if isinstance(mesh, ProcessMesh) else 0)
        losses.append(torch.stack([model.step(*batch()) for _ in range(3)]))
        assert_close(losses[-1], losses[0], "losses", 1e-9)
    assert len(set(losses[0].tolist())) == 3


@on_two_ranks
def an_overflow_on_one_shard_skips_the_update_everywhere():
    for mesh, options in layouts():
        model, reference = compiled(language(), mesh, **options), language()
        optimizers, scaler = sgd(model, reference), torch.amp.GradScaler("cpu", init_scale=256.0)
        for overflow in (True, False):
            model.step(*batch(), loss_scale=scaler)
            if overflow and dist.get_rank() == 1:
                model.blocks[1].down.weight.grad.to_local().view(-1)[0] = torch.inf
            scaler.step(optimizers[0])
            scaler.update()
            if not overflow:
                reference(*batch()).backward()
                optimizers[1].step()
            for optimizer in optimizers:
                optimizer.zero_grad()
            assert scaler.get_scale() == 128
            assert_alike(model, reference)


def constructed():
    model = Language().double()
    model.blocks[0].gain = torch.rand(6, dtype=torch.float64)
    return model


def deferred(seed=0):
    torch.manual_seed(seed)
    with autopar.deferred_init():
        return constructed()


@on_two_ranks
def deferred_construction_equals_ordinary_construction():
    for early, (mesh, options) in enumerate(layouts()):
        model = compiled(deferred(dist.get_rank()), mesh, **options)
        torch.manual_seed(0)
        reference = constructed()
        optimizers = [torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.1) for m in (model, reference)]
        if early:  # values that are asked for before the first plan are shared out, not replicated
            assert_close(model.head.weight.detach(), reference.head.weight.detach(), "head", 0)
            held = sum(parameter.to_local().numel() for parameter in model.parameters())
            assert held < 0.6 * sum(parameter.numel() for parameter in reference.parameters())
        train_both(model, reference, optimizers)


@on_two_ranks
def a_meta_model_is_refused_until_it_has_every_value():
    reference = language()
    with torch.device("meta"):
        original = Language().double()
    model = compiled(original, ProcessMesh(pp=2))
    with pytest.raises(autopar.Error, match=r"embed\.weight"):
        model.step(*batch())
    model.load_state_dict(reference.state_dict())
    with pytest.raises(autopar.Error, match="frequencies"):
        model.step(*batch())
    model.frequencies = reference.frequencies.clone()
    train_both(model, reference, sgd(model, reference))


@on_two_ranks
def state_dicts_move_between_models_before_and_after_the_first_plan():
    reference = language(1)
    source = compiled(language(1), ProcessMesh(tp=2))
    for name, tensor in source.state_dict().items():
        assert torch.equal(whole(tensor), reference.state_dict()[name])
    source.prepare(*batch())
    for state, planned in [(source.state_dict(), False), (source.state_dict(), True), (reference.state_dict(), True)]:
        model = compiled(language(2), ProcessMesh(dp=2), zero=3)
        if planned:
            model.prepare(*batch())
        model.load_state_dict(state)
        assert_close(model.evaluate(*batch()), reference(*batch()).detach(), "loss", 1e-9)


@on_two_ranks
def a_deep_copy_is_a_model_of_its_own():
    model, reference = compiled(language(), ProcessMesh(pp=2)), language()
    early = copy.deepcopy(model)
    train_both(model, reference, sgd(model, reference))
    for copies in [(early, language()), (copy.deepcopy(model), copy.deepcopy(reference))]:
        train_both(*copies, sgd(*copies), range(1))
    assert_alike(model, reference)


@on_two_ranks
def mixed_precision_keeps_float32_weights():
    model = compiled(language().float(), ProcessMesh(dp=2), zero=3, param_dtype=torch.bfloat16)
    reference = language().float()
    for each in (model, reference):
        each.frequencies = each.frequencies.bfloat16()
    loss = model.step(*batch())
    reference(*batch()).backward()
    assert loss.dtype == torch.bfloat16
    assert_alike(model, reference, 5e-2)


@on_two_ranks
def a_cast_after_compile_is_honoured_and_a_move_refused():
    model, reference = compiled(language().float(), ProcessMesh(dp=2), zero=3), language().float().double()
    model.to("cpu").step(*batch())
    model.double().zero_grad()
    train_both(model, reference, sgd(model, reference))
    with pytest.raises(autopar.Error, match="cannot move"):
        model.to("meta")


@on_two_ranks
def two_forwards_come_before_one_backward():
    for mesh, options in layouts():
        models = compiled(language(), mesh, **options), language()
        for each in models:
            (each(*batch()) + 2 * each(batch(seed=1)[0]).square().mean()).backward()
        assert_alike(*models)


@on_two_ranks
def an_update_between_a_forward_and_its_backward_is_refused():
    model = compiled(language(), ProcessMesh(dp=2), zero=3)
    for form in ({"foreach": False}, {"foreach": True}):
        model(*batch()).backward()
        loss = model(*batch())
        torch.optim.SGD(model.parameters(), **form).step()
        with pytest.raises(autopar.Error, match="changed in place"):
            loss.backward()


@on_two_ranks
def hooks_from_before_and_after_compile_see_whole_gradients():
    def rectify(weight):
        weight.grad.clamp_(0)

    original, reference = language(), language()
    for each in (original, reference):
        each.head.weight.register_hook(lambda gradient: gradient / gradient.norm())
    model = compiled(original, ProcessMesh(dp=2), zero=3)
    for each in (model, reference):
        each.embed.weight.register_post_accumulate_grad_hook(rectify)
    train_both(model, reference, sgd(model, reference))


@pytest.mark.parametrize("case", on_two_ranks)
def test_on_two_ranks(case):
    on_two_ranks.check(case)
