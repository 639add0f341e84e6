import dataclasses

import pytest

from autopar import Error, Strategy
from autopar.cli.options import Options
from autopar.cli.parsing import parse_count, parse_mesh, parse_pairs, read_literal, read_recompute, read_spec
from autopar.report.spelling import in_spec


@pytest.mark.parametrize("text", ["dp=2,tp=4", " DP = 2 , Tp=4 ", "dp=2 tp=4", "dp=2,\ttp=4,"])
def test_a_mesh_tolerates_case_and_spaces(text):
    assert list(parse_mesh(text).items()) == [("dp", 2), ("tp", 4)]


@pytest.mark.parametrize("text", ["", "dp", "dp=", "dp=0", "dp=-2", "dp=2.5", "dp=2,DP=2", "2x4", "0", "=2", "dp=2 4"])
def test_a_bad_mesh_is_refused(text):
    with pytest.raises(Error, match="--mesh"):
        parse_mesh(text)


def test_counts():
    assert [parse_count(text, "--batch") for text in (" 12 ", "8k", "8 K", "1_024")] == [12, 8192, 8192, 1024]
    assert parse_mesh(" 256 ") == 256
    for text in ("1,5", "1 2", "k", "9" * 5000):
        with pytest.raises(Error, match="--batch"):
            parse_count(text, "--batch")


def test_a_printed_layout_can_be_pinned():
    for spec in [("tp",), (None, "tp"), (("dp", "tp"), None, "sp")]:
        assert read_spec(in_spec(spec)) == spec
    assert read_spec("('TP', None)") == ("tp", None)
    assert read_spec("..., tp") == (..., "tp")


def test_pairs():
    texts = ["a=4", "b = 1e-5", "c=False", "d=sdpa", "e=[1, 2]"]
    assert parse_pairs(texts, "--set", "", read_literal) == {"a": 4, "b": 1e-5, "c": False, "d": "sdpa", "e": [1, 2]}
    with pytest.raises(Error, match="two values"):
        parse_pairs(["a=1", "a=2"], "--stage", "", int)
    assert [read_recompute(text) for text in ("TRUE", "false", "*.A, b")] == [True, False, ("*.A", "b")]


def test_every_field_of_the_strategy_has_a_flag():
    assert set(Strategy.model_fields) <= {field.name for field in dataclasses.fields(Options)}
