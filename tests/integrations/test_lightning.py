"""`AutoparStrategy` against the same script under Lightning's DDP."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import autopar
from tests.integrations.scripts import MESHES, assert_same, on_two_ranks, per_device, slowly_on_two_ranks, weights
from tests.integrations.test_accelerate import classifier, data


def module(norm=False):
    import lightning
    from torchmetrics import SumMetric

    class Classifier(lightning.LightningModule):
        """Its step calls two children, uses a parameter by itself, and keeps numbers."""

        def __init__(self):
            super().__init__()
            self.body, self.head = classifier(), nn.BatchNorm1d(3) if norm else nn.Linear(3, 3)
            self.temperature, self.losses, self.seen = nn.Parameter(torch.ones(3)), [], SumMetric()

        def loss(self, x, y):
            return F.cross_entropy(self.head(self.body(x)) * self.temperature, y)

        def training_step(self, batch, index):
            self.losses.append(self.all_gather((loss := self.loss(*batch)).detach()).mean().item())
            self.seen.update(len(batch[0]))
            return loss

        def validation_step(self, batch, index):
            self.log("loss", self.loss(*batch), sync_dist=True)
            self.log("count", float(len(batch[0])), sync_dist=True, reduce_fx="sum")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)

    return Classifier()


def script(folder, mesh, resume=None, norm=False):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from autopar.integrations.lightning import AutoparStrategy

    trainer = lightning.Trainer(
        strategy=AutoparStrategy(mesh[0], **mesh[1]) if mesh else "ddp",
        devices=2,
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    model, (train, test) = module(norm), (DataLoader(data(count), per_device(mesh)) for count in (16, 8))
    trainer.fit(model, train, test, ckpt_path=resume)
    assert not mesh or trainer.strategy.compiled.compiles <= 4, "two children, with and without gradients"
    assert resume or model.seen.compute() == 32
    return model.losses, trainer.validate(model, test, verbose=False), weights(model), dict(model.named_buffers())


@on_two_ranks
def test_fit_validate_and_checkpoints_match_ddp(folder):
    expected = script(f"{folder}/ddp", None)
    assert_same(script(f"{folder}/dp", MESHES["dp"]), expected)
    assert_same(weights(type(module()).load_from_checkpoint(f"{folder}/dp/epoch=1.ckpt")), expected[2])


@slowly_on_two_ranks
def test_a_sharded_model_resuming_on_another_mesh_and_buffers(folder):
    expected = script(f"{folder}/ddp", None)
    for name in ("tp", "pp"):
        assert_same(script(f"{folder}/{name}", MESHES[name]), expected)
    assert_same(script(f"{folder}/resumed", MESHES["dp"], f"{folder}/pp/epoch=0.ckpt")[1:], expected[1:])
    assert_same(*(script(f"{folder}/norm{bool(mesh)}", mesh, norm=True) for mesh in (MESHES["dp"], None)))


@on_two_ranks
def test_lightnings_own_strategy_refuses_a_compiled_module(folder):
    import lightning

    trainer = lightning.Trainer(default_root_dir=folder, devices=2, accelerator="cpu", logger=False, max_steps=1)
    with pytest.raises(autopar.Error, match="AutoparStrategy"):
        trainer.fit(autopar.compile(module(), autopar.ProcessMesh(dp=2)), DataLoader(data(4)))
