"""Regressions planted in a training script fail the gate, with their line or cause first."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = (Path(__file__).parent / "programs/train_lm.py").read_text()
STEP = "    state, loss = train_step(state, tokens)"

# The text before and after, the cause, and a part of the line to blame, where there is one.
PLANTED = {
    "dropped sharding constraint": (
        '    logits = constrain(logits, "data", None, "model")\n',
        "",
        "sharding",
        '@ weights["unembedding"]',
    ),
    "gathered logits": (
        'constrain(logits, "data", None, "model")',
        'constrain(constrain(logits, "data", None, "model"), None, None, "model")',
        "new_collective",
        'None, None, "model")',
    ),
    "lost donation": (", donate_argnums=0", "", "lost_donation", None),
    "f32 for bf16": ("DTYPE = jnp.bfloat16", "DTYPE = jnp.float32", "precision", None),
    "highest precision": (
        'normalise(x) @ weights["up"]',
        'jnp.dot(normalise(x).astype("f4"), weights["up"], precision="highest").astype(DTYPE)',
        "precision",
        'weights["up"]',
    ),
    "remat off": ("jax.checkpoint(layer)", "layer", "recomputation", None),
    "a dimension of 129": ("128, 1024,", "129, 1024,", "padding", None),
    "a recompile each step": (
        STEP,
        "    jax.clear_caches()\n" + STEP,
        "recompile",
        None,
    ),
    "a sort left in": (
        "    x += hidden @",
        "    hidden = hidden - jnp.sort(jax.lax.stop_gradient(hidden), 1)\n    x += hidden @",
        "new_work",
        "jnp.sort",
    ),
    "a layer too many": ("= 4, 128,", "= 5, 128,", "repeats", None),
}


def record(folder, script, name="train.py", **environment):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(script)
    command = ["tpusim", "exec", "--slice", "v5e-8", "--shapes-only", "--record", "run.json", "--"]
    subprocess.run(
        [*command, sys.executable, name], cwd=folder, env=os.environ | environment, check=True
    )
    return folder / "run.json"


def compare(base, head):
    command = ["tpusim", "compare", base, head, "--fail-above", "1%", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, json.loads(result.stdout)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return record(tmp_path_factory.mktemp("base"), SCRIPT)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_regression_is_named(base, tmp_path, name):
    before, after, cause, line = PLANTED[name]
    assert SCRIPT.count(before) == 1
    script = SCRIPT.replace(before, after)
    status, comparison = compare(base, record(tmp_path, script))
    first = comparison["findings"][0]
    assert (status, first["cause"]) == (1, cause), comparison["headline"]
    assert first["text"] in comparison["headline"]
    if line is not None:
        named = [int(number) for number in re.findall(r"train\.py:(\d+)", first["text"])]
        assert any(line in script.splitlines()[number - 1] for number in named), first["text"]


def test_renaming_and_moving_code_changes_nothing(base, tmp_path):
    start, end = SCRIPT.index("def normalise"), SCRIPT.index("def loss_of")
    top = SCRIPT.index("def on_mesh")
    script = "\n\n\n" + SCRIPT[:top] + SCRIPT[start:end] + SCRIPT[top:start] + SCRIPT[end:]
    for old, new in [("train_step", "update"), ("loss_of", "objective"), ("layer(", "block(")]:
        script = script.replace(old, new)
    script = script.replace("checkpoint(layer)", "checkpoint(block)").replace("weights", "params")
    status, comparison = compare(base, record(tmp_path, script, "moved.py"))
    assert (status, comparison["findings"]) == (0, [])


def test_records_are_the_same_on_one_thread_and_on_two(tmp_path):
    script = SCRIPT.replace("128, 128, 1024, 4096, 8, 32768", "8, 64, 128, 256, 2, 512")
    (tmp_path / "train.py").write_text(script)

    def text(threads):
        command = f"tpusim exec --slice v5e-8 --record {threads}.json --".split()
        environment = os.environ | {"TPUSIM_THREADS": threads}
        subprocess.run(
            [*command, sys.executable, "train.py"], cwd=tmp_path, env=environment, check=True
        )
        return (tmp_path / f"{threads}.json").read_text().rpartition('"observed"')[0]

    one, two = text("1"), text("2")
    assert "jit_train_step" in one and one == two
