"""The commands, scenarios and Python examples in the manual run as they are written."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that build, test or benchmark tpusim itself, and would run these tests again or for long.
OWN = re.compile(r"(\w+=1 )?(cargo|\./test\.sh|pip install \.|python host/python/benchmarks)")
TRAIN = """
import os, jax, jax.numpy as jnp
x = jnp.ones((512, 512))
print(jnp.dot(x, x, precision=os.environ.get("PRECISION")).sum())
"""
TEST = """
import jax.numpy as jnp, pytest
@pytest.mark.tpu("v5e-8")
def test_step(tpu):
    assert jnp.ones(8).sum() == 8
"""


def blocks(*languages):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (language, code) in enumerate(
            re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)
        )
        if language in languages and not OWN.match(code)
    ]


def run(command, folder, status=0):
    result = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the manual takes a reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "scenarios").symlink_to(ROOT / "scenarios")
    (folder / "train.py").write_text(TRAIN)
    (folder / "tests").mkdir()
    (folder / "tests/test_step.py").write_text(TEST)
    (folder / "pytest.ini").write_text("[pytest]\ntestpaths = tests\n")
    for name, source in {
        "all-reduce.toml": "scenarios/examples/all-reduce.toml",
        "next-run.toml": "scenarios/examples/plan-training.toml",
        "our-runs.csv": "scenarios/measurements/training-moe.csv",
        "train_step.mlir": "workloads/import/tests/stablehlo/tour.mlir",
    }.items():
        shutil.copy(ROOT / source, folder / name)
    record = "tpusim exec --slice v5e-8 --shapes-only --record {}.json -- python train.py"
    run(record.format("base"), folder)
    run("PRECISION=highest " + record.format("head"), folder)
    run("cp head.json run.json && mkdir runs && cp base.json head.json runs", folder)
    return folder


@pytest.fixture
def folder(files, tmp_path):
    return shutil.copytree(files, tmp_path / "reader", symlinks=True)


@pytest.mark.parametrize("code", blocks("sh"))
def test_commands(folder, code):
    run(f"set -e\n{code}", folder)


@pytest.mark.parametrize("code", blocks("console"))
def test_a_failing_gate(folder, code):
    *records, compare = re.findall(r"^\$ (.*)", code, re.M)
    for command in records:
        run(f"PRECISION=highest {command}", folder)
    headline = r"The run is [\d.]+% slower, because train\.py:\d+ now multiplies .* instead of "
    assert re.search(headline, code) and re.search(headline, run(compare, folder, status=1))


@pytest.mark.parametrize("code", blocks("toml"))
def test_scenario(tmp_path, code):
    """A table that is shown alone replaces that of an example."""
    tables = tomllib.loads(code)
    example = "twist" if "sweep" in tables else "plan-training"
    if not tables.keys() & {"training", "serving", "benchmark", "fleet"}:
        text = (ROOT / f"scenarios/examples/{example}.toml").read_text()
        parts = re.split(r"^(?=\[\w+\])", text, flags=re.M)
        unwanted = tuple(f"[{table}]" for table in [*tables, "search"])
        code += "".join(part for part in parts if not part.startswith(unwanted))
        code = code.replace("global_batch = 2048", "global_batch = 512")
    (tmp_path / "scenario.toml").write_text(code)
    command = "sweep" if "sweep" in tables else "plan" if "search" in tables else "run"
    assert "time" in run(f"tpusim {command} scenario.toml", tmp_path)


@pytest.mark.parametrize("code", blocks("csv"))
def test_sweep(tmp_path, code):
    (tmp_path / "rows.csv").write_text(code)
    assert run("tpusim sweep rows.csv --json", tmp_path).count("metrics") == code.count("\n") - 1


@pytest.mark.parametrize("code", blocks("python"))
def test_example(tmp_path, code):
    (tmp_path / "test_example.py").write_text(code)
    runner = "-m pytest" if "def test_" in code else ""
    run(f"'{sys.executable}' {runner} test_example.py", tmp_path)


def test_the_readmes_report_is_the_built_in_examples(tmp_path):
    (shown,) = re.findall(r"```text\n(.*?)```", PAGES[0].read_text(), re.S)
    printed = [line.split() for line in run("tpusim", tmp_path).splitlines()]
    assert [line for line in shown.splitlines() if line.split() not in printed] == []
