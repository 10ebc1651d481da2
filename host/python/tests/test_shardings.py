"""Shardings and collectives against JAX's CPU backend, which runs the real Shardy and XLA's
partitioner. TPUSIM_SEEDS sets how many random programs are compared."""

import json
import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SEEDS = int(os.environ.get("TPUSIM_SEEDS", "30"))
MESHES = [{"a": 4, "b": 2}, {"a": 2, "b": 2, "c": 2}, {"a": 8}, {"a": 2, "b": 4}]
OPS = ["binary", "binary", "unary", "matmul", "matmul", "reduce", "broadcast", "reshape"]
OPS += ["transpose", "slice", "concatenate", "gather", "cumulative", "scan", "constraint"]
PROGRAMS = Path(__file__).parent / "programs"


def random_spec(rng, shape, axes):
    spec = [() for _ in shape]
    for name in rng.sample(sorted(axes), len(axes)):
        dim = rng.randrange(len(shape) + 1)
        if dim < len(shape) and shape[dim] % math.prod(axes[it] for it in (*spec[dim], name)) == 0:
            spec[dim] += (name,)
    return P(*(names or None for names in spec))


def random_op(rng, x, pool, mesh):
    """Applies one op to `x`, with other operands from `pool`."""
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    alike = rng.choice([y for y in pool if y.shape == x.shape])
    match rng.choice(OPS):
        case "binary":
            return rng.choice([jnp.add, jnp.multiply, jnp.maximum])(x, alike)
        case "matmul":
            others = [y for y in pool if size in y.shape and x.ndim + y.ndim in (3, 4, 5)]
            y = rng.choice(others) if others else None
            return x if y is None else jnp.tensordot(x, y, (axis, y.shape.index(size)))
        case "reduce" if x.ndim > 1:
            return rng.choice([jnp.sum, jnp.max])(x, axis, keepdims=rng.random() < 0.3)
        case "broadcast":
            return alike - x.sum(axis, keepdims=True)
        case "reshape":
            first = rng.choice([n for n in (1, 2, 4, 8, 16) if x.size % n == 0])
            return x.reshape(rng.choice([(-1,), (first, -1), (-1, first)]))
        case "transpose":
            return x.transpose(rng.sample(range(x.ndim), x.ndim))
        case "slice" if size > 2:
            start, stop = rng.choice([(0, size // 2), (size // 2, size), (1, size), (0, 1)])
            return jax.lax.slice_in_dim(x, start, stop, axis=axis)
        case "concatenate":
            return jnp.concatenate([x, alike], axis)
        case "gather":
            rows = rng.choice([y for y in pool if y.ndim + x.ndim <= 4] or [jnp.arange(8)])
            return jnp.take(x, rows.astype(jnp.int32), axis, mode="clip")
        case "cumulative":
            return jnp.cumsum(x, axis)
        case "scan" if x.ndim > 1:
            carry, stacked = jax.lax.scan(lambda c, row: (c + row, c * row), alike[0], x)
            return rng.choice([carry, stacked])
        case "constraint":
            spec = random_spec(rng, x.shape, mesh.shape)
            spec = P(*(P.UNCONSTRAINED if rng.random() < 0.3 else names for names in spec))
            return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        case _:
            return jnp.tanh(x)


def random_program(seed, platform):
    rng = random.Random(seed)
    axes = rng.choice(MESHES)
    mesh = Mesh(np.reshape(jax.devices(platform), tuple(axes.values())), tuple(axes))
    shapes = [tuple(rng.choices([8, 16], k=rng.choice([1, 2, 2, 2, 3]))) for _ in range(2)]
    arguments = [
        jax.ShapeDtypeStruct(
            shape, jnp.float32, sharding=NamedSharding(mesh, random_spec(rng, shape, axes))
        )
        for shape in shapes * 2
    ]

    def program(*pool):
        pool = list(pool)
        for _ in range(rng.randint(3, 9)):
            pool.append(random_op(rng, rng.choice(pool[-4:]), pool, mesh))
        return pool[-3:]

    return jax.jit(program, keep_unused=True).lower(*arguments)


def output_tiles(seed, platform):
    """For each output, the part of it that each device holds."""
    lowered = random_program(seed, platform)
    outputs = zip(lowered.compile().output_shardings, lowered.out_info, strict=True)
    maps = [sharding.devices_indices_map(info.shape) for sharding, info in outputs]
    return [[tiles[device] for device in jax.devices(platform)] for tiles in maps]


@pytest.mark.tpu("v5e-8")
def test_output_shardings_of_random_programs_are_shardys():
    pairs = [
        (seed, ours == theirs)
        for seed in range(SEEDS)
        for ours, theirs in zip(output_tiles(seed, "tpu"), output_tiles(seed, "cpu"), strict=True)
    ]
    wrong = [seed for seed, is_equal in pairs if not is_equal]
    print(f"{len(pairs) - len(wrong)} of {len(pairs)} output shardings agree; not: {wrong}")
    assert len(wrong) <= 0.03 * len(pairs)


def bytes_sent(record):
    (step,) = (program for program in record["programs"] if program["name"] == "jit_step")
    halved = [op for op in step["ops"] if op["name"] == "sliced all-reduce"]
    return sum(op.get("collective_bytes", 0) / (1 + (op in halved)) for op in step["ops"])


def mark_sliced_all_reduces(hlo):
    """On a TPU these would be reduce-scatters, which send half as much."""
    for name in re.findall(r"dynamic-slice\((%all-reduce[.\d]*),", hlo):
        line = rf'({re.escape(name)} = .* op_name=")[^"]*'
        hlo = re.sub(line, r"\1sliced all-reduce", hlo)
    return hlo


@pytest.mark.parametrize("program", ["train_transformer.py", "moe_shard_map.py"])
def test_bytes_sent_are_those_of_xlas_partitioner(program, run_script, tmp_path):
    dump = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit_step"
    flags = f"{dump} --xla_dump_hlo_pass_re=spmd-part --xla_backend_optimization_level=0"
    arguments = ["--compile-only"] if program.startswith("train") else ["--steps", "1"]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    subprocess.run([sys.executable, PROGRAMS / program, *arguments], env=on_cpu, check=True)

    def timed(pattern, edit=str):
        (file,) = tmp_path.glob(pattern)
        file.write_text(edit(file.read_text()))
        command = ["tpusim", "run", file, "--slice", "v5e-8", "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    theirs = bytes_sent(timed("*after_spmd-partitioning*.txt", mark_sliced_all_reduces))
    ours = bytes_sent(run_script("v5e-8", PROGRAMS / program, "--steps", "1").record)
    assert ours == pytest.approx(theirs, rel=0.1)
    assert bytes_sent(timed("*before_optimizations.txt")) == pytest.approx(ours, rel=0.01)
