"""Padded batches, and what a compiled model did with them."""

import copy

import torch

import autopar
from tests.reference import assert_close, plain_loss

LENGTHS = (12, 3, 7, 5, 9, 2, 4, 6)


def padded(lengths=LENGTHS, length=12, side="right", prompt=0, seed=0):
    """The first `prompt` tokens of each sample have no label."""
    ids = torch.randint(3, 131, (len(lengths), length), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(length) < torch.tensor(lengths, dtype=torch.int64).view(-1, 1)
    mask = mask.flip(1) if side == "left" else mask
    labels = ids.masked_fill(~mask | (mask.cumsum(1) <= prompt), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def compiled(model, mesh, skip_padding=True, **options):
    fields = {name: options.pop(name) for name in list(options) if name in autopar.Strategy.model_fields}
    return autopar.compile(model, mesh, strategy=autopar.Strategy(skip_padding=skip_padding, **fields), **options)


def is_packed(model, rank=0):
    return any("token_slots" in program.code for program in model.program(rank).values())


def assert_same_gradients(model, reference, tolerance=1e-5):
    for name, parameter in reference.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad, name, tolerance)
    model.zero_grad(), reference.zero_grad()


def assert_like_eager(model, mesh, *batches, packed=True, tolerance=1e-5, **options):
    """Returns the compiled model. Hugging Face takes its losses and norms in float32."""
    reference, model = copy.deepcopy(model), compiled(model, mesh, **options)
    for batch in batches:
        expected = plain_loss(reference, (), batch)
        expected.backward()
        assert_close(model.step(**batch), expected.detach(), "loss", tolerance)
        assert_same_gradients(model, reference, tolerance)
        assert packed is None or is_packed(model) == packed, model.plan.padding
    return model
