"""Every kind of report loads in Chromium with no request and no error, and names stay text.

Set TPUSIM_SCREENSHOTS to a folder to keep a picture of each page.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import tpusim

ROOT = Path(__file__).parents[4]
EXAMPLES = sorted(ROOT.glob("scenarios/examples/*.toml"))
EXAMPLES = [example for example in EXAMPLES if "[sweep]" not in example.read_text()]
HOSTILE = "<script>alert(1)</script>|=1+1\"'&amp;"
LOOKS = {
    "light": {"color_scheme": "light", "viewport": {"width": 1100, "height": 800}},
    "dark-phone": {"color_scheme": "dark", "viewport": {"width": 390, "height": 800}},
}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium package"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser):
    """Loads a file in each look, checks it, and returns the last page."""

    def load(path):
        for look, options in LOOKS.items():
            page, noise = browser.new_page(offline=True, **options), []
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda it, noise=noise: noise.append(it))
            page.on("request", lambda it, noise=noise: noise.append(it.url))
            page.goto(path.as_uri())
            assert noise == [path.as_uri()]
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            if folder := os.environ.get("TPUSIM_SCREENSHOTS"):
                page.screenshot(path=Path(folder, f"{path.stem}-{look}.png"), full_page=True)
        return page

    yield load
    for context in browser.contexts:
        context.close()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two records of a training script, in which a file and a program have a hostile name."""
    folder = tmp_path_factory.mktemp("runs")
    script = (ROOT / "host/python/tests/programs/train_lm.py").read_text()
    for name, text in {"base": script, "head": script.replace("jnp.bfloat16", "'f4'")}.items():
        (folder / "train.py").write_text(text)
        command = f"tpusim exec --slice v5e-16 --shapes-only --record {name}.json --".split()
        subprocess.run([*command, sys.executable, "train.py"], cwd=folder, check=True)
        record, quoted = (folder / f"{name}.json").read_text(), json.dumps(HOSTILE)[1:-1]
        record = record.replace("train.py", quoted).replace("jit_train_step", quoted)
        (folder / f"{name}.json").write_text(record)
    return folder


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda it: it.stem)
def test_the_report_of_each_example(show, tmp_path, example):
    record = tpusim.run(example)
    record.report(tmp_path / f"{example.stem}.html")
    page = show(tmp_path / f"{example.stem}.html")
    assert record["hardware"]["slice"] in page.inner_text("h1")
    assert page.locator("svg").count() >= len(record.get("charts", []))


def test_a_run_with_trends_and_sortable_ops(show, runs):
    subprocess.run(
        ["tpusim", "report", "base.json", "head.json", "-o", "run.html"], cwd=runs, check=True
    )
    page = show(runs / "run.html")
    headings = page.locator("h2").all_inner_texts()
    pictures = [f"{kind} of {HOSTILE}" for kind in ("Timeline", "Roofline", "Memory")]
    assert {"Trends", "Network", *pictures} <= set(headings)

    ops = page.locator("table").last
    ops.get_by_role("button", name="HBM").click()
    column = ops.locator("td:nth-child(7)").evaluate_all("all => all.map(it => +it.dataset.key)")
    assert len(set(column)) > 5 and column == sorted(column, reverse=True)


def test_a_comparison(show, runs):
    with open(runs / "comparison.html", "w") as file:
        command = [
            "tpusim",
            "compare",
            "base.json",
            "head.json",
            "--fail-above=2%",
            "--format=html",
        ]
        assert subprocess.run(command, cwd=runs, stdout=file).returncode == 1
    assert f"because {HOSTILE}:" in show(runs / "comparison.html").inner_text("h1")


def test_a_record_in_a_notebook(show, runs):
    record = tpusim.Record(json.loads((runs / "head.json").read_text()))
    (runs / "cell.html").write_text(f"<meta charset=utf-8>{record._repr_html_()}", "utf-8")
    assert HOSTILE in show(runs / "cell.html").frame_locator("iframe").locator("body").inner_text()
