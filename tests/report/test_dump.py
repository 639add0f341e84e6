import ast
import json
import re
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import pytest

from autopar import Plan
from autopar.passes.chain import CHAIN
from autopar.report.listing import label, pattern
from tests.cli.commands import MEGATRON, SMALL, TOYS, attempt, autopar
from tests.cli.toys import HOSTILE, WORSE

THREE = f"{SMALL} --set layers=3 --mesh pp=2,dp=2,tp=2 {MEGATRON} --zero 1 --microbatches 2 --stage blocks.2=1"
ATTACK = f"{TOYS}:hostile --mesh dp=2,tp=2 --shard *.weight=tp,-"


@pytest.fixture(scope="module")
def nodes():
    return json.loads(autopar(f"dump {THREE} --format json"))["nodes"]


def test_names_of_numbered_modules():
    assert pattern("a.12.fc1.layer_3") == "a.*.fc1.layer_*"
    assert label([f"a.{outer}.b.7" for outer in (10, 0, 1, 2, 5, 9)]) == "a.{0-2,5,9-10}.b.7"


def test_json_is_a_whole_graph_with_its_layouts(nodes):
    made = {}
    for node in nodes:
        assert made.keys() >= set(node["operands"])
        for result in node["results"]:
            assert result["name"] not in made
            made[result["name"]] = result | node
    weight = made["blocks.2.up.weight"]
    assert (weight["shape"], weight["dims_mapping"], weight["pipeline_ranks"]) == ([64, 16], [2, -1], [1])
    update = made["blocks.2.up.weight'"]
    assert "dp" in str(update["spec"]) and [each["kind"] for each in update["reshards"]] == [
        "reduce_scatter",
        "all_gather",
    ]
    # Megatron's two sums a block, each of one row of one micro-batch: 6 tokens of 16 floats.
    sums = [
        each for node in nodes if node["phase"] == "forward" for each in node["reshards"] if each["mesh_dim"] == "tp"
    ]
    assert [each["bytes"] for each in sums if each["kind"] == "all_reduce"] == [6 * 16 * 4] * 6


def test_folding_loses_nothing(nodes):
    def census(nodes):
        found = Counter()
        for node in nodes:
            results = [(result["shape"], result["spec"], result["partial"]) for result in node["results"]]
            found.update(str((name, node["phase"], node["op"], results, node["reshards"])) for name in node["modules"])
        return found

    folded = json.loads(autopar(f"dump {THREE} --format json --fold"))["nodes"]
    assert census(folded) == census(nodes)
    assert len(folded) < len(nodes) / 2


def test_text_folds_and_narrows():
    text = autopar(f"dump {THREE} --module blocks.*.up --phase Forward")
    assert [line for line in text.splitlines()[1:] if line[:1].strip()] == ["== forward ==", "blocks.{0-2}.up  x3"]
    assert re.search(r"\.weight = parameter\(\) +f32\[64, 16\] +\(tp, -\) +pp=0-1\n", text)


def test_the_graph_after_each_pass():
    dump = f"dump {TOYS}:plain --mesh pp=2 --search none --stage second=1"
    texts = {run.__name__: attempt(f"{dump} --after {run.__name__} --timings") for run in CHAIN}
    assert "rank.send" not in texts["partition"].out and "rank.send" in texts["stage_cut"].out
    assert "torch.ops.aten.reshape" in texts["in_place"].out
    assert "torch.ops.aten.reshape" not in texts["use_methods"].out
    timed = [line.split()[-3] for line in texts["partition"].err.splitlines() if line.endswith("s")]
    assert {"capture", "plan", *texts} <= set(timed)


def test_a_ranks_programs_are_python():
    source = autopar(f"dump {THREE} --rank 5")
    names = [function.name for function in ast.parse(source).body]
    assert {"forward_1", "backward_1"} <= set(names) and "forward_0" not in names
    assert "# blocks.2.up  transformer.py:" in source and "blocks.0" not in source


def test_the_chrome_trace_is_the_plans_timeline(tmp_path):
    autopar(f"plan {TOYS}:plain --mesh pp=2 --microbatches 3 --schedule 1f1b -o {tmp_path}/plan.json")
    events = json.loads(autopar(f"dump {TOYS}:plain --plan {tmp_path}/plan.json --format trace"))["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["name"] for span in spans if span["tid"] == 1] == ["forward", "backward"] * 3
    end = max(span["ts"] + span["dur"] for span in spans)
    assert end == pytest.approx(Plan.load(tmp_path / "plan.json").timeline().seconds * 1e6)


def test_names_stay_text_in_programs_and_listings():
    tree = ast.parse(autopar(f"dump {ATTACK} --rank 0"))
    assert not any(isinstance(node, ast.Import) for node in ast.walk(tree))
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert {f"{HOSTILE}.weight", f"{WORSE}.weight"} <= strings
    assert "\nimport os" not in autopar(f"dump {ATTACK}")
    assert "match one device" in autopar(f"verify {ATTACK}")


def test_names_stay_text_in_dot():
    dot = autopar(f"dump {ATTACK} --format dot")
    bare = re.sub(r'"(\\.|[^"\\\n])*"', "", dot)
    assert "script" in dot and not re.search(r'script|import|["<]', bare)
    if shutil.which("dot"):
        drawn = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True).stdout
        texts = {element.text for element in ElementTree.fromstring(drawn).iter()}
        assert {f"forward: {HOSTILE}", f"forward: {WORSE}".replace("\n", "\\n")} <= texts
