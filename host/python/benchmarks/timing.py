"""What the benchmarks share: a row of the table, and running a script on either backend."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

CPU = "JAX on fake CPU devices"
PAIRS = 3
SCENARIOS = Path(__file__).parents[3] / "scenarios"
PROGRAMS = Path(__file__).parents[1] / "tests/programs"


@dataclass
class Row:
    measure: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None


Benchmark = Callable[[], Iterable[Row]]


def duration(seconds: float) -> str:
    for unit, scale in [("s", 1), ("ms", 1e-3)]:
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def cpu_seconds(command: Sequence[str]) -> tuple[float, bytes]:
    def used() -> float:
        return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))

    before = used()
    output = subprocess.check_output(command)
    return used() - before, output


def has_peer(python: str, module: str, package: str) -> bool:
    """Whether a peer is installed. If not, its columns stay empty."""
    found = f"import importlib.util as u; raise SystemExit(not u.find_spec({module!r}))"
    is_installed = Path(python).exists() and subprocess.run([python, "-c", found]).returncode == 0
    if not is_installed:
        print(f"Install {package} to time it too.", file=sys.stderr)
    return is_installed


def typical(*command: str | Path, runs: int = PAIRS) -> float:
    """The median CPU time of a command."""
    return median(cpu_seconds([str(word) for word in command])[0] for _ in range(runs))


def on_both(slice: str, devices: int, script: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Runs a script on a slice and on as many CPU devices in turn, `PAIRS` times.

    Each result is the JSON of the script's last line, with the process's wall time as `wall_s`.
    """
    python = [sys.executable, *script]
    on_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    ours, theirs = [], []
    for _ in range(PAIRS):
        ours.append(run_json(["tpusim", "exec", "--slice", slice, "--", *python], {}))
        theirs.append(run_json(python, on_cpu))
    return ours, theirs


def run_json(command: Sequence[str], variables: dict[str, str]) -> Any:
    start = time.perf_counter()
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1]) | {"wall_s": time.perf_counter() - start}
