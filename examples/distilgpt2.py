"""Fine-tunes the pretrained distilgpt2 on two ranks, and prints its loss beside that of one device.

torchrun --nproc-per-node 2 examples/distilgpt2.py            # or add: tp, pp
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import autopar

NAME, STEPS, BATCH, LENGTH = "distilbert/distilgpt2", 20, 4, 32

mesh = autopar.ProcessMesh(**{sys.argv[1] if len(sys.argv) > 1 else "dp": 2})
first = torch.distributed.get_rank() == 0

# from_pretrained leaves dropout off, which keeps the two runs comparable: their masks would differ.
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
plain = copy.deepcopy(model) if first else None
model = autopar.compile(model, mesh)
optimizers = [torch.optim.AdamW(each.parameters(), lr=5e-5, fused=True) for each in (model, plain) if each]

# The text is Python's own language reference, which comes with the interpreter.
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer(topics["specialnames"], truncation=True, max_length=STEPS * BATCH * LENGTH, return_tensors="pt")

for step, ids in enumerate(tokens.input_ids.view(STEPS, BATCH, LENGTH), 1):
    loss = model.step(input_ids=ids, labels=ids)
    if plain:
        expected = plain(input_ids=ids, labels=ids).loss
        expected.backward()
        print(f"step {step:2}  two ranks {loss.item():.5f}  one device {expected.item():.5f}", flush=True)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
