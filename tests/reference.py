"""The independent answer: the same script on one device, with the whole batch."""

import copy

import torch

import autopar

LLAMA_PINS = {
    "*embed_tokens.weight": ("tp", None),
    "*.[qkv]_proj.weight": ("tp", None),
    "*.o_proj.weight": (None, "tp"),
    "*.gate_proj.weight": ("tp", None),
    "*.up_proj.weight": ("tp", None),
    "*.down_proj.weight": (None, "tp"),
    "lm_head.weight": ("tp", None),
}
GPT2_PINS = {
    "*.wte.weight": ("tp", None),
    "*.c_attn.weight": (None, "tp"),
    "*.c_fc.weight": (None, "tp"),
    "*.c_proj.weight": ("tp", None),
}


def prepared(model):
    """In float64, with no bias or gain left at its neutral value."""
    with torch.no_grad():
        for parameter in model.double().parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def llama(layers=2, heads=4, key_heads=2, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 48, "vocab_size": 131} | config
    config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=key_heads, **sizes)
    return prepared(LlamaForCausalLM(config))


def gpt2(layers=2, dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    config = GPT2Config(n_layer=layers, n_embd=32, n_head=4, vocab_size=131, bos_token_id=0, eos_token_id=0, **dropouts)
    return prepared(GPT2LMHeadModel(config))


def text_batch(rows=8, length=9, seed=0):
    """Padded rows, with the padding and some more labels masked."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(131, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    labels = ids.masked_fill(~mask | (torch.rand(rows, length, generator=generator) < 0.2), -100)
    labels[0, 1] = ids[0, 1]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def plain_loss(model, args, kwargs, target=None, loss_fn=None):
    output = model(*args, **kwargs)
    return loss_fn(output, target) if loss_fn else output if isinstance(output, torch.Tensor) else output.loss


def assert_close(actual, expected, name, tolerance):
    assert (actual is None) == (expected is None), f"{name}: only one of the two is None"
    if expected is not None:
        torch.testing.assert_close(
            whole(actual), expected, rtol=tolerance, atol=tolerance, msg=lambda m: f"{name}: {m}"
        )


def assert_trains_alike(model, mesh, args=(), kwargs=None, target=None, steps=3, tolerance=1e-9, **options):
    """Compares the loss, every gradient, every buffer and the weights at each SGD step; returns the compiled model.

    `options` go to `compile`, or to its `Strategy`. Hugging Face takes its losses and norms in float32, so its models
    need a tolerance near 1e-5.
    """
    kwargs, reference = kwargs or {}, copy.deepcopy(model)
    fields = {name: options.pop(name) for name in list(options) if name in autopar.Strategy.model_fields}
    options.setdefault("strategy", autopar.Strategy(**fields))
    compiled = autopar.compile(model, mesh, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (reference, compiled)]
    for _ in range(steps):
        expected = plain_loss(reference, args, kwargs, target, options.get("loss_fn"))
        expected.backward()
        assert_close(compiled.step(*args, target=target, **kwargs), expected.detach(), "loss", tolerance)
        for name, parameter in reference.named_parameters():
            assert_close(compiled.get_parameter(name).grad, parameter.grad, f"gradient of {name}", tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name, tensor in [*reference.named_parameters(), *reference.named_buffers()]:
            found = (
                compiled.get_parameter(name) if isinstance(tensor, torch.nn.Parameter) else compiled.get_buffer(name)
            )
            assert_close(found.detach(), tensor.detach(), name, tolerance)
    return compiled
