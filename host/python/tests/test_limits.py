"""The command with little memory, few files, a full disk, a closed pipe and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "scenarios/examples"
ALL_REDUCE = (EXAMPLES / "all-reduce.toml").read_text()


def shell(folder, line):
    return subprocess.run(["bash", "-c", line], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("tpusim run --set hardware.slices=100000000", "262144 chips"),
        ("tpusim exec --slice v5p-8192 --slices 8 -- true", "16384"),
        ("truncate -s 1025M a.mlir; tpusim run a.mlir --slice v4-8", "1 GiB"),
        ("yes 'module {' | head -9999 >a.mlir; tpusim run a.mlir --slice v4-8", "256 levels"),
        ("(echo hardware.slice; yes a | head -10000001) >a.csv; tpusim sweep a.csv", "10000000"),
    ],
)
def test_a_limit_is_refused_without_the_memory_that_it_guards(tmp_path, line, limit):
    result = shell(tmp_path, f"ulimit -v 300000; {line}")
    assert (result.returncode, limit in result.stderr) == (2, True), result.stderr


def test_a_program_that_unpacks_past_the_limit_is_never_held(tmp_path):
    pack = "head -c 32M /dev/zero | gzip -1 >a; for _ in {0..32}; do cat a; done >a.mlir.gz"
    result = shell(tmp_path, f"{pack}; ulimit -v 300000; tpusim run a.mlir.gz --slice v4-8")
    assert "more than 1 GiB" in result.stderr


def test_values_that_would_not_fit_the_host_point_to_shapes_only(tmp_path):
    script = "import jax; jax.jit(lambda: jax.numpy.sin(jax.numpy.arange(2.0**32)))().block_until_ready()"
    command = f"tpusim exec --slice v5p-8 -- {sys.executable} -c '{script}'"
    result = shell(tmp_path, f"ulimit -v 8000000; {command}")
    assert (result.returncode, "--shapes-only" in result.stderr) == (1, True), result.stderr


def test_a_launcher_with_too_few_files_fails_its_processes_and_says_why(tmp_path):
    job = f"ulimit -Sn 256; exec {sys.executable} -c 'import jax; jax.numpy.ones(2)'"
    command = f'tpusim exec --slice v5e-4 --chips-per-process 1 -- bash -c "{job}"'
    result = shell(tmp_path, f"ulimit -Sn 24; timeout 120 {command}")
    assert (result.returncode, "let every process in" in result.stderr) == (1, True), result.stderr


def test_a_full_disk_keeps_the_old_record_and_the_result_is_printed(tmp_path):
    (tmp_path / "record.json").write_text("old")
    result = shell(tmp_path, "trap '' XFSZ; ulimit -f 1; tpusim run --json --record record.json")
    assert (result.returncode, "cannot write record.json" in result.stderr) == (2, True)
    assert json.loads(result.stdout)["metrics"]["step_seconds"] > 0
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("command", "status"),
    [(["run"], 141), (["exec", "--slice=v4-8", "sh", "-c", "exit 7"], 7)],
)
def test_a_closed_pipe_loses_neither_the_record_nor_the_status(tmp_path, command, status):
    reader, writer = os.pipe()
    os.close(reader)
    words = ["tpusim", command[0], "--record", tmp_path / "record.json", *command[1:]]
    assert subprocess.run(words, stdout=writer, stderr=writer).returncode == status
    os.close(writer)
    assert json.loads((tmp_path / "record.json").read_text())["format"] == 1


@pytest.mark.parametrize("rows", [1, 20, 50, 90])
def test_ctrl_c_in_a_sweep_leaves_only_whole_records(tmp_path, rows):
    sizes = list(range(1, 20_000))
    (tmp_path / "grid.toml").write_text(f"{ALL_REDUCE}\n[sweep]\nbenchmark.bytes = {sizes}")
    command = ["tpusim", "sweep", "grid.toml", "--json", "--record", "records"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as sweep:
        for _ in range(rows):
            sweep.stdout.readline()
        sweep.send_signal(signal.SIGINT)
        sweep.stdout.read()
    assert sweep.returncode == -signal.SIGINT
    records = {file.name: json.loads(file.read_text()) for file in tmp_path.glob("records/*")}
    assert set(records) == {f"{row + 1}.json" for row in range(max(rows, len(records)))}
