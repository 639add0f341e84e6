"""`inputs="per_rank"` against DDP on real ranks, and against one device on a fake mesh."""

import copy
import inspect
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import autopar
from autopar import FakeMesh, ProcessMesh, Strategy
from autopar.passes import lowered
from tests.ranks import run_ranks
from tests.reference import llama, prepared, text_batch, whole

slow = pytest.mark.skipif(os.environ.get("AUTOPAR_SLOW") != "1", reason="set AUTOPAR_SLOW=1")


def per_rank(**fields):
    return Strategy(inputs="per_rank", **fields)


class Towers(nn.Module):
    """Each argument takes its own path. The head is tied to the embedding, and `spare` is never used."""

    def __init__(self, norm=False):
        super().__init__()
        self.embedding, self.spare = nn.Embedding(11, 8), nn.Linear(8, 8)
        self.vision = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8))
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.norm, self.scale = nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Parameter(torch.ones(11))

    def forward(self, ids, images=None, backwards=False):
        x = self.embedding(ids)
        x = x if images is None else x + self.vision(images).mean(0)
        for layer in reversed(self.layers) if backwards else self.layers:
            x = layer(x).tanh()
        logits = F.linear(self.norm(x.flatten(0, 1)).view_as(x), self.embedding.weight)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), ids.flatten()), "logits": logits}


def towers(norm=False):
    torch.manual_seed(0)
    return prepared(Towers(norm))


def batch(rank, step):
    """No rank has images at first; then the second, then both, and then the first, which also reverses the layers."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    found = {"ids": torch.randint(11, ((4, 1, 4, 2)[step] if rank else 4, 3 + rank), generator=generator)}
    if [False, rank == 1, True, rank == 0][step]:
        found["images"] = torch.randn(2 + rank, 5, generator=generator, dtype=torch.float64)
    return found | ({"backwards": True} if (step, rank) == (3, 0) else {})


def by_step(model, inputs, _):
    if isinstance(model, autopar.CompiledModel):
        return model.step(**inputs)
    (loss := model(**inputs)["loss"]).backward()
    return loss


def by_a_loss_outside(model, inputs, rank):
    """The ranks differentiate different outputs, so one runs its forward pass again and the other does not."""
    output = model(**inputs)
    (loss := output["logits"].square().mean() if rank else output["loss"]).backward()
    return loss


def train(model, rank, work, batches):
    """Weight decay shows whether a parameter without a gradient was left alone."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1), []
    for inputs in batches:
        optimizer.zero_grad()
        seen.append(work(model, inputs, rank).detach())
        seen.append([None if p.grad is None else whole(p.grad).clone() for p in model.parameters()])
        optimizer.step()
    with torch.no_grad():
        seen.append(model.eval()(**batches[0])["logits"])
    return seen, [whole(x).detach() for x in (*model.parameters(), *model.buffers())]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


def against_ddp(build, sizes, fields, work, batch_of, steps):
    model = autopar.compile(build(), ProcessMesh(**sizes), strategy=per_rank(**fields))
    batches = [batch_of(model.data_rank, step) for step in steps]
    ddp = DistributedDataParallel(build(), process_group=model.data_group, find_unused_parameters=True)
    assert_same(train(model, model.data_rank, work, batches), train(ddp, model.data_rank, work, batches))
    return model


def on_towers(sizes, fields, work=by_step, norm=False, steps=range(4)):
    lowered._SMALLEST = 256  # so that there are several groups and buckets
    return against_ddp(lambda: towers(norm), sizes, fields, work, batch, steps)


def parameters_outside():
    """A rank's own logits meet a sharded parameter in eager code, and so does a penalty on a weight that it shares."""
    mesh, rank = ProcessMesh(dp=2), dist.get_rank()
    models = autopar.compile(towers(), mesh, strategy=per_rank(zero=3)), towers()
    for model in models:
        logits = model(**batch(rank, 0))["logits"]
        loss = (logits.mean((0, 1)) * model.scale).exp().sum() + (rank + 1) * model.layers[0].weight.square().sum()
        loss.backward()
    for found, plain in zip(*(model.parameters() for model in models)):
        if plain.grad is not None:
            dist.all_reduce(plain.grad)
            assert_same(whole(found.grad), plain.grad / 2)


def refusals():
    """Each is raised on both ranks, and the model works afterwards."""

    class Picky(nn.Linear):
        def forward(self, x, branch=False):
            return super().forward(x if not branch or x.sum() > 0 else -x).sum()

    rank, x = dist.get_rank(), torch.ones(2, 3)
    model = autopar.compile(Picky(3, 3), ProcessMesh(dp=2), strategy=per_rank(zero=3))
    for _ in range(2):  # before the first plan, and after it
        with pytest.raises(autopar.Error, match="test_per_rank"):
            model.step(x, branch=rank == 1)
        model.step(x)
    with pytest.raises(autopar.Error, match="disagree on the call"):
        model.step(x) if rank else model.evaluate(x)
    model.bias.requires_grad_(rank == 0)
    with pytest.raises(autopar.Error, match="the parameter 'bias'"):
        model.step(x)
    model.requires_grad_()
    with pytest.raises(autopar.Error, match=r'inputs="per_rank"'):
        DistributedDataParallel(model)
    with pytest.raises(autopar.Error, match="AutoparStrategy"):
        DistributedDataParallel(nn.Sequential(model))(x)


def two_data_ranks():
    on_towers({"dp": 2}, {"zero": 3}, norm=True)
    on_towers({"dp": 2}, {"zero": 3, "microbatches": 2, "reduce_every": "microbatch"}, steps=[2, 1])
    on_towers({"dp": 2}, {"zero": 3}, by_a_loss_outside, steps=[1, 1, 3])
    on_towers({"dp": 2}, {"zero": 0}, by_a_loss_outside, norm=True, steps=[1, 0])
    parameters_outside()
    refusals()


def test_two_data_ranks_match_ddp():
    run_ranks(two_data_ranks, 2, timeout=280)


def llava():
    from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = LlavaConfig(vision_config=vision, text_config=llama(1).config, image_token_id=130, image_seq_length=4)
    return prepared(LlavaForConditionalGeneration(config))


def llava_batch(rank, step):
    images, generator = [(3, 0), (1, 2)][step][rank], torch.Generator().manual_seed(10 * step + rank)
    ids = torch.randint(130, (3, 7 + rank), generator=generator)
    ids[:images, 1:5] = 130
    pixels = {"pixel_values": torch.randn(images, 3, 8, 8, generator=generator).double()} if images else {}
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 130, -100), "use_cache": False, **pixels}


def unequal_images():
    lowered._SMALLEST = 4096
    against_ddp(llava, {"dp": 2}, {"zero": 3}, by_step, llava_batch, range(2))


def test_llava_with_unequal_numbers_of_images():
    run_ranks(unequal_images, 2, timeout=280)


def mixtral(**config):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 131, "num_hidden_layers": 2, "num_local_experts": 4, "experts_implementation": "eager"}
    return prepared(MixtralForCausalLM(MixtralConfig(**sizes, **config, use_cache=False)))


def texts(rank, step):
    return text_batch(2 + 2 * (rank % 2), 5 + rank, 10 * step + rank)


def on_experts(sizes, fields, work=by_step, **config):
    lowered._SMALLEST = 4096
    model = against_ddp(lambda: mixtral(**config), sizes, fields, work, texts, [0, 1])
    assert any(each.kind == "all_to_all" and each.mesh_dim == "ep" for each in model.plan.collectives)
    return model


def by_backward(model, inputs, _):
    (loss := model(**inputs).loss).backward()
    return loss


def sharded_experts():
    model = on_experts({"ep": 2}, {"zero": 3, "microbatches": 2}, output_router_logits=True)
    with pytest.raises(autopar.Error, match="equally many micro-batches"):
        model.step(**text_batch(1 + dist.get_rank()))
    model, plain = on_experts({"ep": 2}, {"zero": 0}, by_backward), mixtral().eval()
    plain.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})
    prompt, options = texts(model.data_rank, 0)["input_ids"], {"max_new_tokens": 2 + 2 * model.data_rank}
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


@slow
def test_experts_are_sharded_and_each_rank_sends_its_own_tokens():
    run_ranks(sharded_experts, 2, timeout=280)


def four_ranks():
    on_experts({"dp": 2, "ep": 2}, {"zero": 2})
    on_experts({"pp": 2, "ep": 2}, {"microbatches": 2})
    on_towers({"pp": 2, "dp": 2}, {"zero": 3, "microbatches": 2}, steps=[0, 1, 2])
    on_towers({"pp": 2, "dp": 2}, {"zero": 0}, by_a_loss_outside, steps=[1, 0])
    on_towers({"dp_replicate": 2, "dp_shard": 2}, {}, steps=[1, 3])
    on_towers({"dp": 2, "cp": 2}, {"zero": 3}, steps=[1, 3])
    model = on_towers({"tp": 2, "dp": 2}, {"zero": 3})
    with pytest.raises(autopar.Error, match="within one data rank"):
        model.evaluate(**batch(dist.get_rank() // 2, 0))


@slow
def test_data_ranks_of_several_processes_match_ddp():
    run_ranks(four_ranks, 4, timeout=290)


@pytest.mark.parametrize("penalised", [False, True])
def test_experts_stay_replicated_if_anything_else_reads_their_weights(penalised):
    from tests.passes.test_experts import mixture, samples

    plain, x = mixture(), samples()

    def loss_fn(output, _):
        return output.sum() + sum(p.square().sum() for p in model.parameters() if p.ndim == 3 and penalised)

    model = plain
    loss_fn(plain(x), None).backward()
    model = autopar.compile(mixture(), FakeMesh(ep=2), loss_fn=loss_fn, strategy=per_rank(zero=0))
    model.step(x)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert any(each.kind == "all_to_all" for each in model.plan.collectives) is not penalised


@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}])
def test_on_a_fake_mesh_every_data_rank_makes_the_call(sizes):
    plain, inputs = llama(), text_batch(rows=2)
    model = autopar.compile(copy.deepcopy(plain), FakeMesh(**sizes), strategy=per_rank(zero=3))
    assert_same(model.step(**inputs), by_step(plain, inputs, 0).detach())
    for found, expected in zip(model.parameters(), plain.parameters()):
        assert_same(found.grad, expected.grad)
    assert {each.phase for each in model.plan.collectives if each.mesh_dim == "dp" and each.kind != "all_gather"} == {
        "gradients"
    }


def test_what_cannot_be_per_rank_is_refused():
    with pytest.raises(autopar.Error, match="device count"):
        autopar.compile(towers(), FakeMesh(4), strategy=per_rank())
    model = autopar.compile(towers(), FakeMesh(dp=2), strategy=per_rank(), shardings={"scale": ("dp",)})
    with pytest.raises(autopar.Error, match="leave that dimension out"):
        model.step(**batch(0, 0))


def test_the_forward_has_the_originals_signature_and_may_be_wrapped():
    plain, inputs, calls = towers(), batch(0, 0), []
    model = autopar.compile(copy.deepcopy(plain), FakeMesh(dp=2))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    inner = model.forward
    model.forward = lambda **kwargs: calls.append(None) or 2 * inner(**kwargs)["loss"]
    for _ in range(2):
        assert_same(model(**inputs), 2 * plain(**inputs)["loss"])
    assert (len(calls), model.compiles) == (2, 1)
    with pytest.raises(autopar.Error, match="wrapped"):
        model.step(**inputs)
    model.forward = inner
    assert_same(model.step(**inputs), plain(**inputs)["loss"].detach())
