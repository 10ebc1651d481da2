"""Whole training programs."""

import sys
from collections.abc import Iterator
from functools import partial
from statistics import median

from timing import CPU, PROGRAMS, Benchmark, Row, on_both, typical


def training(slice: str, devices: int, program: str, *flags: str) -> Iterator[Row]:
    sides = on_both(slice, devices, [str(PROGRAMS / program), *flags])
    ours, theirs = (median(run["wall_s"] - run["import_s"] for run in side) for side in sides)
    yield Row("whole run, less imports", ours, CPU, theirs)
    ours, theirs = (median(median(run["step_s"][1:]) for run in side) for side in sides)
    yield Row("one step", ours, CPU, theirs)


def pod(option: str, slices: list[str], *flags: str) -> Iterator[Row]:
    """What the CPU backend has no counterpart of."""
    program = [sys.executable, str(PROGRAMS / TRANSFORMER), "--split-physical-axes", *flags]
    for slice in slices:
        seconds = typical(
            "tpusim", "exec", "--json", option, "--slice", slice, "--", *program, runs=1
        )
        yield Row(f"CPU time with imports, {slice}", seconds)


TRANSFORMER, EXPERTS = "train_transformer.py", "moe_shard_map.py"
WIDE = ["--d-model", "1024", "--seq", "128", "--layers", "2"]

BENCHMARKS: dict[str, Benchmark] = {
    "transformer, 8 devices": partial(training, "v5e-8", 8, TRANSFORMER),
    "wide transformer, 8 devices": partial(training, "v5e-8", 8, TRANSFORMER, *WIDE),
    "transformer, 64 devices": partial(training, "v5p-128", 64, TRANSFORMER),
    "experts, 256 devices": partial(training, "v5e-256", 256, EXPERTS),
    "pod: shapes only": partial(pod, "--shapes-only", ["v5p-512", "v5p-8192"], "--d-model=4096"),
    "pod: a process a host": partial(pod, "--processes", ["v4-16", "v4-128"]),
}
