"""Programs unlike each other, warm, on one device."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from timing import CPU, Benchmark, Row, on_both


def mixed() -> Iterator[Row]:
    sides = on_both("v5e-1", 1, [str(Path(__file__).with_name("mixed_programs.py"))])
    ours, theirs = (
        {name: min(run["seconds"][name] for run in side) for name in side[0]["seconds"]}
        for side in sides
    )
    for name in sorted(ours, key=lambda name: theirs[name] / ours[name]):
        yield Row(name.replace("_", " "), ours[name], CPU, theirs[name])
    yield Row("geometric mean", geometric_mean(ours.values()), CPU, geometric_mean(theirs.values()))


BENCHMARKS: dict[str, Benchmark] = {"mixed programs": mixed}
