"""`generate` gives the stock tokens, logits and cache."""

import pytest

from autopar import FakeMesh
from tests.frontend.generation.models import assert_generates_alike, compiled, prompts, stock


@pytest.mark.parametrize(("mesh", "zero"), [(FakeMesh(tp=2), 0), (FakeMesh(pp=2), 0), (FakeMesh(dp=2), 3)], ids=str)
def test_two_programs_serve_every_way_of_decoding(mesh, zero):
    reference = stock()
    model = compiled(reference, mesh, zero=zero)
    assert_generates_alike(model, reference, prompts())
    assert_generates_alike(model, reference, prompts(3, 9, padded=False), do_sample=True, top_k=20)
    assert_generates_alike(model, reference, prompts(3, 4), num_beams=3, num_return_sequences=2)
    assert model.compiles == 2
