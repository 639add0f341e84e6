"""TRL's trainers against the same scripts under DDP, and the head that stands for TRL's against TRL's own."""

import random

import torch

from tests.integrations.scripts import (
    MESHES,
    assert_same,
    logged,
    offline,
    on_two_ranks,
    per_device,
    slow,
    slowly_on_two_ranks,
    small_llama,
    weights,
)
from tests.ranks import run_ranks

WORDS = [f"w{index}" for index in range(128)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<p>", "<s>", "</s>", *WORDS])}, "<p>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<p>", bos_token="<s>", eos_token="</s>")


def texts(*columns):
    from datasets import Dataset

    draw = random.Random(0)
    return Dataset.from_dict(
        {name: [" " + " ".join(draw.choices(WORDS, k=draw.randint(2, 6))) for _ in range(24)] for name in columns}
    )


def trained(name, folder, mesh, data, settings=(), **arguments):
    import trl

    from autopar.integrations.transformers import parallelize

    usual = {"max_steps": 3, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "logging_steps": 1, "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": per_device(mesh), "gradient_accumulation_steps": 2, "bf16": False}
    args = getattr(trl, f"{name}Config")(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **usual | dict(settings)
    )
    arguments = {"model": small_llama(), "processing_class": tokenizer()} | arguments
    trainer = getattr(trl, f"{name}Trainer")(args=args, train_dataset=data, **arguments)
    if mesh:
        parallelize(trainer, mesh[0], **mesh[1])
    trainer.train()
    return trainer


def supervised(folder, mesh):
    trainer = trained("SFT", folder, mesh, texts("prompt", "completion"))
    found = logged(trainer, "loss", "grad_norm", "entropy", "mean_token_accuracy", "num_tokens")
    assert all(len(values) >= 3 for values in found.values())
    return trainer, (found, weights(trainer.model))


def preferred(folder, mesh, **arguments):
    arguments = arguments or {"ref_model": small_llama()}
    trainer = trained("DPO", folder, mesh, texts("prompt", "chosen", "rejected"), {"beta": 0.5}, **arguments)
    return trainer, (logged(trainer, "loss", "grad_norm", "rewards/margins", "logps/chosen"), weights(trainer.model))


@on_two_ranks
def test_sft_matches_ddp(folder):
    assert_same(supervised(folder, MESHES["dp"])[1], supervised(folder, None)[1])


@on_two_ranks
def test_dpo_matches_ddp_and_shards_its_reference(folder):
    trainer, found = preferred(folder, MESHES["dp"])
    assert_same(found, preferred(folder, None)[1])
    assert all(2 * p.to_local().numel() <= p.numel() + p.shape[-1] for p in trainer.ref_model.parameters())
    assert trainer.model_wrapped.compiles <= 3


@slowly_on_two_ranks
def test_sft_and_dpo_with_a_sharded_model(folder):
    from peft import LoraConfig

    expected = supervised(folder, None)[1], preferred(folder, None)[1]
    for name in ("tp", "pp"):
        trainer, found = supervised(folder, MESHES[name])
        assert_same((found, preferred(folder, MESHES[name])[1]), expected)
    assert trainer.model_wrapped.executable.context.state.microbatches > 1
    adapted = [preferred(folder, mesh, peft_config=LoraConfig(r=2)) for mesh in (MESHES["dp"], None)]
    assert_same(adapted[0][1], adapted[1][1])
    assert adapted[0][0].model_wrapped.compiles <= 5


def generating(folder, mesh):
    def reward(completion_ids, **_):
        return [float(sum(token % 2 for token in each)) for each in completion_ids]

    settings = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1, "gradient_accumulation_steps": 1}
    settings["generation_kwargs"] = {"eos_token_id": list(range(2, 50))}  # so that the ranks stop apart
    trainer = trained("GRPO", folder, mesh, texts("prompt"), settings, model=f"{folder}/start", reward_funcs=reward)
    return logged(trainer, "loss", "grad_norm", "reward", "kl"), weights(trainer.model)


def grpo(folder, meshes):
    offline(torch.distributed.get_world_size())
    return [generating(folder, mesh) for mesh in meshes]


@slow
def test_grpo_matches_ddp_also_when_a_data_rank_has_two_processes(tmp_path):
    small_llama().save_pretrained(tmp_path / "start")
    expected, found = run_ranks(grpo, 2, tmp_path, [None, MESHES["dp"]], timeout=280)[0]
    assert all(norm > 0 for norm in expected[0]["grad_norm"]) and expected[0]["kl"][-1] > 0
    assert_same(found, expected)
    assert_same(run_ranks(grpo, 4, tmp_path, [({"dp": 2, "tp": 2}, {})], timeout=280)[0], [expected])


@on_two_ranks
def test_the_token_scores_are_trls(_):
    """Needs no ranks, but they have TRL imported."""
    for sparse in (False, True):
        compare_token_scores(sparse)


def compare_token_scores(sparse):
    from trl.kernels import ChunkedLogProbFunction

    from autopar.integrations.token_scores import TokenScores

    torch.manual_seed(0)
    leaves = [torch.randn(*shape, requires_grad=True) for shape in ((9, 4), (12, 4), (12,))]
    labels, found = torch.randint(5, (9,)), []
    ids = torch.cat([torch.arange(5).expand(9, 5), torch.full((9, 1), -1)], 1) if sparse else None
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    for kernel in (TokenScores, ChunkedLogProbFunction):
        scores = [x for x in kernel.apply(*leaves, labels, 0.7, 8, 3.0, 1.5, outputs, ids, ids, 11) if x is not None]
        total = sum(x.sin().sum() for x in scores if x.requires_grad)
        found.append((scores, torch.autograd.grad(total, leaves)))
    assert_same(*found)
