import json
import re
import subprocess
import sys

import pytest

from autopar import Cluster, Plan
from tests.cli.commands import EXAMPLES, MEGATRON, SMALL, TOYS, attempt, autopar, refusal

PLAIN = f"{TOYS}:plain"
TWO = f"{SMALL} --set layers=2 --mesh pp=2,dp=2,tp=2 {MEGATRON}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "plan.json"
    flags = "--microbatches 2 --schedule ZB-H1 --zero 1 --recompute blocks.0 --stage blocks.1=1 --param-dtype BF16"
    screen = autopar(f"plan {TWO} {flags} --memory-limit '2 gib' --optimizer sgd --cluster H100 --save {path}")
    return path, screen


def test_help_does_not_import_torch():
    script = """
import sys
from autopar.cli import main
for words in ([], ["plan"], ["dump"], ["verify"], ["run"], ["calibrate"]):
    try:
        main([*words, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert "torch" not in sys.modules
"""
    assert "--mesh" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


def test_flags_reach_the_plan(saved):
    plan = Plan.load(saved[0])
    wanted = {"microbatches": 2, "schedule": "zb-h1", "zero": 1, "recompute": ["blocks.0"], "param_dtype": "bfloat16"}
    wanted |= {"memory_limit": 2 << 30, "optimizer": "sgd"}
    assert wanted.items() <= plan.strategy.model_dump(mode="json").items()
    assert (plan.tensors["tokens"].shape, plan.tensors["head.weight"].shape) == ((4, 6), (32, 16))
    assert plan.tensors["blocks.1.down.weight"].spec == (None, "tp")
    assert (plan.stages["blocks.1"], plan.cluster.name) == (1, "h100")


def test_a_plan_fits_one_screen_and_reads_the_same_from_its_file(saved):
    path, screen = saved
    assert len(screen.splitlines()) <= 45
    assert screen.startswith(autopar(f"plan {path}"))
    assert re.search(r"blocks\.\{0-1\}\.up\.weight +\[64, 16\] \(tp, -\)", screen)
    calls = [call for call in Plan.load(path).collectives if (call.kind, call.mesh_dim) == ("send", "pp")]
    assert re.search(rf"send over pp .* in {len(calls)} calls", screen)


def test_why_leads_to_the_pin(saved):
    answer = autopar(f"plan {saved[0]} --why *.up.bias")
    assert "blocks.0.up.bias" in answer and "'*.up.weight'" in answer and "1 more" in answer


def test_the_difference_of_two_plans(saved, tmp_path):
    assert autopar(f"plan {saved[0]} --diff {saved[0]}") == "The plans are the same.\n"
    autopar(f"plan {PLAIN} --mesh dp=2 --zero 0 -o {tmp_path}/a.json")
    table = autopar(f"plan {PLAIN} --mesh dp=2 --zero 3 --diff {tmp_path}/a.json")
    assert re.search(r"zero +3 +0\n", table) and re.search(r"first\.weight .*stored \(dp, -\)", table)
    assert "mesh" not in table


def test_a_saved_plan_is_followed_and_brings_its_mesh(saved):
    dump = json.loads(autopar(f"dump {SMALL} --set layers=2 --plan {saved[0]} --format JSON"))
    assert dump["mesh"] == {"pp": 2, "dp": 2, "tp": 2} and dump["strategy"]["schedule"] == "zb-h1"
    assert "another model" in refusal(f"dump {PLAIN} --plan {saved[0]}")


def test_files_saved_in_other_ways_read_the_same(saved, tmp_path):
    def respell(source, target):
        text = json.dumps(json.loads(source.read_text()), sort_keys=True, indent="\t")
        target.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return target

    other = respell(saved[0], tmp_path / "plan.json")
    assert autopar(f"plan {other} --diff {saved[0]}") == "The plans are the same.\n"
    assert autopar(f"plan {other}") == autopar(f"plan {saved[0]}")
    Cluster.resolve("a100").save(tmp_path / "cluster.json")
    cluster = respell(tmp_path / "cluster.json", tmp_path / "my cluster.json")
    assert autopar(f"plan {PLAIN} --mesh dp=2 --cluster '{cluster}'") == autopar(
        f"plan {PLAIN} --mesh dp=2 --cluster a100"
    )


def test_verify_ends_with_figures_and_can_fail():
    out = autopar(f"verify {TWO} --dtype float64")
    assert float(re.search(r"largest error +(\S+),", out)[1]) < 1e-12 and "match one device" in out
    assert "tolerance" in refusal(f"verify {SMALL} --set layers=1 --mesh dp=2,tp=2 {MEGATRON} --tolerance 1e-12")


def test_a_functions_options_hold_unless_a_flag_replaces_them():
    assert "microbatches=3, zero=2" in autopar(f"verify {TOYS}:with_target --mesh dp=2 --zero 2")


def test_a_config_is_enough_to_plan():
    sizes = "--set num_hidden_layers=1 --batch 8 --seq 4k --cluster h100 --search none"
    out = autopar(f"plan hf:{EXAMPLES}/configs/llama3-8b --mesh dp=8 {sizes}")
    assert re.search(r"down_proj\.weight +\[4096, 14336\]", out)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"plan {PLAIN}", "no mesh"),
        (f"plan {PLAIN} --mesh dp=two", "'two'"),
        (f"plan {PLAIN} --mesh dp=1000,tp=1000", "at most"),
        ("plan nowhere.py:build --mesh 2", "nowhere.py"),
        ("plan nowhere.json", "nowhere.json"),
        ("plan hf:./nowhere --mesh 2", "config.json"),
        (f"plan {TOYS}:plane --mesh 2", "'plain'"),
        (f"plan {PLAIN} --mesh tp=2 --shard frist.weight=tp,-", "'first.weight'"),
        (f"plan {PLAIN} --mesh tp=2 --shard first.weight=tq,-", "'tp'"),
        (f"plan {PLAIN} --mesh tp=2 --shard first.weight", "--shard"),
        (f"plan {PLAIN} --mesh pp=2 --stage second=2", "out of range"),
        (f"plan {PLAIN} --mesh 2 --schedule 1f2b", "'1f1b'"),
        (f"plan {PLAIN} --mesh 2 --zero 4", "zero=4"),
        (f"plan {PLAIN} --mesh 2 --dtype int8", "--dtype"),
        (f"plan {PLAIN} --mesh 2 --memory-limit lots", "'lots'"),
        (f"plan {PLAIN} --mesh 2 --cluster h1000", "'h100'"),
        (f"plan {PLAIN} --mesh 2 --cluster {TOYS}", "not valid JSON"),
        (f"plan {PLAIN} --mesh 2 --plan {TOYS}", "not valid JSON"),
        (f"plan {PLAIN} --mesh dp=2 --why firts.bias", "'first.bias'"),
        (f"plan {PLAIN} --mesh dp=2 --batch 3", "batch"),
        ("plan a.json --zero 3", "flags cannot change"),
        (f"plan {TOYS}:failing --set how=raises --mesh 2", 'raise KeyError("no such data")'),
        (f"plan {TOYS}:misshapen --mesh dp=2", "toys.py"),
        (f"dump {PLAIN} --mesh dp=2 --rank 2", "Rank 2"),
        (f"dump {PLAIN} --mesh dp=2 --rank 0 --format html", "--rank"),
        (f"dump {PLAIN} --mesh dp=2 --after partiton", "partition"),
        (f"dump {PLAIN} --mesh dp=2 --module frist", "'first'"),
        (f"dump {PLAIN} --mesh dp=2 --phase forwards", "'forward'"),
        (f"dump {PLAIN} --mesh dp=2 -o /nowhere/at/all.txt", "no folder"),
        (f"run {PLAIN} --mesh dp=17", "at most 16"),
        (f"run {PLAIN} --mesh dp=513 --fake", "at most 512"),
        (f"run {PLAIN} --mesh dp=2 --fake --optimizer 12", "adamw"),
        (f"verify {PLAIN} --mesh 1024", "at most 512"),
    ],
    ids=lambda text: text.replace(TOYS, "toys.py"),
)
def test_a_mistake_gives_one_message(line, cause):
    assert cause in refusal(line)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in refusal(f"plan hf:{EXAMPLES}/configs/llama3-8b --mesh 8")


def test_an_unknown_flag_and_the_traceback_on_request(monkeypatch):
    assert attempt(f"plan {PLAIN} --mseh 2").status == 2
    monkeypatch.setenv("AUTOPAR_TRACEBACK", "1")
    assert "Traceback" in attempt(f"plan {TOYS}:failing --set how=raises --mesh 2").err
