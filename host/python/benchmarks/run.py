"""Times tpusim beside its peers, and prints a Markdown table.

    python host/python/benchmarks/run.py [WORD...]

runs the benchmarks whose names contain any of the words, or all of them. Each `*_rows.py` beside
this file has a `BENCHMARKS` dictionary from a name to a function that yields rows.
"""

import importlib
import sys
from pathlib import Path

from timing import Benchmark, duration


def main() -> None:
    benchmarks: dict[str, Benchmark] = {}
    for module in sorted(Path(__file__).parent.glob("*_rows.py")):
        benchmarks |= importlib.import_module(module.stem).BENCHMARKS
    chosen = [name for name in benchmarks if any(word in name for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(f"no benchmark has such a name; there are: {', '.join(benchmarks)}")

    print("| Benchmark | Measure | tpusim | Peer | Peer's time | Speed-up |")
    print("|---|---|--:|---|--:|--:|")
    for name in chosen:
        for row in benchmarks[name]():
            peer = ["", "", ""]
            if row.peer_seconds is not None:
                peer = [
                    row.peer,
                    duration(row.peer_seconds),
                    f"{row.peer_seconds / row.seconds:.2f}x",
                ]
            print(
                "|", " | ".join([name, row.measure, duration(row.seconds), *peer]), "|", flush=True
            )


if __name__ == "__main__":
    main()
