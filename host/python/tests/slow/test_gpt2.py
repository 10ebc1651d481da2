"""A model with real weights, which it downloads: see the example for what it needs."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/gpt2.py"
PROMPT = "Tensor processing units are"


def test_gpt2_writes_what_it_writes_on_the_cpu(run_script):
    one_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    expected = subprocess.check_output([sys.executable, EXAMPLE, PROMPT], env=one_cpu, text=True)
    result = run_script("v5e-4 --numerics ieee", EXAMPLE, PROMPT)
    assert result.stdout == expected and len(expected) > 2 * len(PROMPT)
    busiest = result.record["programs"][0]
    assert (busiest["name"], busiest["devices"]) == ("jit_decode", 4)
