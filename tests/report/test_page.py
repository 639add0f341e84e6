import pytest

from autopar import Plan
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


@pytest.mark.skipif("os.environ.get('AUTOPAR_SLOW') != '1'", reason="set AUTOPAR_SLOW=1")
def test_llama_70b_on_256_devices(show):
    page = show(f"hf:{EXAMPLES}/configs/llama3-70b --mesh 256 --cluster h100 --batch 512 --seq 8k --param-dtype bf16")
    pick(page, "model", "layers", "{0-79}", "mlp", "up_proj", "weight")
    assert "[28672, 8192]" in css(page, "#tensor")[0].text and len(css(page, ".rank")) == 256
    page.execute_script("document.querySelectorAll('.row').forEach(row => row.click())")
