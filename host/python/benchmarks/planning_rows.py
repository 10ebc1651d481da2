"""Training, serving, search and fleets, as whole processes. The peer needs `pip install genz-llm`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from timing import Benchmark, Row, cpu_seconds

EXAMPLES = Path(__file__).parents[3] / "scenarios/examples"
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


def typical(arguments: list[str], runs: int = 5) -> float:
    return median(cpu_seconds(arguments)[0] for _ in range(runs))


def one_estimate() -> Iterator[Row]:
    whole, printed = cpu_seconds([sys.executable, "-c", GENZ])
    for measure, keys in [("8 chips", []), ("8,192 chips", LARGEST)]:
        ours = typical(command("run", "train-llama.toml", *keys), runs=21)
        yield Row(f"CPU time, {measure}", ours, "GenZ, one estimate", float(printed.split()[-1]))
        yield Row(f"CPU time, {measure}", ours, "GenZ, with its import", whole)


def search() -> Iterator[Row]:
    for model in ["llama3.1-70b", "deepseek3-671b"]:
        keys = ["search.exhaustive=true", "search.deadline=", f"model.name={model}"]
        seconds, printed = cpu_seconds(command("plan", "plan-training.toml", *keys))
        yield Row(f"CPU time a candidate, {model}", seconds / json.loads(printed)["evaluated"])


def serving() -> Iterator[Row]:
    yield Row("CPU time", typical(command("run", "serve-bursts.toml", "serving.requests=1e6"), 3))


def pod() -> Iterator[Row]:
    yield Row("CPU time, a fleet", typical(command("run", "fleet.toml")))
    yield Row("CPU time, one job 200 times", typical(command("run", "reliability.toml")))


BENCHMARKS: dict[str, Benchmark] = {
    "planning: one training step": one_estimate,
    "planning: search": search,
    "planning: serving a million requests": serving,
    "planning: 90 days of 9,216 chips": pod,
}
