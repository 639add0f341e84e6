"""autopar's `Accelerator` against the same script with Accelerate's own, under DDP."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopar
from tests.integrations.scripts import MESHES, assert_same, on_two_ranks, per_device, slowly_on_two_ranks, weights


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 3))


def data(count):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator))


def script(mesh, save=None, load=None):
    import accelerate

    from autopar.integrations.accelerate import Accelerator

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    options = {"gradient_accumulation_steps": 2}
    accelerator = Accelerator(mesh[0], **mesh[1], **options) if mesh else accelerate.Accelerator(cpu=True, **options)
    model, found = classifier(), {"losses": [], "norms": [], "rates": []}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 4 * accelerator.num_processes)
    loaders = (DataLoader(data(count), per_device(mesh)) for count in (16, 7))
    optimizer, model, scheduler, train, test = accelerator.prepare(optimizer, model, scheduler, *loaders)
    if load:
        accelerator.load_state(load)
    for epoch in range(bool(load), 2):
        for x, y in train:
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    found["norms"].append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            found["losses"].append(accelerator.reduce(loss.detach(), "sum").item() / accelerator.num_processes)
            found["rates"].append(scheduler.get_last_lr())
        if save and not epoch:
            accelerator.save_state(save)
    if save:
        accelerator.save_model(model, f"{save}/final")
    with torch.no_grad():
        batches = [(accelerator.unwrap_model(model)(x), y) for x, y in test]
        found["logits"] = torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in test])
    found["labels"] = [label for _, y in test for label in accelerator.gather_for_metrics(y.tolist())]
    with accelerator.split_between_processes(list(range(4))) as part:
        assert len(part) == 4 // accelerator.num_processes and len(batches) == 2
    return found, weights(accelerator.unwrap_model(model))


@on_two_ranks
def test_a_loop_matches_ddp_and_resumes_on_another_mesh(folder):
    expected = script(None)
    assert len(expected[0]["labels"]) == 7
    assert_same(script(MESHES["tp"], save=folder), expected)
    assert_same(script(MESHES["pp"], load=folder)[1], expected[1])


@slowly_on_two_ranks
def test_a_loop_under_zero_resumes_from_its_own_state_and_from_ddps(folder):
    expected = script(None, save=f"{folder}/ddp")
    assert_same(script(MESHES["dp"], save=f"{folder}/dp"), expected)
    for saved in ("dp", "ddp"):
        assert_same(script(MESHES["dp"], load=f"{folder}/{saved}")[1], expected[1])
    assert_same(load_file(f"{folder}/dp/final/model.safetensors"), expected[1])


@on_two_ranks
def test_accelerates_own_refuses_a_compiled_model(folder):
    import accelerate

    with pytest.raises(autopar.Error, match=r"autopar\.integrations\.accelerate\.Accelerator"):
        accelerate.Accelerator(cpu=True).prepare(autopar.compile(classifier(), autopar.ProcessMesh(dp=2)))
