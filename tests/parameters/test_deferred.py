"""Deferred construction against ordinary construction with the same seed, bit for bit."""

import copy
import pickle
import threading

import numpy
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from autopar.errors import Error
from autopar.parameters.deferred import deferred_init, history, is_deferred, replay
from autopar.torch_private import tree_leaves

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def tensors_of(built):
    if not isinstance(built, nn.Module):
        return {str(index): tensor for index, tensor in enumerate(tree_leaves(built))}
    attributes = {
        f"{prefix}.{name}": value
        for prefix, module in built.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return dict(built.named_parameters(remove_duplicate=False)) | dict(built.named_buffers()) | attributes


def assert_same(actual, expected):
    assert expected and actual.keys() == expected.keys()
    for name, value in actual.items():
        assert type(value) is torch.Tensor and value.dtype == expected[name].dtype, name
        assert torch.equal(value, expected[name]), name


def check(build, afterwards=lambda built: built):
    torch.manual_seed(3)
    expected = tensors_of(afterwards(build()))
    torch.manual_seed(3)
    with deferred_init():
        built = build()
    tensors = tensors_of(afterwards(built))
    for name, tensor in tensors.items():
        assert is_deferred(tensor) and tensor.is_meta, name
        assert tensor.requires_grad == expected[name].requires_grad, name
        assert isinstance(tensor, nn.Parameter) == isinstance(expected[name], nn.Parameter), name
    state = torch.get_rng_state()
    assert_same(dict(replay(tensors)), expected)
    assert torch.equal(torch.get_rng_state(), state)
    last = list(tensors)[-1]
    assert_same(dict(replay({last: tensors[last]})), {last: expected[last]})


def llama(**options):
    config = transformers.LlamaConfig(**SMALL, vocab_size=40, pad_token_id=5, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def initialisers():
    return [
        nn.init.trunc_normal_(torch.empty(30, 9), std=1.0, a=-1.0, b=1.0),
        nn.init.trunc_normal_(torch.zeros(8, 9)[2:5], a=1.0, b=2.0),
        nn.init.orthogonal_(torch.empty(3, 7)),
        nn.init.orthogonal_(torch.empty(7, 3), gain=2),
        nn.init.sparse_(torch.empty(6, 5), 0.5),
        nn.init.dirac_(torch.empty(4, 4, 3)),
        nn.init.eye_(torch.empty(3, 4)),
        nn.init.xavier_normal_(torch.empty(5, 4, dtype=torch.float64)),
    ]


def views():
    base = torch.randn(6, 8)
    row, before = base[2], base * 2
    base.t()[1].uniform_()
    row.add_(before[0])
    base[[0, 5], 3] = 7.0
    base[base < -1] = 0
    base.view(torch.int32)[4, 4] = 1
    grown = torch.empty(0)
    torch.add(base, 1, out=grown)
    return base, row, before, base.clone().t_().unsqueeze_(0), grown, torch.randn(3, dtype=torch.cfloat).conj()


def data_writes():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[0].weight.data.mul_(3)
    model[0].bias.data = torch.rand(7)
    model[1].weight.data = model[2].weight.data
    model[2].weight.data[1].zero_()
    model.table = torch.tensor([[1, 2], [3, 4]]) + torch.from_numpy(numpy.arange(2))
    return model


def values_read():
    rates = [rate.item() for rate in torch.linspace(0, 0.3, 3)] + torch.rand(2).tolist()
    picked = torch.randn(9).gt(0).nonzero()
    return torch.full((int(torch.randint(2, 9, ())),), sum(rates)), picked, torch.tensor(torch.rand(3).numpy())


def seeds():
    first = torch.rand(3)
    with torch.random.fork_rng():
        torch.manual_seed(11)
        forked = torch.rand(5), torch.full((1,), torch.initial_seed())
    own = torch.Generator().manual_seed(4)
    mixed = torch.randn(20, generator=own), torch.rand(2), torch.empty(3).normal_(generator=own)
    torch.poisson(torch.rand(50) * 30)
    after_poisson = torch.rand(2)
    torch.manual_seed(3)
    return first, forked, mixed, after_poisson, torch.randperm(9), torch.rand(3)


def copies():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12), 3, enable_nested_tensor=False)
    model.layers[1].linear1.reset_parameters()
    model.layers[2].mask = torch.ones(3, 3).tril()
    return copy.deepcopy(model)


def trial_forward():
    features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten())
    return nn.Sequential(features, nn.Linear(features(torch.randn(2, 1, 5, 5)).shape[1], 3))


BUILDS = {
    **{build.__name__: build for build in (initialisers, views, data_writes, values_read, seeds, copies, llama)},
    "trial_forward": trial_forward,
    "lstm": lambda: nn.LSTM(3, 4, 2).double(),
    "reparametrised": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)),
    "llama_bfloat16": lambda: llama(dtype=torch.bfloat16),
    "lora": lambda: lora(llama()),
    "swin": lambda: transformers.SwinModel(transformers.SwinConfig(embed_dim=6, depths=[1, 1], num_heads=[1, 2])),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**SMALL, image_size=8, patch_size=4)),
}


@pytest.mark.parametrize("name", BUILDS)
def test_replay_equals_ordinary_construction(name):
    check(BUILDS[name])


def initialise_again(model):
    nn.init.trunc_normal_(model.lm_head.weight, a=-1, b=1)
    nn.init.orthogonal_(model.model.layers[0].mlp.up_proj.weight)
    return model


@pytest.mark.parametrize("afterwards", [lambda model: model.to(torch.bfloat16), copy.deepcopy, initialise_again])
def test_changes_after_the_block_are_recorded(afterwards):
    check(llama, afterwards)


def test_adapters_added_after_the_block_have_real_values():
    torch.manual_seed(3)
    expected = tensors_of(lora(llama()))
    torch.manual_seed(3)
    with deferred_init():
        model = llama()
    tensors = tensors_of(lora(model))
    base = {name: tensor for name, tensor in tensors.items() if "lora_" not in name}
    assert_same(dict(replay(base)), {name: expected[name] for name in base})
    adapters = [tensor for name, tensor in tensors.items() if "lora_A" in name]
    assert len(adapters) == 4 and all(not tensor.is_meta and tensor.std() > 0 for tensor in adapters)


def test_tensors_from_before_the_block():
    def build(old):
        new = torch.rand(4) + old
        old.normal_()
        return new, torch.rand(4) * old

    olds = torch.ones(4), torch.ones(4)
    torch.manual_seed(0)
    expected = tensors_of(build(olds[0]))
    torch.manual_seed(0)
    with deferred_init():
        tensors = tensors_of(build(olds[1]))
    assert torch.equal(*olds)
    olds[1].zero_()
    assert_same(dict(replay(tensors)), expected)


def test_two_blocks_draw_different_numbers():
    values = []
    for _ in range(2):
        with deferred_init():
            values.append(torch.rand(8))
    assert values[0].tolist() != values[1].tolist()


def test_agree_gives_every_rank_the_first_one_s_weights():
    def build(rank):
        torch.manual_seed(rank)
        with deferred_init():
            first = torch.rand(4)
            torch.manual_seed(10 + rank)
            return {"first": first, "second": torch.rand(4), "constant": torch.ones(2)}

    sent = []
    expected = dict(replay(build(0), lambda state: sent.append(state) or state))
    assert len(sent) == 2
    for names in (["first", "second"], ["second"], ["constant"]):
        tensors, received = build(1), list(sent)
        values = replay({name: tensors[name] for name in names}, lambda _, received=received: received.pop(0))
        assert not received
        assert_same(dict(values), {name: expected[name] for name in names})


def test_replay_holds_one_tensor_at_a_time(monkeypatch):
    with deferred_init():
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
        for layer in model:
            nn.init.normal_(layer.weight)
    model.double()
    allocate, seen, alive = history._allocate, [], []

    def watched(storage, clear):
        memory = allocate(storage, clear)
        seen.append(StorageWeakRef(memory))
        alive.append(sum(not reference.expired() for reference in seen))
        return memory

    monkeypatch.setattr(history, "_allocate", watched)
    for _, value in replay(tensors_of(model)):
        seen.append(StorageWeakRef(value.untyped_storage()))
        del value
    assert len(alive) == 24  # Each draw ran once.
    assert max(alive) == 1


def test_a_model_beyond_any_memory_gives_its_rotary_buffer_without_drawing():
    config = transformers.LlamaConfig(**SMALL | {"intermediate_size": 2**40}, vocab_size=2**40)
    with deferred_init():
        model = transformers.LlamaForCausalLM(config)
    expected = type(model.model.rotary_emb)(config).inv_freq
    assert_same(dict(replay({"rotary": model.model.rotary_emb.inv_freq})), {"rotary": expected})


def test_unwritten_memory_reads_as_zero():
    with deferred_init():
        partial = torch.empty(3)
        partial[1] = 5
        tensors = {"partial": partial, "empty": torch.empty(2)}
    assert_same(dict(replay(tensors)), {"partial": torch.tensor([0.0, 5, 0]), "empty": torch.zeros(2)})


def test_what_has_no_value_is_refused():
    with deferred_init():
        meta, weight = torch.ones(2, device="meta"), torch.ones(2)
    with pytest.raises(Error, match="'lost' was not made under"):
        replay({"lost": meta + weight})
    with pytest.raises(Error, match="no value to give"):
        weight.copy_(meta)
    with pytest.raises(Error, match="cannot be pickled"):
        pickle.dumps(weight)


def test_blocks_in_two_threads_leave_torch_as_it_was():
    before, entered, ended, made = dict(vars(nn.init)), threading.Event(), threading.Event(), []

    def build():
        with deferred_init():
            entered.set()
            ended.wait(10)
            made.append(nn.init.trunc_normal_(torch.empty(50), a=1.0, b=2.0))

    with deferred_init():
        (other := threading.Thread(target=build)).start()
        entered.wait(0.2)
    ended.set()
    other.join()
    assert vars(nn.init) == before
    assert all(1 <= value <= 2 for value in made[0].tolist())
