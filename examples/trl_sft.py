"""Fine-tunes SmolLM2 with TRL. Without the two lines marked `autopar`, this is the stock script, and runs under DDP.

torchrun --nproc-per-node 2 examples/trl_sft.py
"""

from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from autopar.integrations.transformers import parallelize  # autopar

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations():
    """Questions about Python's own language reference, which comes with the interpreter."""
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What does Python's reference say about {topic}?"}],
                "completion": [{"role": "assistant", "content": " ".join(paragraph.split())}],
            }
            for topic, text in topics.items()
            for paragraph in text.split("\n\n")[1:4]
            if len(paragraph) > 100
        ]
    )


def make_trainer(model, **settings):
    gpu = torch.cuda.is_available()
    usual = {"output_dir": "smollm2-sft", "max_steps": 20, "per_device_train_batch_size": 2, "max_length": 256}
    args = SFTConfig(**usual | settings, logging_steps=1, use_cpu=not gpu, bf16=gpu)
    return SFTTrainer(model, args, train_dataset=conversations())


if __name__ == "__main__":
    trainer = make_trainer(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    parallelize(trainer, {"dp": 2})  # autopar
    trainer.train()
    trainer.save_model()
