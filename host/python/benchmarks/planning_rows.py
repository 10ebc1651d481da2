"""Scenarios, searches and sweeps, as whole processes. The peer needs `pip install genz-llm`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from timing import SCENARIOS, Benchmark, Row, cpu_seconds, has_peer, typical

EXAMPLES = SCENARIOS / "examples"
GENZ = """
import time
from GenZ import prefill_moddeling
def estimate():
    start = time.process_time()
    prefill_moddeling("meta-llama/Llama-3.1-8B", 1, 8192, "TPUv6", tensor_parallel=8)
    return time.process_time() - start
print(sorted(estimate() for _ in range(11))[5])
"""
# The largest measured run: 128 billion parameters on 32 slices of 256 chips.
LARGEST = [
    "hardware={slice='v5e-256', slices=32}",
    "model={layers=64, d_model=10240, d_ff=65536, heads=64, head_dim=256, vocab=32768,"
    " gated_mlp=false, tied_embeddings=true}",
    "training={sequence_length=2048, global_batch=8192, mesh={fsdp=16, tensor=16}}",
]


def command(name: str, example: str, *keys: str) -> list[str]:
    return ["tpusim", name, str(EXAMPLES / example), "--json", *(f"--set={key}" for key in keys)]


def one_estimate() -> Iterator[Row]:
    peers: dict[str, float | None] = {"": None}
    if has_peer(sys.executable, "GenZ", "genz-llm"):
        whole, printed = cpu_seconds([sys.executable, "-c", GENZ])
        peers = {"GenZ, one estimate": float(printed.split()[-1]), "GenZ, with its import": whole}
    for measure, keys in [("8 chips", []), ("8,192 chips", LARGEST)]:
        ours = typical(*command("run", "train-llama.toml", *keys), runs=21)
        yield from (Row(f"CPU time, {measure}", ours, *peer) for peer in peers.items())


def search() -> Iterator[Row]:
    batches = f"search.global_batch={[2048 * times for times in range(1, 11)]}"
    # The default search: every axis, on one slice.
    pod = ["hardware.slice=v5p-8192", "training.global_batch=4096"]
    pod += [f"search.{key}=" for key in ["generation", "axes", "max_chips"]]
    searches = [("llama3.1-70b", more) for more in [[], [batches], pod]]
    searches += [(model, []) for model in ["mixtral-8x7b", "gemma3-27b", "deepseek3-671b"]]
    for model, more in searches:
        keys = ["search.exhaustive=true", "search.deadline=", f"model.name={model}", *more]
        seconds, printed = cpu_seconds(command("plan", "plan-training.toml", *keys))
        count = json.loads(printed)["evaluated"]
        yield Row(f"CPU time for one of {count:,} candidates, {model}", seconds / count)


def growing(example: str, key: str, *sizes: object) -> Iterator[Row]:
    for size in sizes:
        yield Row(f"CPU time, {key} = {size}", typical(*command("run", example, f"{key}={size}")))


def sweep() -> Iterator[Row]:
    for rows in [1000, 10_000]:
        grid = f"sweep.training.global_batch={[8 * times for times in range(1, rows + 1)]}"
        yield Row(f"CPU time, {rows:,} rows", typical(*command("sweep", "train-llama.toml", grid)))


def calibrate() -> Iterator[Row]:
    header, *rows = (SCENARIOS / "measurements/chip.csv").read_text().splitlines(keepends=True)
    for copies in [1, 10]:
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
            print(header, *rows * copies, sep="", file=table, flush=True)
            seconds = typical("tpusim", "calibrate", table.name)
        yield Row(f"CPU time, {len(rows) * copies:,} rows", seconds)


BENCHMARKS: dict[str, Benchmark] = {
    "planning: one training step": one_estimate,
    "planning: search": search,
    "planning: serving": partial(growing, "serve-bursts.toml", "serving.requests", "1e5", "1e6"),
    "planning: fleet": partial(growing, "fleet.toml", "fleet.duration", "90 days", "900 days"),
    "planning: failures": partial(growing, "reliability.toml", "reliability.runs", 200, 2000),
    "planning: sweep": sweep,
    "planning: calibrate": calibrate,
}
