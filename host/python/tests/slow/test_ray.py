"""`tpusim sweep --ray` on a real local cluster."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("ray")

ROWS = """id,hardware.slice,model.name,training.sequence_length,training.global_batch
a,v6e-8,llama3-8b,2048,8
bad,v6e-8,no-such-model,2048,8
c,v5p-128,mixtral-8x7b,4096,64
"""


def test_ray_gives_what_the_cores_do(tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text(ROWS)
    # Without this file, Ray asks the clouds' metadata servers where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # `local` starts a cluster of its own, which the variable for Windows keeps on loopback.
    variables = os.environ | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }

    def sweep(*options):
        command = ["tpusim", "sweep", str(table), "--json", *options]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)

    here, there = sweep(), sweep("--ray", "local")
    assert here.stdout.count('"metrics"') == 2
    assert (there.returncode, there.stdout) == (2, here.stdout), there.stderr
