"""slice: v5e-8
Plain attention over 16k tokens (batch 18, 32 heads of 256) does not fit one
chip's 16 GiB, and the compiler says so before anything runs.
"""

import jax
import jax.numpy as jnp


def attention(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k))
    return jnp.einsum("bhqk,bhkd->bhqd", weights, v)


operand = jax.ShapeDtypeStruct((18, 32, 16384, 256), jnp.bfloat16)
try:
    jax.jit(attention).lower(operand, operand, operand).compile()
    error = "no error"
except jax.errors.JaxRuntimeError as e:
    error = str(e)
assert "RESOURCE_EXHAUSTED" in error, error
assert jax.default_backend() == "tpu"
