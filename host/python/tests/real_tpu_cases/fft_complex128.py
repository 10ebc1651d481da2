"""slice: v3-8
With 64-bit types enabled, an FFT of float64 data is refused because the TPU has
no complex128.
"""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
signal = jnp.asarray(np.linspace(1.0, 4.0, 4))
try:
    jnp.fft.fft(signal).block_until_ready()
    error = "no error"
except jax.errors.JaxRuntimeError as e:
    error = str(e)
assert "C128" in error and "not supported" in error, error
assert jax.default_backend() == "tpu"
