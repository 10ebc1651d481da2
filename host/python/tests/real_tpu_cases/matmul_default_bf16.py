"""slice: v3-8
A float32 matrix product at default precision rounds its operands to bfloat16,
so even a 2x2 product is wrong in the fourth decimal place.
"""

import jax
import jax.numpy as jnp
import numpy as np

left = np.float32([0.3744, 0.1656, 0.4707, 0.1663]).reshape(2, 2)
right = np.float32([0.3946, 0.1186, 0.1569, 0.3145]).reshape(2, 2)
measured_on_tpu = [0.17405128, 0.09669876, 0.21180916, 0.10805416]

got = np.asarray(jnp.dot(left, right)).ravel()
assert np.allclose(got, measured_on_tpu, rtol=0, atol=5e-8), f"not the TPU's values: {got}"
assert jax.default_backend() == "tpu"
