"""Trains a small transformer on a fake mesh of 8 ranks, beside a copy on one device.

python examples/demo.py
"""

import copy

import torch
from transformer import build, counting

import autopar

torch.manual_seed(0)
model, batch = build(batch=8, sequence=32)
single = copy.deepcopy(model)

model = autopar.compile(model, autopar.FakeMesh(pp=2, dp=2, tp=2), strategy=autopar.Strategy(microbatches=2))
plan = model.prepare(**batch)

print(f"mesh {plan.mesh}; {plan.strategy.schedule} with {plan.strategy.microbatches} micro-batches\n")
print(f"{'weight':32}{'shape':12}{'layout':16}ranks")
for name, tensor in plan.tensors.items():
    if name.endswith("weight") and len(tensor.shape) == 2:
        print(f"{name:32}{tensor.shape!s:12}{tensor.spec!s:16}{tensor.process_mesh.process_ids}")

print(f"\n{'step':>4}{'8 ranks':>12}{'one device':>12}")
optimizers = [torch.optim.AdamW(each.parameters(), lr=3e-3) for each in (model, single)]
for step in range(1, 11):
    batch = counting(batch=8, sequence=32, seed=step)
    loss = model.step(**batch)
    expected = single(**batch)
    expected.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    print(f"{step:4}{loss.item():12.6f}{expected.item():12.6f}")
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-4)
