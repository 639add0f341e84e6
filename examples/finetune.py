"""Fine-tunes a pretrained language model that no rank ever holds in full, and exports it for `from_pretrained`.

    torchrun --nproc-per-node 2 examples/finetune.py --mesh dp=2 --zero 3
    torchrun --nproc-per-node 2 examples/finetune.py --mesh pp=2         # goes on from the last checkpoint
    python examples/finetune.py --output plain                           # no mesh: stock PyTorch, for comparison

`--lora` trains adapters alone.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import autopar


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--text", type=Path, help="a sample a paragraph; by default, Python's language reference")
    parser.add_argument("--mesh", help="such as dp=2 or pp=2,tp=2")
    parser.add_argument("--zero", type=int)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a sample")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--every", type=int, default=5, help="steps between evaluations and checkpoints")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    return parser.parse_args()


def with_adapters(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, task_type="CAUSAL_LM"))


def build(folder: str, options: argparse.Namespace) -> Any:
    if not options.mesh:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return with_adapters(model) if options.lora else model
    sizes = {name: int(size) for name, size in (part.split("=") for part in options.mesh.split(","))}
    with autopar.deferred_init():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model = with_adapters(model) if options.lora else model
    model = autopar.compile(model, autopar.ProcessMesh(**sizes), strategy=autopar.Strategy(zero=options.zero))
    autopar.load(folder, model, strict=not options.lora)  # the files have no adapters
    return model


def batches(tokenizer: Any, options: argparse.Namespace) -> list[dict[str, torch.Tensor]]:
    """Each is padded to its own longest sample."""
    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    samples = [" ".join(paragraph.split()) for paragraph in text.split("\n\n") if len(paragraph.split()) > 1]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    found = []
    for start in range(0, len(samples), options.batch)[: options.steps + 1]:
        texts = samples[start : start + options.batch]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=options.length, return_tensors="pt")
        ids, mask = batch["input_ids"], batch["attention_mask"]
        found.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    if len(found) < 2:
        raise SystemExit(f"The text has {len(samples)} paragraphs, and needs more than a batch of {options.batch}.")
    return found


def loss_of(model: Any, batch: dict[str, torch.Tensor]) -> float:
    """With its gradients, when training."""
    if isinstance(model, autopar.CompiledModel):
        return float(model.step(**batch) if model.training else model.evaluate(**batch))
    with torch.set_grad_enabled(model.training):
        loss = model(**batch).loss
    if model.training:
        loss.backward()
    return loss.item()


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def main() -> None:
    options = parse()
    files = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
    folder = options.model
    if not os.path.isdir(folder):
        folder = snapshot_download(folder, allow_patterns=files, ignore_patterns="*/*")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    held_out, *training = batches(tokenizer, options)

    model = build(folder, options)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=options.learning_rate, fused=True)
    scheduler = get_cosine_schedule_with_warmup(optimizer, options.steps // 10, options.steps)
    checkpoint, done = options.output / "checkpoint", 0
    if (checkpoint / ".metadata").exists():
        done = autopar.load(checkpoint, model, optimizer, {"scheduler": scheduler})["step"]
        say(f"resumed after step {done}")

    for step in range(done + 1, options.steps + 1):
        batch = training[(step - 1) % len(training)]
        loss = loss_of(model.train(), batch)
        norm = torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        say(f"step {step}  length {batch['input_ids'].shape[1]}  loss {loss:.5f}  norm {float(norm):.4f}")
        if step % options.every == 0 or step == options.steps:
            held_out_loss = loss_of(model.eval(), held_out)
            autopar.save(checkpoint, model, optimizer, {"scheduler": scheduler, "step": step})
            say(f"saved step {step}  held-out loss {held_out_loss:.5f}")

    if weights := autopar.full_state_dict(model):  # empty on all ranks but the first
        model.save_pretrained(options.output / "export", state_dict=weights)
        tokenizer.save_pretrained(options.output / "export")
        say(f"exported to {options.output / 'export'}")


if __name__ == "__main__":
    main()
