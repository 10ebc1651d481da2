"""slice: v5e-8
Doubling the smallest float32 subnormal gives zero on a TPU, where recent GPUs
keep the value.
"""

import jax
import numpy as np

tiny = np.uint32(1).view(np.float32)
bits = int(np.asarray(jax.jit(lambda v: 2 * v)(tiny)).view(np.uint32))
assert bits == 0, f"result has bit pattern {bits}"
assert jax.default_backend() == "tpu"
