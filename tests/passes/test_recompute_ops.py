"""Op-level recomputation saves fewer and smaller tensors, and changes no result."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh, Strategy
from autopar.ir.instructions import Aliasing, Compute, Stash
from autopar.ir.program import Section
from autopar.passes import min_cut
from tests.completion import test_control_flow as control_flow
from tests.passes import test_composition as composition
from tests.ranks import run_ranks
from tests.reference import LLAMA_PINS, assert_trains_alike, llama, prepared, text_batch, whole

OPS = ".ops"


class Around(nn.Module):
    """`function` of two matmuls' results, and then a third matmul."""

    def __init__(self, function, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = nn.Linear(4, width), nn.Linear(4, width), nn.Linear(width, 1)
        self.function = function

    def forward(self, x):
        return self.down(self.function(self.gate(x), self.up(x))).sum()


def samples(dtype=torch.float64):
    return torch.randn(24, 4, generator=torch.Generator().manual_seed(0)).to(dtype)


def instructions(model, mesh, *args, shardings=None, kwargs=None, **fields):
    compiled = autopar.compile(model, mesh, shardings=shardings, strategy=Strategy(**fields))
    found = []
    compiled.compiler.after_pass = lambda name, lowered: found.append(lowered.instructions)
    compiled.prepare(*args, **kwargs or {})
    return found[-1]


def saved(program):
    """The tensors whose memory the forward pass leaves to the backward pass."""
    bases = set()
    for local in (each.tensor for each in program if isinstance(each, Stash)):
        while local.producer.aliasing is Aliasing.OPERAND:
            local = local.producer.operands[0]
        bases.add(local)
    return bases


def wide(function, recompute, dtype=torch.float32, **fields):
    """The types of the saved tensors that are as large as the hidden one."""
    program = instructions(Around(function).to(dtype), FakeMesh(1), samples(dtype), recompute=recompute, **fields)
    return sorted((x.dtype for x in saved(program) if x.value.numel == 24 * 16), key=str)


def swiglu(gate, up):
    return F.silu(gate) * up


def rms_norm(x, _):
    precise = x.float()
    return (precise * torch.rsqrt(precise.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_swiglu_keeps_two_tensors_and_a_norm_no_float32_copy(backend):
    assert (len(wide(swiglu, False)), len(wide(swiglu, OPS, backend=backend))) == (4, 2)
    assert torch.float32 in wide(rms_norm, False, torch.bfloat16)
    assert wide(rms_norm, OPS, torch.bfloat16, backend=backend) == [torch.bfloat16]


def test_dropout_keeps_no_mask_and_draws_the_same():
    def dropped(gate, up):
        return F.dropout(F.gelu(gate), 0.5)

    assert wide(dropped, OPS) == [torch.float32]
    gradients = []
    for recompute in (False, OPS):
        model = autopar.compile(Around(dropped), FakeMesh(dp=2), strategy=Strategy(recompute=recompute, microbatches=2))
        model.step(samples(torch.float32))
        gradients.append([whole(model.get_parameter(f"{name}.weight").grad) for name in ("gate", "down")])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def repeated(program):
    backward = (each for each in program if each.place.section is Section.BACKWARD and isinstance(each, Compute))
    return {each.op.name.split(".")[1] for each in backward if each.op and not each.op.backward}


def test_llama_repeats_no_matmul_and_no_attention():
    program = instructions(llama().bfloat16(), FakeMesh(1), kwargs=text_batch(), recompute=OPS)
    assert {"silu", "_to_copy"} <= repeated(program) and repeated(program).isdisjoint({"mm", "attention", "mean"})
    assert all(x.value.numel < 8 * 9 * 32 for x in saved(program) if x.dtype == torch.float32)


def test_llama_trains_alike():
    options = {"shardings": LLAMA_PINS, "recompute": (OPS, "model.layers.1.mlp"), "zero": 3, "tolerance": 1e-5}
    assert_trains_alike(llama(), FakeMesh(dp=2, tp=2), kwargs=text_batch(), steps=2, **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up: (gate + up * gate).amax(-1, keepdim=True) * up,
        lambda gate, up: (gate + up * gate).norm(math.inf, -1, keepdim=True) * up,
    ],
)
def test_a_tensor_that_is_compared_with_its_maximum_is_saved(function):
    assert "add" not in repeated(instructions(Around(function).double(), FakeMesh(1), samples(), recompute=OPS))
    assert_trains_alike(prepared(Around(function)), FakeMesh(1), (samples(),), steps=1, recompute=OPS)


def test_a_jump_is_not_repeated():
    def steps(gate, up):
        return gate.floor() * up * torch.where(gate > 0, gate * up, up)

    found = repeated(instructions(Around(steps).double(), FakeMesh(1), samples(), recompute=OPS))
    assert "mul" in found and found.isdisjoint({"floor", "gt"})


def test_a_residual_stream_does_not_come_back_all_at_once():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.layers = nn.Linear(4, 16), nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

        def forward(self, x):
            x = self.first(x).double()  # so that the branches' results are the smaller tensors to save
            for layer in self.layers:
                x = x + layer(x.sin().float())
            return x.sum()

    found = repeated(instructions(Stream(), FakeMesh(1), samples(torch.float32), recompute=OPS))
    assert "sin" in found and "add" not in found


@pytest.mark.parametrize(
    ("schedule", "zero"),
    list(zip([*composition.SCHEDULES, autopar.Schedule.parse(composition.OWN)], [0, 1, 3, 3, 2, 3, 0])),
    ids=lambda x: str(x)[:7].strip(),
)
def test_each_schedule_on_three_dimensions(schedule, zero):
    model = composition.Net(checkpointed=zero == 2, sequence_parallel=zero != 0)
    options = {"shardings": composition.PINS, "schedule": schedule, "zero": zero, "microbatches": 3, "recompute": OPS}
    assert_trains_alike(model, FakeMesh(pp=2, dp=2, tp=2), composition.batch(), steps=1, **options)


def on_real_ranks():
    composition.train(autopar.ProcessMesh(tp=2), "zb-h1", 0, OPS, sequence_parallel=True)
    composition.train(autopar.ProcessMesh(dp=2), "zb-v", 3, OPS)


def test_on_two_real_ranks():
    run_ranks(on_real_ranks, 2)


@pytest.mark.parametrize("middle", [control_flow.branch, control_flow.scan_in_loop])
def test_around_branches_and_loops(middle):
    control_flow.assert_alike(middle, FakeMesh(dp=3), rows=(2, 7), zero=3, recompute=OPS)


def test_sequence_parallelism_saves_the_shard_and_zero_3_no_weight():
    def kept(recompute):
        options = {"shardings": composition.PINS, "search": "none", "zero": 3, "recompute": recompute}
        program = instructions(composition.Net(False, True), FakeMesh(dp=2, tp=2), *composition.batch(), **options)
        return [x.producer for x in saved(program) if x.producer.op.module.startswith("blocks.1")]

    assert "all_gather" in {each.method for each in kept(False)}
    assert {each.method for each in kept(OPS)}.isdisjoint({"all_gather", "parameter"})


def test_a_frozen_parameter_may_still_change_before_the_backward_pass():
    class Shifted(Around):
        def __init__(self):
            super().__init__(None)
            self.shift = nn.Parameter(torch.ones(16), requires_grad=False)

        def forward(self, x):
            gate = self.gate(x)
            return self.down(gate.sin() * (gate + self.shift)).sum()

    reference = Shifted().double()
    model = autopar.compile(copy.deepcopy(reference), FakeMesh(1), strategy=Strategy(recompute=OPS))
    for each in (reference, model):
        loss = each(samples())
        with torch.no_grad():
            each.get_parameter("shift").add_(1)
        loss.backward()
    torch.testing.assert_close(whole(model.get_parameter("gate.weight").grad), reference.gate.weight.grad)


def test_a_module_named_ops_is_still_a_glob():
    model = nn.Sequential()
    model.ops = Around(swiglu).double()
    assert "addmm" in repeated(instructions(model, FakeMesh(1), samples(), recompute="ops"))


def test_compiled_by_inductor():
    model = prepared(Around(lambda gate, up: F.layer_norm(swiglu(gate, up), (16,))))
    assert_trains_alike(model, FakeMesh(1), (samples(),), steps=1, recompute=OPS, backend="inductor")


def test_the_cut_is_the_best_of_all_choices():
    chance = random.Random(0)
    for _ in range(60):
        sizes = [chance.choice([1, 2, 4, 8]) << 10 for _ in range(8)]
        recipes = {x: chance.sample(range(x), chance.randint(1, 2)) for x in range(2, 8) if chance.random() < 0.8}
        needed = chance.sample(range(8), 4)

        def price(chosen, sizes=sizes, recipes=recipes, needed=needed):
            kept = {*needed, *(operand for x in chosen for operand in recipes[x])} - set(chosen)
            return 16 * sum(sizes[x] for x in kept) + sum(sizes[x] + 1 for x in chosen)

        choices = (each for count in range(len(recipes) + 1) for each in itertools.combinations(recipes, count))
        assert price(min_cut.to_recompute(needed, recipes, sizes.__getitem__)) == min(map(price, choices))
