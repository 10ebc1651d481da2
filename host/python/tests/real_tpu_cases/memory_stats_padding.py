"""slice: v4-8
memory_stats() reports a limit a little under the chip's 32 GiB, and 10,000
float32 values (40,000 bytes) take a padded allocation of 40,960 bytes.
"""

import jax
import jax.numpy as jnp

vector = jnp.ones(10_000, jnp.float32).block_until_ready()
stats = jax.local_devices()[0].memory_stats()
assert stats is not None, "memory_stats() is None"
assert 33_000_000_000 < stats["bytes_limit"] < 34_100_000_000, (
    stats
)  # varies with the runtime release
assert stats["largest_alloc_size"] == 40_960, stats
assert jax.default_backend() == "tpu"
