"""Training that survives a preemption: on SIGTERM it saves a checkpoint, and it starts from the last.

    tpusim exec --slice v5e-8 --fault kind=preempt,launch=20 -- python preemptible_training.py DIR
    tpusim exec --slice v5e-8 -- python preemptible_training.py DIR

The second run prints the loss that an undisturbed run reaches.
"""

import signal
import sys
import threading
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

STEPS, BATCH, WIDTH = 50, 64, 32
PREEMPTED = 75  # EX_TEMPFAIL: run it again.

mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
by_rows, everywhere = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
optimizer = optax.adam(1e-2)


def initial_state() -> Any:
    weights = 0.1 * jax.random.normal(jax.random.key(0), (WIDTH, WIDTH))
    return {"weights": weights, "moments": optimizer.init(weights)}


def train_step(state: Any, step: int) -> tuple[Any, jax.Array]:
    inputs = jax.random.normal(jax.random.key(step), (BATCH, WIDTH))
    inputs = jax.lax.with_sharding_constraint(inputs, by_rows)

    def loss_of(weights: jax.Array) -> jax.Array:
        return jnp.mean((jnp.tanh(inputs @ weights) - jnp.sin(inputs)) ** 2)

    loss, gradient = jax.value_and_grad(loss_of)(state["weights"])
    update, moments = optimizer.update(gradient, state["moments"])
    return {"weights": state["weights"] + update, "moments": moments}, loss


def main() -> int:
    notice = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: notice.set())
    state = jax.jit(initial_state, out_shardings=everywhere)()
    jitted = jax.jit(train_step, out_shardings=everywhere)

    with ocp.CheckpointManager(Path(sys.argv[1]).absolute()) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        for step in range(done + 1, STEPS + 1):
            state, loss = jax.block_until_ready(jitted(state, step))
            if notice.is_set() and step < STEPS:
                checkpoints.save(step, args=ocp.args.StandardSave(state), force=True)
                print(f"preempted after step {step}")
                return PREEMPTED
    print(f"steps {done + 1} to {STEPS}: loss {float(loss)!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
