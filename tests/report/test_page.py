import json
import math
import re
import sys

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from torch import nn

from autopar import Plan
from autopar.planner.plan.places import without_folders
from autopar.report.listing import spans
from tests.cli.commands import EXAMPLES, MEGATRON, SMALL, TOYS, autopar
from tests.cli.toys import HOSTILE, WORSE
from tests.report.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def show(browser, tmp_path):
    def opened(flags):
        path = tmp_path / "report.html"
        autopar(f"dump {flags} -o {path}")
        assert path.stat().st_size < 2_000_000
        browser.get(path.as_uri())
        return browser

    yield opened
    assert browser.get_log("browser") == []


def css(page, selector):
    return page.find_elements("css selector", selector)


def pick(page, *path):
    """Unfolds the modules along a path, and clicks the tensor at its end."""
    node = css(page, "#tree > details")[0]
    for name in path[:-1]:
        children = css(node, ":scope > details.module")
        node = next(each for each in children if css(each, ".name")[0].get_attribute("textContent") == name)
        if not node.get_attribute("open"):
            assert not any(row.is_displayed() for row in css(node, ".row")[:1])
            css(node, "summary")[0].click()
    next(row for row in css(node, ":scope > .row") if css(row, ".name")[0].text == path[-1]).click()


def holding(page, rank):
    css(page, f".rank[data-rank='{rank}']")[0].click()
    return css(page, "#holding")[0].text


def test_unfold_a_block_and_pick_a_tensor(show, tmp_path):
    flags = f"{SMALL} --set layers=2 --mesh pp=2,dp=2,tp=2 {MEGATRON} --zero 3 --microbatches 2 --schedule 1f1b"
    page = show(flags)
    pick(page, "blocks", "{0-1}", "attention", "qkv", "weight")
    assert css(page, "#tensor h2")[0].text == "blocks.0.attention.qkv.weight"
    assert "'*.qkv.weight'" in css(page, "#why")[0].text
    # The second half of the heads, in each of the query, key and value sections.
    assert "[8:16 + 24:32 + 40:48, :], of shape [24, 16]" in holding(page, 3)
    assert "none of it" in holding(page, 4)
    css(page, ".tabs button")[1].click()
    assert "[8:16 + 24:32 + 40:48, 8:16]" in holding(page, 3) and len(css(page, ".shard")) == 4
    pick(page, "tokens")
    assert "[2:4, :]" in holding(page, 2)

    autopar(f"plan {flags} -o {tmp_path}/plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    assert (len(css(page, ".action")), len(css(page, ".stack"))) == (2 * 2 * 2, 2)
    rows = page.execute_script(
        "return [...document.querySelectorAll('#collectives tr')].map(row => [...row.cells].map(c => c.textContent))"
    )
    assert sum(int(row[6]) for row in rows[1:]) == len(plan.collectives)
    assert any("transformer.py:" in row[8] and "self.down" in row[8] for row in rows)


@pytest.mark.parametrize("mesh", ["dp=1", "pp=2", "dp=3,tp=2,other=2"])
def test_names_stay_text_and_every_tensor_can_be_drawn(show, mesh):
    page = show(f"{TOYS}:hostile --mesh {mesh}")
    assert {HOSTILE, WORSE} <= {name.get_attribute("textContent") for name in css(page, "summary .name")}
    page.execute_script("document.querySelectorAll('.row').forEach(row => row.click())")
    pick(page, HOSTILE, "weight")
    assert css(page, "#tensor h2")[0].text == f"{HOSTILE}.weight"
    assert (len(css(page, "script")), css(page, "img")) == (2, [])


PIPED = f"{SMALL} --set layers=12 --mesh pp=2,dp=2,tp=2 {MEGATRON} --zero 2 --microbatches 4 --schedule zb-v"


@pytest.fixture(scope="module")
def piped_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("piped")
    autopar(f"plan {PIPED} -o {folder}/plan.json")
    autopar(f"dump {SMALL} --set layers=12 --plan {folder}/plan.json -o {folder}/report.html")
    return folder


@pytest.fixture
def piped(browser, piped_files):
    browser.get((piped_files / "report.html").as_uri())
    yield browser, Plan.load(piped_files / "plan.json")
    assert browser.get_log("browser") == []


def cells(page, table):
    rows = f"[...document.querySelectorAll('#{table} tr')].slice(1)"
    return page.execute_script(f"return {rows}.map(row => [...row.cells].map(cell => cell.textContent))")


def search(page, text):
    (box,) = css(page, "#search")
    box.clear()
    box.send_keys(text)
    return css(page, ".match")


def holders(page):
    script = """return [...document.querySelectorAll('.rank')].map(each => Number(each.dataset.rank)).filter(rank => {
        document.querySelector(`.rank[data-rank='${rank}']`).click();
        return !document.getElementById('holding').textContent.includes('none of it');
    })"""
    return tuple(sorted(page.execute_script(script)))


def test_each_layer_shows_its_own_holders(piped):
    page, plan = piped
    pick(page, "blocks", "{0-11}", "up", "weight")
    found = set()
    for layer in 0, 5, 11:
        Select(css(page, "#layer")[0]).select_by_visible_text(f"blocks.{layer}")
        assert css(page, "#tensor h2")[0].text == f"blocks.{layer}.up.weight"
        assert holders(page) == plan.tensors[f"blocks.{layer}.up.weight"].process_mesh.process_ids
        found.add(holders(page))
    assert len(found) == 2
    pick(page, "blocks", "{0-11}", "down", "weight")
    assert css(page, "#tensor h2")[0].text == "blocks.11.down.weight"
    on_second = spans(n for n in range(12) if plan.stages[f"blocks.{n}"] in (1, 2))
    assert f"blocks.{{{on_second}}}.down on pp=1" in css(page, "#why")[0].text
    for stage, rank, ranks, modules in cells(page, "stages"):
        layers = spans(n for n in range(12) if plan.stages[f"blocks.{n}"] == int(stage))
        assert f"blocks.{{{layers}}}" in modules and (rank, ranks) == (("1", "4-7") if stage in "12" else ("0", "0-3"))


def test_the_search_box(piped):
    page, _ = piped
    assert [each.text.split()[0] for each in search(page, "BLOCKS.1 qkv.weight")][:1] == [
        "blocks.1.attention.qkv.weight"
    ]
    assert not any("blocks.10" in each.text for each in css(page, ".match"))
    search(page, "blocks.7.down.w")[0].click()
    assert css(page, "#tensor h2")[0].text == "blocks.7.down.weight" and css(page, ".row.chosen")[0].is_displayed()
    search(page, "blocks.3.attention\n")
    assert "attention" in [each.text for each in css(page, "details[open] > summary > .name")]
    assert search(page, "(nothing[") == [] and "Nothing matches" in css(page, "#matches")[0].text


def test_a_bucket_says_what_is_in_it(piped):
    page, plan = piped
    reductions = [call for call in plan.collectives if (call.mesh_dim, call.phase) == ("dp", "gradients")]
    assert {name for call in reductions for name in call.weights} == set(plan.decisions.parameters)
    for call in reductions:
        tensors = [plan.tensors[name] for name in call.weights]
        assert call.bytes == sum(4 * math.prod(x.shape) // (2 if "tp" in x.spec else 1) for x in tensors)
        assert all(name.startswith(call.module) for name in call.weights)
    rows = [row[3] for row in cells(page, "collectives") if row[:3] == ["reduce_scatter", "dp", "gradients"]]
    first = next(call for call in reductions if "blocks.0.up.weight" in call.weights)
    layers = spans(int(name.split(".")[1]) for name in first.weights if name.endswith(".up.weight"))
    expected = f"a bucket of {len(first.weights)} weights", f"blocks.{{{layers}}}.up.weight [64, 16]"
    assert any(row.startswith(expected[0]) and expected[1] in row for row in rows)


def test_reasons_and_reshards(piped):
    page, _ = piped
    pick(page, "blocks", "{0-11}", "up", "weight")
    assert "It is replicated because of the pin '*.up.weight': ('tp', None)." in css(page, "#why")[0].text
    css(page, ".tabs button")[1].click()
    why = css(page, "#why")[0].text
    assert "Dimension 1 is sharded so that each rank stores only its part, because of zero=2." in why
    assert "replicated" not in why
    assert "none of it" in holding(page, 4) and css(page, ".shard.held") == []
    script = "[...document.querySelectorAll('.row')].find(row => row.textContent.includes('all_reduce(tp')).click()"
    page.execute_script(script)
    assert re.search(
        r"\w f32\[.*\] goes from \(.*\) partial tp to \(.*\), by all_reduce over tp, ", css(page, "#why")[0].text
    )
    assert "to spare" in css(page, "#memory")[0].text and "working: temporary" in css(page, "#memory-legend")[0].text


def test_choosing_a_rank(piped):
    page, _ = piped

    def chosen():
        return int(css(page, "#holding")[0].text.split()[1])

    css(page, "#rank")[0].send_keys(Keys.CONTROL, "a", Keys.NULL, "1")
    ActionChains(page).move_to_element(css(page, ".rank[data-rank='6']")[0]).perform()
    pick(page, "blocks", "{0-11}", "down", "weight")
    (stop,) = css(page, ".rank[tabindex='0']")
    assert chosen() == 1 and len(css(page, ".rank[tabindex='-1']")) == 7
    stop.click()
    visited = []
    for arrow in Keys.RIGHT, Keys.UP, Keys.RIGHT, Keys.DOWN, Keys.RIGHT, Keys.RIGHT:
        page.switch_to.active_element.send_keys(arrow)
        visited.append(chosen())
    assert visited == [3, 2, 4, 5, 7, 7]  # dp runs across and tp down


def test_the_timeline(piped):
    page, plan = piped
    value, unit = css(page, ".tick")[-1].text.split()
    assert float(value) * {"ms": 1e-3, "s": 1}[unit] == pytest.approx(plan.cost.step_seconds, rel=0.01)
    end = "Math.max(...[...document.querySelectorAll('.end')].map(each => each.getBBox()).map(b => b.x + b.width))"
    assert page.execute_script(f"return {end} / document.querySelector('#timeline svg').clientWidth") > 0.99
    colours = [each.get_attribute("style") for each in css(page, "#timeline-legend .swatch:not(.idle)")]
    assert len(set(colours)) == len(colours) >= 5
    css(page, ".action[data-microbatch='2']")[0].click()

    def zoom(level, at=None):
        return page.execute_script(
            """const [zoom, view] = ['zoom', 'timeline'].map(id => document.getElementById(id));
            zoom.value = arguments[0]; zoom.oninput();
            if (arguments[1]) view.scrollLeft = arguments[1] * view.scrollWidth - view.clientWidth / 2;
            return (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth""",
            level,
            at,
        )

    label = css(page, "#lanes div")[0].rect
    assert zoom(2, 0.7) == pytest.approx(zoom(4), abs=0.005) == pytest.approx(0.7, abs=0.005)
    assert css(page, "#lanes div")[0].rect == label
    assert {each.get_attribute("data-microbatch") for each in css(page, ".action:not(.dim)")} == {"2"}


def test_no_file_names_a_folder_of_this_machine(piped_files):
    autopar(f"dump {SMALL} --set layers=12 --plan {piped_files}/plan.json -o {piped_files}/graph.json")
    for name in "plan.json", "report.html", "graph.json":
        text = (piped_files / name).read_text()
        assert "transformer.py:" in text and str(EXAMPLES.parent) not in text and sys.prefix not in text
    assert without_folders(f"it suits mm in the model at {nn.modules.linear.__file__}:7, since") == (
        "it suits mm in the model at torch/nn/modules/linear.py:7, since"
    )


def table_fits(page):
    page.set_window_size(1280, 900)
    try:
        page.execute_script("document.querySelectorAll('#collectives details').forEach(each => each.open = true)")
        boxes = "[document.documentElement, document.getElementById('collectives')]"
        return page.execute_script(f"return {boxes}.every(each => each.scrollWidth <= each.clientWidth)")
    finally:
        page.set_window_size(1440, 1100)


def test_experts_and_context(show, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"} | sizes | heads))
    page = show(f"hf:{tmp_path} --mesh ep=2,cp=2 --batch 2 --seq 8 --zero 0")
    assert css(page, "#dims")[0].text == "ep shards the experts, and the batch outside them; cp shards the sequence"
    assert css(page, "#title")[0].text == f"hf:{tmp_path.name}"
    search(page, "layers.1 experts.down_proj")[0].click()
    assert "[2:4, :, :]" in holding(page, 2)
    search(page, "embedding in model.embed_tokens")[0].click()
    assert "[0:1, 0:2 + 6:8, :]" in holding(page, 0) and "[1:2, 2:" in holding(page, 3)
    assert {"ep", "cp"} <= {row[1] for row in cells(page, "collectives")}
    page.execute_script("document.querySelectorAll('.row').forEach(row => row.click())")
    page.execute_script("document.querySelector('#collectives td:nth-child(4)').append('layers.{0,2,4}'.repeat(30))")
    assert table_fits(page)


@pytest.mark.skipif("os.environ.get('AUTOPAR_SLOW') != '1'", reason="set AUTOPAR_SLOW=1")
def test_llama_70b_on_256_devices(show):
    page = show(f"hf:{EXAMPLES}/configs/llama3-70b --mesh 256 --cluster h100 --batch 512 --seq 8k --param-dtype bf16")
    pick(page, "model", "layers", "{0-79}", "mlp", "up_proj", "weight")
    assert "[28672, 8192]" in css(page, "#tensor")[0].text and len(css(page, ".rank")) == 256
    page.execute_script("document.querySelectorAll('.row').forEach(row => row.click())")
    assert table_fits(page)
