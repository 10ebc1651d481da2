"""slice: v4-256
The 128 chips form a 4x4x8 torus and no group of its axes multiplies to 64, so a
(2, 64, 1) device mesh is refused although the device count is right.
"""

import jax
from jax.experimental import mesh_utils

assert jax.device_count() == 128, jax.device_count()
try:
    mesh_utils.create_device_mesh((2, 64, 1))
    error = "no error"
except NotImplementedError as e:
    error = str(e)
assert "size 64" in error and "[4, 4, 8]" in error, error
assert jax.default_backend() == "tpu"
