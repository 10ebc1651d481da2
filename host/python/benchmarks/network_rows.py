"""The interconnect: flows beside SimGrid, and collectives on a whole pod."""

import json
import random
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from timing import SCENARIOS, Benchmark, Row, cpu_seconds, has_peer, typical

# Debian's python3-simgrid is built for the system's Python.
SIMGRID = ["/usr/bin/python3", str(Path(__file__).with_name("simgrid_flows.py"))]
SIDE, BANDWIDTH = 16, 90e9


def flows(count: int, *, beside_peer: bool) -> Iterator[Row]:
    """Flows of random sizes, less than half-way round each axis so that their routes are unique."""
    draw = random.Random(0)
    rows = ["source,destination,bytes"]
    for _ in range(count):
        start = [draw.randrange(SIDE) for _ in range(3)]
        end = [(at + draw.choice([-1, 1]) * draw.randrange(1, SIDE // 2)) % SIDE for at in start]
        source, destination = (x + SIDE * (y + SIDE * z) for x, y, z in (start, end))
        rows.append(f"{source},{destination},{draw.randrange(10**6, 10**9)}")
    with tempfile.TemporaryDirectory() as folder:
        table, scenario = Path(folder, "flows.csv"), Path(folder, "flows.toml")
        table.write_text("\n".join(rows))
        scenario.write_text(
            f"hardware = {{ slice = 'v5p-8192', link_bandwidth = {BANDWIDTH}, hop_latency = 0 }}\n"
            "benchmark = { op = 'flows', flows = 'flows.csv' }"
        )
        ours, record = cpu_seconds(["tpusim", "run", str(scenario), "--json"])
        if not (beside_peer and has_peer(SIMGRID[0], "simgrid", "python3-simgrid")):
            yield Row("CPU time", ours)
            return
        peer = json.loads(subprocess.check_output([*SIMGRID, table, str(SIDE), str(BANDWIDTH)]))
    pairs = zip(json.loads(record)["flow_finish_seconds"], peer["finishes"], strict=True)
    if any(abs(a / b - 1) > 1e-3 for a, b in pairs):
        raise SystemExit("tpusim and SimGrid disagree")
    yield Row("CPU time", ours, "SimGrid, its simulation alone", peer["cpu_seconds"])


def all_reduce() -> Iterator[Row]:
    example = SCENARIOS / "examples/dead-link.toml"
    for measure, options in [("healthy", ["--set", "faults="]), ("one link dead", [])]:
        yield Row(f"CPU time, {measure}", typical("tpusim", "run", example, *options, runs=11))


BENCHMARKS: dict[str, Benchmark] = {
    "network: 2,000 flows, 4,096 chips": partial(flows, 2000, beside_peer=True),
    # SimGrid would take many minutes.
    "network: 20,000 flows, 4,096 chips": partial(flows, 20_000, beside_peer=False),
    "network: all-reduce, 4,096 chips": all_reduce,
}
