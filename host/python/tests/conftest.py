"""Tests run JAX on an emulated slice, in this process with `@pytest.mark.tpu` or in another with
the `run_script` fixture. Eight CPU devices are always there as the oracle: `jax.devices("cpu")`."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("JAX_PLATFORMS", "cpu")

pytest_plugins = ["pytester"]
collect_ignore = ["programs", "real_tpu_cases", "slow", "viewers"]


@pytest.fixture
def run_script(tmp_path):
    """Runs a file or a piece of Python under `tpusim exec OPTIONS`. The result has a `record`."""

    def run(options, script, *arguments, check=True, env=None, timeout=240):
        if isinstance(script, str):
            (tmp_path / "script.py").write_text(textwrap.dedent(script))
            script = tmp_path / "script.py"
        record = tmp_path / "record.json"
        command = ["tpusim", "exec", "--record", record, "--slice", *options.split(), "--"]
        command += [sys.executable, script, *arguments]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {})
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        result.record = json.loads(record.read_text()) if record.exists() else None
        return result

    return run
