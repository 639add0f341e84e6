"""examples/trl_sft.py on two ranks: TRL's trainer under DDP, under FSDP2, and with `parallelize`.

    python -m benchmarks.trainer [--layers 30] [--steps 8] [--accumulate 1] [--no-checkpointing]

All three see the same batches, whose lengths vary. The first three steps, in which autopar compiles, are timed apart.
"""

import argparse
import os
import resource
import tempfile
import time
from contextlib import contextmanager

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback

from autopar.integrations.transformers import parallelize
from benchmarks.harness import on_ranks, row
from examples.trl_sft import NAME, make_trainer

WARM_UP = 3


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append((time.perf_counter(), time.process_time()))

    on_train_begin = on_step_end


def fsdp2(trainer):
    """By hand, since Accelerate offers FSDP only on accelerators. As there, accumulation reduces once."""
    model, mesh = trainer.model, torch.distributed.init_device_mesh(trainer.args.device.type, (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    @contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    model.no_sync, model._is_accelerate_prepared = no_sync, True  # Accelerate then leaves DDP out.


STYLES = {"DDP": lambda trainer: None, "FSDP2": fsdp2, "autopar": lambda trainer: parallelize(trainer, {"dp": 2})}


def measure(style, options, folder):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, num_hidden_layers=options.layers)
    settings = {"max_steps": options.steps, "gradient_accumulation_steps": options.accumulate, "save_strategy": "no"}
    settings |= {"activation_checkpointing": options.checkpointing, "ddp_find_unused_parameters": False}
    trainer, clock = make_trainer(model, output_dir=folder, disable_tqdm=True, **settings), Clock()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock)
    STYLES[style](trainer)
    loss = trainer.train().training_loss
    start, warm, end = clock.times[0], clock.times[WARM_UP], clock.times[-1]
    wall, cpu = ((b - a) / (options.steps - WARM_UP) for a, b in zip(warm, end))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    row([style, f"{wall:.2f}", f"{cpu:.2f}", f"{warm[0] - start[0]:.0f}", peak, f"{loss:.4f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--steps", type=int, default=8, choices=range(WARM_UP + 1, 1000), metavar="N")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--no-checkpointing", dest="checkpointing", action="store_false")
    parser.add_argument("--styles", nargs="+", default=list(STYLES), choices=STYLES)
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate wants them, though the group exists.
    row(
        ["Trainer with", "Step, s", "Rank 0's CPU time, s", "First steps, s", "Peak RSS, MiB", "Mean loss"], header=True
    )
    for style in options.styles:
        with tempfile.TemporaryDirectory() as folder:
            on_ranks(measure, style, options, folder)
