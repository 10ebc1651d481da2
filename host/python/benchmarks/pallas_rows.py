"""JAX's flash attention kernel, beside Pallas's TPU interpret mode on the CPU backend."""

import sys
from collections.abc import Iterator
from functools import partial

from timing import PROGRAMS, Benchmark, Row, run_json

PROGRAM = PROGRAMS / "flash_attention.py"


def flash_attention(*flags: str) -> Iterator[Row]:
    python = [sys.executable, str(PROGRAM), "--repeats", "1", *flags]
    ours = run_json(["tpusim", "exec", "--slice", "v5e-1", "--", *python], {})
    theirs = run_json([*python, "--mode", "interpret"], {"JAX_PLATFORMS": "cpu"})
    for measure, key in [("wall time", "run_s"), ("CPU time", "run_cpu_s")]:
        yield Row(measure, ours["flash"][key][0], "interpret mode", theirs["flash"][key][0])


BENCHMARKS: dict[str, Benchmark] = {
    "Pallas flash attention": flash_attention,
    "Pallas flash attention, 40 heads": partial(
        flash_attention, "--shape", "1", "40", "1024", "128"
    ),
    "Pallas flash attention, gradients": partial(flash_attention, "--grad"),
}
