"""Whole training programs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from timing import CPU, Benchmark, Row, on_both

PROGRAMS = Path(__file__).parents[1] / "tests/programs"


def training(slice: str, devices: int, program: str, *flags: str) -> Iterator[Row]:
    sides = on_both(slice, devices, [str(PROGRAMS / program), *flags])
    ours, theirs = (median(run["wall_s"] - run["import_s"] for run in side) for side in sides)
    yield Row("whole run, less imports", ours, CPU, theirs)
    ours, theirs = (median(median(run["step_s"][1:]) for run in side) for side in sides)
    yield Row("one step", ours, CPU, theirs)


TRANSFORMER, EXPERTS = "train_transformer.py", "moe_shard_map.py"
WIDE = ["--d-model", "1024", "--seq", "128", "--layers", "2"]

BENCHMARKS: dict[str, Benchmark] = {
    "transformer, 8 devices": partial(training, "v5e-8", 8, TRANSFORMER),
    "wide transformer, 8 devices": partial(training, "v5e-8", 8, TRANSFORMER, *WIDE),
    "transformer, 64 devices": partial(training, "v5p-128", 64, TRANSFORMER),
    "experts, 256 devices": partial(training, "v5e-256", 256, EXPERTS),
}
