"""`parallelize` against the same `Trainer` script under DDP."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.checkpoint import FileSystemReader

import autopar
from tests.integrations.scripts import (
    MESHES,
    assert_same,
    logged,
    on_two_ranks,
    per_device,
    slowly_on_two_ranks,
    small_llama,
    weights,
)
from tests.reference import text_batch
from tests.test_stock_experts import stock


def samples(count, seed):
    batch = text_batch(count, 8, seed)
    return [{name: tensor[index] for name, tensor in batch.items()} for index in range(count)]


def make_trainer(folder, mesh, model=None, kind=None, data=None, **settings):
    from transformers import Trainer, TrainingArguments

    from autopar.integrations.transformers import parallelize

    settings = {
        "per_device_train_batch_size": per_device(mesh),
        "per_device_eval_batch_size": per_device(mesh),
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # Adam would turn the rounding of a gradient near 0 into a whole step.
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 2,
    } | settings
    args = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    trainer = (kind or Trainer)(
        model or small_llama(), args, train_dataset=data or samples(24, 0), eval_dataset=samples(8, 1)
    )
    if mesh:
        parallelize(trainer, mesh[0], **mesh[1])
    return trainer


def results(trainer, resume=None):
    trainer.train(resume)
    found = logged(trainer, "loss", "grad_norm", "learning_rate")
    assert len(found["loss"]) == 3
    return found | {"weights": weights(trainer.model)}


def evaluated(trainer):
    predicted = trainer.predict(samples(7, 1))
    return predicted.predictions, predicted.label_ids, trainer.evaluate()["eval_loss"]


@on_two_ranks
def test_trainer_matches_ddp_and_resumes_on_another_mesh(folder):
    from transformers import AutoModelForCausalLM

    reference = make_trainer(f"{folder}/ddp", None)
    expected = results(reference), evaluated(reference)
    for name, mesh in MESHES.items():
        trainer = make_trainer(f"{folder}/{name}", mesh)
        assert_same(results(trainer), expected[0])
        assert trainer.model_wrapped.compiles == 1
        assert name != "pp" or trainer.model_wrapped.executable.context.state.microbatches > 1
        assert trainer.state.total_flos == reference.state.total_flos
        assert_same(evaluated(trainer), expected[1])
        (trainer.save_model if name == "pp" else trainer.model.save_pretrained)(f"{folder}/{name}/final")
        torch.distributed.barrier()
        assert_same(weights(AutoModelForCausalLM.from_pretrained(f"{folder}/{name}/final")), expected[0]["weights"])
    assert_same(results(make_trainer(f"{folder}/resumed", MESHES["tp"]), f"{folder}/dp/checkpoint-2"), expected[0])


@slowly_on_two_ranks
def test_a_run_under_ddp_resumes_on_a_mesh(folder):
    expected = results(make_trainer(f"{folder}/ddp", None))
    assert_same(results(make_trainer(f"{folder}/resumed", MESHES["dp"]), f"{folder}/ddp/checkpoint-2"), expected)


@slowly_on_two_ranks
def test_experts_are_read_back_from_their_published_form(folder):
    from transformers import AutoModelForCausalLM

    def trainer_on(name, mesh, **settings):
        return make_trainer(f"{folder}/{name}", mesh, stock("mixtral").float(), **settings)

    expected, mesh = results(trainer_on("ddp", None)), ({"ep": 2}, {})
    assert_same(results(trainer_on("resumed", mesh), f"{folder}/ddp/checkpoint-2"), expected)
    worst = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True}
    found = results(trainer := trainer_on("best", mesh, save_steps=1, **worst))
    assert not trainer.state.best_model_checkpoint.endswith("-3")
    assert_same(found["weights"], weights(AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)))


@slowly_on_two_ranks
def test_adapters_with_checkpointing_and_the_best_model(folder):
    from peft import LoraConfig, PeftModel, get_peft_model

    def trainer_on(name, mesh):
        model = get_peft_model(small_llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
        return make_trainer(f"{folder}/{name}", mesh, model, activation_checkpointing=True, **best)

    expected = results(trainer_on("ddp", None))
    assert_same(results(trainer := trainer_on("dp", MESHES["dp"])), expected)
    assert trainer.model_wrapped.plan.strategy.recompute is True
    trainer.save_model(f"{folder}/final")
    assert_same(weights(PeftModel.from_pretrained(small_llama(), f"{folder}/final")), expected["weights"])
    assert_same(results(trainer_on("pp", MESHES["pp"]), f"{folder}/dp/checkpoint-2"), expected)
    saved = FileSystemReader(f"{folder}/dp/checkpoint-2/optimizer_shards").read_metadata().state_dict_metadata
    assert {"lora_" in name for name in saved if name.startswith("model.")} == {True}


@slowly_on_two_ranks
def test_a_loss_of_the_trainers_own_and_bfloat16(folder):
    from transformers import Trainer

    class Smoothing(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"]).logits
            return F.cross_entropy(logits[:, :-1].mT, inputs["input_ids"][:, 1:], label_smoothing=0.1)

    expected = results(make_trainer(folder, None, kind=Smoothing))
    for mesh in ("dp", "tp"):
        assert_same(results(make_trainer(folder, MESHES[mesh], kind=Smoothing)), expected)
    full, half = (results(make_trainer(folder, None, bf16=each)) for each in (False, True))
    found = results(make_trainer(folder, MESHES["dp"], bf16=True))
    assert_same(found, half, 1e-3)
    assert abs(found["loss"][0] - half["loss"][0]) < abs(full["loss"][0] - half["loss"][0]) / 4


class Tagger(torch.nn.Module):
    """No transformers model: it returns a tuple, and its buffers differ between ranks."""

    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(131, 8), torch.nn.Linear(8, 131)
        self.norm = torch.nn.BatchNorm1d(8) if norm else torch.nn.Identity()

    def forward(self, input_ids, labels):
        logits = self.head(self.norm(self.table(input_ids).mT).mT)
        return F.cross_entropy(logits.mT, input_ids), logits


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(24, 0))


@slowly_on_two_ranks
def test_a_plain_module_with_buffers_or_a_stream(folder):
    def run(mesh, norm, **settings):
        trainer = make_trainer(folder, mesh, Tagger(norm), **settings)
        # A stock trainer that has evaluated first would train without DDP.
        before = (trainer if mesh else make_trainer(folder, None, Tagger(norm))).evaluate()["eval_loss"]
        return before, results(trainer), evaluated(trainer)

    for settings in ({}, {"ddp_broadcast_buffers": False}):
        assert_same(run(MESHES["dp"], True, **settings), run(None, True, **settings))
    assert_same(run(MESHES["tp"], False, data=Stream()), run(None, False, data=Stream()))


@slowly_on_two_ranks
def test_predicting_with_generate(folder):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration

    from autopar.integrations.transformers import parallelize

    found = []
    for mesh in (None, MESHES["dp"]):
        torch.manual_seed(0)
        config = T5Config(vocab_size=131, d_model=16, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0)
        args = Seq2SeqTrainingArguments(folder, use_cpu=True, predict_with_generate=True, generation_max_length=4)
        trainer = Seq2SeqTrainer(T5ForConditionalGeneration(config), args)
        if mesh:
            parallelize(trainer, mesh[0], **mesh[1])
        predicted = trainer.predict(samples(16, 1))
        found.append((predicted.predictions, predicted.metrics["test_loss"]))
    assert_same(*found)


@on_two_ranks
def test_what_is_refused(folder):
    from autopar.integrations.transformers import parallelize

    with pytest.raises(autopar.Error, match=r"parallelize\(trainer, mesh\)"):
        make_trainer(folder, None, autopar.compile(small_llama(), autopar.ProcessMesh(dp=2))).train()
    with pytest.raises(autopar.Error, match="Leave inputs out"):
        make_trainer(folder, ({"dp": 2}, {"strategy": autopar.Strategy(inputs="local")}))
    with pytest.raises(autopar.Error, match=r"Nearest: .?strategy"):
        make_trainer(folder, ({"dp": 2}, {"stratgy": None}))
    with pytest.raises(autopar.Error, match="2 processes"):
        make_trainer(folder, ({"dp": 4}, {}))
    with pytest.raises(autopar.Error, match="once"):
        parallelize(make_trainer(folder, MESHES["dp"]), {"dp": 2})
