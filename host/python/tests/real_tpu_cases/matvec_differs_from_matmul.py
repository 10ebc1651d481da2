"""slice: v3-8
Multiplying two rows by a matrix together uses bfloat16 operands, but multiplying
them one at a time stays in float32, so results depend on the batch size.
"""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update(
    "jax_threefry_partitionable", False
)  # the random stream the values were measured with
keys = jax.random.split(jax.random.PRNGKey(0), 3)
rows, matrix = jax.random.normal(keys[1], (1, 2, 4)), jax.random.normal(keys[2], (4, 2))

together = np.asarray(jnp.dot(rows, matrix)).ravel()
one_by_one = np.concatenate(
    [np.asarray(jnp.dot(rows[:, i : i + 1], matrix)).ravel() for i in range(2)]
)

# The two answers are at least 1.8e-3 apart; the tolerance covers the sampler's own rounding.
assert np.allclose(one_by_one, [0.31908777, 5.3246055, 0.60039854, 3.6162388], rtol=0, atol=2e-4), (
    one_by_one
)
assert np.allclose(together, [0.31184387, 5.3089447, 0.5985794, 3.6086464], rtol=0, atol=2e-4), (
    f"batched product is not the TPU's: {together}"
)
assert jax.default_backend() == "tpu"
