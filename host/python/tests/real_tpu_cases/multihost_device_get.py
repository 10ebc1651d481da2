"""slice: v4-16 --processes
With two hosts of four chips, each running this script, copying an array that is
sharded over all eight chips to the host fails: half of it is not addressable.
"""

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = jax.make_mesh((8,), ("model",), axis_types=(AxisType.Auto,))
token_ids = jax.jit(lambda: jnp.arange(64), out_shardings=NamedSharding(mesh, P("model")))()
try:
    jax.device_get(token_ids)
    error = "no error"
except RuntimeError as e:
    error = str(e)
assert "non-addressable" in error, error
assert jax.default_backend() == "tpu"
