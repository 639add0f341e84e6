"""Runs the manual's examples: each page in a process and a folder of its own, with a copy of examples/.

`python` blocks run in order as one script, after which any `test_` functions that they define are called. Of `sh`
blocks, the lines that begin with `autopar` run. Blocks titled "torchrun" are skipped, and those titled "slow" run only
with AUTOPAR_SLOW=1.
"""

import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import tests.ranks  # noqa: F401  (it tells the fork server what to import)
from autopar.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


def examples(text, slow):
    """Each example's language and source. Python is padded to its place, so that tracebacks give the page's lines."""
    for block in _BLOCK.finditer(text):
        language, title, source = block.groups()
        if '"torchrun"' in title or ('"slow"' in title and not slow):
            continue
        if language == "python":
            yield language, "\n" * text.count("\n", 0, block.start(3)) + source
        elif language in ("sh", "bash"):
            lines = source.replace("\\\n", " ").splitlines()
            yield from (("sh", line) for line in lines if line.startswith("autopar "))


def _run_command(line):
    words = shlex.split(line, comments=True)
    if {"|", ">", "&&"} & set(words):
        function = f'autopar() {{ {shlex.quote(sys.executable)} -m autopar "$@"; }}'
        subprocess.run(["bash", "-o", "pipefail", "-c", f"{function}; {line}"], check=True)
        return
    try:
        main(words[1:])
    except SystemExit as stop:
        assert not stop.code, f"`{line}` exited with {stop.code}"


def _run_page(page, found, folder, environment):
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    with open("output.txt", "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    script = sys.modules["page"] = types.ModuleType("page")
    for language, source in found:
        if language == "sh":
            _run_command(source)
        else:
            exec(compile(source, page, "exec"), vars(script))
    for name, function in list(vars(script).items()):
        if name.startswith("test_") and isinstance(function, types.FunctionType):
            function()


def failure(page, folder):
    """What a page's examples printed, if one of them failed."""
    found = list(examples(page.read_text(), os.environ.get("AUTOPAR_SLOW") == "1"))
    if not found:
        pytest.skip("no examples to run")
    shutil.copytree(ROOT / "examples", folder / "examples")
    settings = str(page), found, folder, dict(os.environ)
    process = multiprocessing.get_context("forkserver").Process(target=_run_page, args=settings)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    return process.exitcode and (folder / "output.txt").read_text()[-4000:] + f"\nexit status {process.exitcode}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    if output := failure(page, tmp_path):
        pytest.fail(output, pytrace=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```python\nx = 1\n```\n\n```python\nassert x == 2\n```\n", "line 6"),
        ("```sh\nautopar nothing\n```\n", "with 2"),
    ],
)
def test_a_broken_example_is_found(text, cause, tmp_path):
    (tmp_path / "page.md").write_text(text)
    assert cause in failure(tmp_path / "page.md", tmp_path)


def test_the_demo_runs(tmp_path):
    text = "```python\nimport runpy, sys\nsys.path.append('examples')\nrunpy.run_path('examples/demo.py')\n```\n"
    (tmp_path / "page.md").write_text(text)
    assert not failure(tmp_path / "page.md", tmp_path)
    first, *_, last = re.findall(r"^ +\d+ +(\S+) +(\S+)$", (tmp_path / "output.txt").read_text(), re.MULTILINE)
    assert float(last[0]) == pytest.approx(float(last[1]), abs=1e-3) and float(last[0]) < float(first[0])


def _prose(page):
    return _BLOCK.sub("", page.read_text())


def _leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", _prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    links = [(page, link) for page in pages for link in re.findall(r"]\(([^): ]+)\)", _prose(page))]
    assert [(page.name, link) for page, link in links if not _leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in PAGES[0].read_text()] == []
