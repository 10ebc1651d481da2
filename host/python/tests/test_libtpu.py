"""The switch to libtpu, against a stand-in that is installed as the `libtpu` package is."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = """
    import jax, numpy as np
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
    total = jax.jit(lambda x: x.sum())
    print([int(total(jax.device_put(np.ones(64), rows))) for _ in range(3)])
"""


@pytest.fixture
def install(tmp_path):
    """Builds a stand-in with a v5e-4, and returns the variables under which it is found."""

    def build(minor=115, broken=False, define=None):
        package = tmp_path / "packages/libtpu"
        package.mkdir(parents=True)
        listed = subprocess.check_output(["tpusim", "exec", "--slice=v5e-4", "--print-environment"])
        emulator = shutil.copy(json.loads(listed)["TPU_LIBRARY_PATH"], tmp_path / "emulator.so")
        macros = [f'-DEMULATOR="{emulator}"', f"-DMINOR={minor}", f"-DBROKEN={int(broken)}"]
        macros += [f"-D{define}"] if define else []
        source = Path(__file__).with_name("libtpu_stand_in.c")
        command = ["cc", "-shared", "-fPIC", *macros, source, "-ldl", "-o", package / "libtpu.so"]
        subprocess.run(command, check=True)
        return {"PYTHONPATH": str(package.parent)}

    return build


@pytest.mark.parametrize("minor", [112, 130])
def test_matching_chips_run_the_program_and_are_measured(run_script, install, tmp_path, minor):
    table = tmp_path / "times.csv"
    result = run_script(f"v5e-4 --measurements {table}", SCRIPT, env=install(minor))
    assert result.stdout == "[64, 64, 64]\n"
    assert (result.record["backend"], result.record["metrics"]["launches"]) == ("libtpu", 3)
    assert "v5e-4 (libtpu; libtpu has a v5e-4)" in result.stderr

    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["id"], row["timing"]) == ("jit__lambda", "host")
    assert float(row["measured.seconds"]) > 0
    swept = json.loads(subprocess.check_output(["tpusim", "sweep", table, "--json"]))
    assert swept["metrics"]["seconds"] == pytest.approx(float(row["predicted_seconds"]), rel=0.5)


def test_without_a_slice_the_chips_that_are_there_are_used(install):
    command = ["tpusim", "exec", "--json", "--", "true"]
    record = json.loads(subprocess.check_output(command, env=os.environ | install()))
    assert (record["backend"], record["hardware"]["slice"]) == ("libtpu", "v5e-4")


@pytest.mark.parametrize(
    ("options", "library", "reason"),
    [
        ("v5e-4", None, "libtpu is not installed"),
        ("v5e-8", {}, "libtpu has a v5e-4, not a v5e-8"),
        ("v5e-4", {"broken": True}, "libtpu did not start"),
        ("v5e-4", {"define": "GetPjrtApi=Other"}, "TpuPlatform is not available."),
        ("v5e-4", {"define": "EMPTY"}, "No TPU devices found."),
        ("v5e-4", {"minor": 20}, "it speaks PJRT 0.20"),
        ("v5e-4 --shapes-only", {}, "shapes only needs emulation"),
        ("v5e-4 --numerics ieee", {}, "IEEE numerics needs emulation"),
        ("v5e-4 --fault kind=chip_slow,chip=0,factor=2", {}, "a fault needs emulation"),
        ("v5e-4 --slices 2", {}, "a second slice needs emulation"),
    ],
)
def test_auto_says_why_it_emulates_and_libtpu_refuses(
    run_script, install, options, library, reason
):
    env = None if library is None else install(**library)
    record = run_script(options, "", env=env).record
    assert record["backend"] == "emulated" and reason in record["backend_reason"]

    refused = run_script(f"{options} --backend libtpu", "print('ran')", env=env, check=False)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert reason in refused.stderr


def test_the_rust_client_has_the_same_switch(install):
    command = ["cargo", "run", "--quiet", "--release", "--example", "switch"]
    env = os.environ | install()
    printed = subprocess.check_output(command, env=env, text=True)
    assert printed == "[2.0, 5.0] on libtpu: libtpu has a v5e-4\n"

    # The stand-in asks no server, but a real libtpu without chips would.
    del env["TPU_SKIP_MDS_QUERY"]
    printed = subprocess.check_output(command, env=env, text=True)
    assert printed.startswith("[2.0, 5.0] on emulated") and "no TPU on its PCI bus" in printed
