"""The ways in other than `exec`: files, reports, pytest, Python and Rust, each at two sizes."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from timing import CPU, Benchmark, Row, typical

HERE = Path(__file__).parent
STACK = HERE / "layer_stack.py"
CPU_DEVICES = ["env", "JAX_PLATFORMS=cpu", "JAX_NUM_CPU_DEVICES=8"]


def reports(layers: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        base, head = (Path(folder, name) for name in ["base.json", "head.json"])
        for record, width in [(base, 1024), (head, 2048)]:
            command = [sys.executable, str(STACK), "record", str(layers), str(width)]
            record.write_bytes(subprocess.check_output(command))
        yield Row("compare, CPU time", typical("tpusim", "compare", base, head))
        for kind, name in [("HTML", "report.html"), ("Perfetto", "trace.json")]:
            seconds = typical("tpusim", "report", head, "-o", Path(folder, name))
            yield Row(f"{kind}, CPU time", seconds)


def program_file(layers: int) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile(suffix=".mlir") as file:
        command = [*CPU_DEVICES, sys.executable, str(STACK), "text", str(layers), "1024"]
        subprocess.check_call(command, stdout=file)
        yield Row("CPU time", typical("tpusim", "run", file.name, "--slice=v5e-8"))


def estimate(layers: int) -> Iterator[Row]:
    """The peer is how JAX alone gives a program's FLOPs and memory: by compiling it."""
    ours, theirs = (
        float(
            subprocess.check_output([*CPU_DEVICES, sys.executable, STACK, way, str(layers), "1024"])
        )
        for way in ["estimate", "compile"]
    )
    yield Row("CPU time, with tracing", ours, f"{CPU}, `cost_analysis`", theirs)


def tests(count: int) -> Iterator[Row]:
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(STACK)]
    pytest = [f"TESTS={count}", *pytest]
    ours, theirs = typical("env", *pytest, "--tpu-slice=v5e-8"), typical(*CPU_DEVICES, *pytest)
    yield Row("CPU time, with imports", ours, CPU, theirs)


def rust() -> Iterator[Row]:
    command = ["cargo", "run", "--quiet", "--release", "--example", "client_rate"]
    for measure, seconds in json.loads(subprocess.check_output(command, cwd=HERE)).items():
        yield Row(measure, seconds)


BENCHMARKS: dict[str, Benchmark] = {
    **{f"reports: {layers} layers": partial(reports, layers) for layers in [30, 300]},
    **{f"StableHLO file: {layers} layers": partial(program_file, layers) for layers in [30, 300]},
    **{f"Python: estimate {layers} layers": partial(estimate, layers) for layers in [30, 300]},
    **{f"pytest: {count} tests": partial(tests, count) for count in [10, 100]},
    "Rust": rust,
}
