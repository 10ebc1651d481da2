"""A small language model, trained with FSDP and tensor parallelism. Tests plant faults in it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, BATCH, LENGTH, WIDTH, HIDDEN, HEADS, VOCABULARY = 4, 128, 128, 1024, 4096, 8, 32768
HEAD_WIDTH = 128
DTYPE = jnp.bfloat16
optimizer = optax.adamw(1e-3)
mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("data", "model"))


def on_mesh(*axes):
    return NamedSharding(mesh, P(*axes))


def constrain(x, *axes):
    return jax.lax.with_sharding_constraint(x, on_mesh(*axes))


def initial_weights():
    def weight(shape, *axes):
        return jnp.full(shape, 0.01, jnp.float32, device=on_mesh(*axes))

    return {
        "embedding": weight((VOCABULARY, WIDTH), None, "data"),
        "unembedding": weight((WIDTH, VOCABULARY), "data", None),
        "layers": {
            "qkv": weight((LAYERS, 3, WIDTH, HEADS, HEAD_WIDTH), None, None, "data", "model"),
            "out": weight((LAYERS, HEADS, HEAD_WIDTH, WIDTH), None, "model", None, "data"),
            "up": weight((LAYERS, WIDTH, HIDDEN), None, "data", "model"),
            "down": weight((LAYERS, HIDDEN, WIDTH), None, "model", "data"),
        },
    }


def normalise(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def layer(x, weights):
    query, key, value = jnp.einsum("bsd,cdhk->cbshk", normalise(x), weights["qkv"])
    scores = jax.nn.softmax(jnp.einsum("bshk,bthk->bhst", query, key))
    attended = jnp.einsum("bhst,bthk->bshk", scores, value)
    x += jnp.einsum("bshk,hkd->bsd", attended, weights["out"])
    hidden = normalise(x) @ weights["up"]
    hidden = constrain(jax.nn.gelu(hidden), "data", None, "model")
    x += hidden @ weights["down"]
    return constrain(x, "data"), None


def loss_of(weights, tokens):
    weights = jax.tree.map(lambda it: it.astype(DTYPE), weights)
    x = constrain(weights["embedding"][tokens], "data")
    x, _ = jax.lax.scan(jax.checkpoint(layer), x, weights["layers"])
    logits = normalise(x) @ weights["unembedding"]
    logits = constrain(logits, "data", None, "model")
    targets = jax.nn.one_hot(jnp.roll(tokens, -1, 1), VOCABULARY, dtype=DTYPE)
    return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.sum(logits * targets, -1))


def initial_state():
    weights = initial_weights()
    state = weights, optimizer.init(weights)
    return jax.tree.map(lambda it: it if it.ndim else jax.device_put(it, on_mesh()), state)


state = initial_state()
shardings = jax.tree.map(lambda it: it.sharding, state)


@functools.partial(jax.jit, out_shardings=(shardings, None), donate_argnums=0)
def train_step(state, tokens):
    weights, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
    updates, moments = optimizer.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), loss


tokens = jnp.zeros((BATCH, LENGTH), jnp.int32, device=on_mesh("data"))
for _ in range(4):
    state, loss = train_step(state, tokens)
loss.block_until_ready()
