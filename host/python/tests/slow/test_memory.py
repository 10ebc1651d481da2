"""The plugin's own memory, through the C boundary."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

SOAK = Path(__file__).parents[1] / "programs/soak.py"


def test_memory_stays_flat(run_script):
    result = run_script("v5e-8", SOAK, "100000", timeout=1800)
    report = json.loads(result.stdout)
    assert result.record["metrics"]["compiles"] >= 100_000
    assert report["hbm_in_use"] == 0
    assert report["resident_bytes"][-1] < report["resident_bytes"][1] + 8 * 2**20


def test_valgrind_finds_nothing_in_the_plugin(tmp_path):
    """Valgrind's CPU has no AVX-512, so this also runs the kernels for older processors."""
    log = tmp_path / "valgrind.xml"
    valgrind = ["valgrind", "--xml=yes", f"--xml-file={log}", "--show-leak-kinds=definite"]
    subprocess.run(
        ["tpusim", "exec", "--slice=v5e-8", "--", *valgrind, sys.executable, SOAK, "80"],
        env=os.environ | {"PYTHONMALLOC": "malloc"},
        check=True,
    )
    ours = [
        ElementTree.tostring(error, "unicode")
        for error in ElementTree.parse(log).iter("error")
        if any("libtpusim_pjrt" in frame.text for frame in error.iter("obj"))
    ]
    assert not ours, ours[0]
