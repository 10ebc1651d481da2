"""slice: v4-8
A dot product of two int64 vectors fails to compile with an UNIMPLEMENTED error
about X64 types.
"""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
counts, prices = jnp.asarray(np.int64([7, 1, 4])), jnp.asarray(np.int64([2, 9, 6]))
try:
    jax.lax.dot(counts, prices).block_until_ready()
    error = "no error"
except jax.errors.JaxRuntimeError as e:
    error = str(e)
assert "UNIMPLEMENTED" in error and "X64" in error, error
assert jax.default_backend() == "tpu"
