"""The workflow in the CI guide is valid, and its commands catch a regression."""

import os
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[4]
WORKFLOW = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)[1]


def test_actionlint_accepts_it():
    result = subprocess.run(["actionlint", "-"], input=WORKFLOW, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_its_steps_fail_on_a_regression_and_say_why(tmp_path):
    summary = tmp_path / "summary.md"
    variables = os.environ | {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(summary)}

    def shell(script):
        return subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables).returncode

    script = (ROOT / "host/python/tests/programs/train_lm.py").read_text()
    commit = "git -c user.name=test -c user.email= -c commit.gpgsign=false commit -qm change"
    for text in (script, script.replace(", donate_argnums=0", "")):
        (tmp_path / "train.py").write_text(text)
        assert shell(f"git init -q; git add train.py; {commit}") == 0
    steps = yaml.safe_load(WORKFLOW)["jobs"]["compare"]["steps"]
    commands = [step["run"] for step in steps if step.get("name", "Install") != "Install"]
    assert [shell(command) for command in commands] == [0, 0, 1]
    assert "donated arguments" in summary.read_text()
