"""`--tpu-baseline` gates each test on its own record."""

import json

import pytest

TESTS = """
import jax, jax.numpy as jnp, pytest

@pytest.mark.tpu("v5e-1", "v6e-1", shapes_only=True)
def test_layer():
    x = jnp.ones((4096, 4096), jnp.bfloat16)
    jax.jit(lambda x: x @ x)(x).block_until_ready()

def test_without_a_tpu():
    assert jax.default_backend() == "cpu"
"""


def test_a_baseline_is_written_by_workers_and_then_gates(pytester):
    run = lambda *options: pytester.runpytest_subprocess("--tpu-baseline=base.json", *options)  # noqa: E731
    pytester.makepyfile(test_model=TESTS)
    run().stderr.fnmatch_lines(["*cannot read*base.json*--tpu-update writes it"])
    run("--tpu-update", "-n", "2").assert_outcomes(passed=3)
    stored = (pytester.path / "base.json").read_text()
    names = [f"test_model.py::test_layer[{slice}]" for slice in ("v5e-1", "v6e-1")]
    assert list(json.loads(stored)["tests"]) == names

    run("--tpu-update", "-k", "v6e").assert_outcomes(passed=1)
    assert (pytester.path / "base.json").read_text() == stored

    slower = TESTS.replace("x @ x", "x @ x @ x").replace('"v6e-1"', '"v6e-1", "v4-8"')
    pytester.makepyfile(test_model=slower)
    result = run()
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["*slower*because test_model.py:6 has a new*"])
    result.stdout.fnmatch_lines(["*has no record of this test*"])

    pytester.makepyfile(test_model="# The lines have moved.\n" + TESTS)
    run().assert_outcomes(passed=3)


@pytest.mark.parametrize(
    "contents, cause",
    [('{"format": 1, "tests": {', "cut short"), ('{"format": 2, "tests": {}}', "newer")],
)
def test_a_bad_baseline_is_refused_and_kept(pytester, contents, cause):
    (pytester.path / "base.json").write_text(contents)
    result = pytester.runpytest("--tpu-baseline=base.json", "--tpu-update")
    result.stderr.fnmatch_lines([f"*{cause}*"])
    assert (pytester.path / "base.json").read_text() == contents
