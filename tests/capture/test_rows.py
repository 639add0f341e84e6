"""`list(x)` keeps the number of rows symbolic only where nothing can tell it from a real list."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import autopar
from tests.reference import prepared


def caught(rows):
    try:
        return torch.stack(rows) * len(rows)
    except BaseException:
        return torch.stack(rows)


def printed(rows):
    x = torch.cat(rows)
    logging.getLogger(__name__).debug(f"joined {x.shape[0]} rows")
    return x


def looked_up(rows):
    x, found = torch.cat(rows), []
    print(found.append({"6": 2, "8": 3}.get(f"{x.shape[0]}", 1)))
    return x * found[0]


SYMBOLIC = {
    "cat": torch.cat,
    "cat along the last": lambda rows: torch.cat(rows, dim=-1),
    "stack": lambda rows: torch.stack(rows, 1) if rows else None,
    "size in a message": printed,
}
FIXED = {
    "len": lambda rows: torch.cat(rows) / len(rows),
    "index": lambda rows: rows[-1],
    "concatenation": lambda rows: torch.cat([torch.ones(2, 3), *rows]),
    "method": lambda rows: (rows.reverse(), torch.cat(rows))[1],
    "pytree": lambda rows: torch.cat(tree_map_only(torch.Tensor, lambda x: x.cumsum(0), rows)),
    "other function": torch.vstack,
    "caught": caught,
    "size as a key": looked_up,
}


class Listing(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.linear, self.join = nn.Linear(3, 3), join

    def forward(self, x):
        rows = list(self.linear(x))
        return self.join(rows), rows


def loss_of(output, target=None):
    return output[0].cumsum(0).sum() + output[0].square().sum()


def compiles_to_match(reference, counts):
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2), loss_fn=loss_of)
    for x in (torch.randn(samples, 2, 3) for samples in counts):
        output, expected = model.step(x, return_output=True)[1], reference(x)
        torch.testing.assert_close(output, expected)
        assert type(output[1]) is list
        loss_of(expected).backward()
    torch.testing.assert_close(model.linear.weight.grad, reference.linear.weight.grad, rtol=1e-4, atol=1e-4)
    return model.compiles


@pytest.mark.parametrize("name", [*SYMBOLIC, *FIXED])
def test_equal_to_eager_mode(name):
    assert compiles_to_match(Listing((SYMBOLIC | FIXED)[name]), (2, 3, 4)) == (2 if name in SYMBOLIC else 3)
    assert "list" not in globals()


def test_a_returned_list_takes_gradients():
    reference = Listing(torch.cat)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2))
    for x in (torch.randn(samples, 2, 3) for samples in (2, 3, 4)):
        for each in (model, reference):
            each(x)[1][-1].square().sum().backward()
    torch.testing.assert_close(model.linear.weight.grad, reference.linear.weight.grad)


class Comparing(Listing):
    def forward(self, x):
        joined, rows = super().forward(x)
        return joined * (1 + is_list([x]) + is_list(rows)), rows


def is_list(value):
    return type(value) is list


def test_the_name_is_the_builtin_where_it_is_not_called():
    compiles_to_match(Comparing(torch.cat), (2, 3))


def test_llava_takes_any_number_of_images():
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, text = CLIPVisionConfig(image_size=4, patch_size=2, **sizes), LlamaConfig(vocab_size=32, **sizes)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=31, vision_feature_layer=-1)
    reference = prepared(LlavaForConditionalGeneration(config))
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2))
    for samples, images, length in [(4, 2, 9), (5, 3, 12), (6, 6, 7), (3, 2, 10), (4, 4, 8)]:
        ids = torch.randint(31, (samples, length))
        ids[:images, 1:5] = 31
        batch = {"input_ids": ids, "labels": ids.clone(), "pixel_values": torch.randn(images, 3, 4, 4).double()}
        (expected := reference(**batch).loss).backward()
        torch.testing.assert_close(model.step(**batch), expected)
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-5, atol=1e-5)
    assert model.compiles == 2
