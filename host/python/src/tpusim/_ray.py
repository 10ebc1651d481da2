"""The driver behind `tpusim sweep --ray`: each line of input is a batch for one Ray task."""

import importlib
import json
import os
import queue
import sys
import threading
from typing import Any, TextIO


def run_batch(line: str, version: str) -> str:
    """Runs on a node, with that node's own binary."""
    from tpusim import _binary

    found = _binary.output(["--version"]).split()[-1]
    if found != version:
        raise RuntimeError(f"a node has tpusim {found}, and the driver has {version}")
    return _binary.output(["batch"], line)


def answer(ray: Any, tasks: "queue.Queue[tuple[str, Any] | None]", output: TextIO) -> None:
    """A task that fails costs only its own rows."""
    for line, task in iter(tasks.get, None):
        try:
            result = ray.get(task).strip()
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            result = json.dumps(
                [{"Err": f"its Ray task failed: {cause}"} for _ in json.loads(line)]
            )
        try:
            print(result, file=output, flush=True)
        except BrokenPipeError:
            return


def main(address: str, version: str) -> None:
    # Ray prints to stdout, which here belongs to the results.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray = importlib.import_module("ray")
        ray.init(address=address, logging_level="error", log_to_driver=False)
    except (ImportError, ConnectionError, ValueError) as error:
        sys.exit(f"tpusim: {error}")
    print("ready", file=output, flush=True)
    remote = ray.remote(run_batch)
    tasks: queue.Queue[tuple[str, Any] | None] = queue.Queue()
    answering = threading.Thread(target=answer, args=(ray, tasks, output), daemon=True)
    answering.start()
    for line in sys.stdin.buffer:
        tasks.put((line.decode(), remote.remote(line.decode(), version)))
    tasks.put(None)
    answering.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
