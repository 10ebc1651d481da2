"""Prints what jax.grad gives for the small Llama of models.rs: `python jax_gradients.py > jax_gradients.json`."""

import json

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, EMBED, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCAB, BATCH, LENGTH = 2, 6, 5, 4, 2, 2, 7, 2, 4
LAYER = {
    "attention_norm": (EMBED,),
    "query_proj": (EMBED, HEADS, HEAD_DIM),
    "key_proj": (EMBED, KV_HEADS, HEAD_DIM),
    "value_proj": (EMBED, KV_HEADS, HEAD_DIM),
    "out_proj": (HEADS, HEAD_DIM, EMBED),
    "mlp_norm": (EMBED,),
    "mlpwi_0": (EMBED, HIDDEN),
    "mlpwi_1": (EMBED, HIDDEN),
    "mlpwo": (HIDDEN, EMBED),
}
SHAPES = {
    "embedding": (VOCAB, EMBED),
    **{name: (LAYERS, *shape) for name, shape in LAYER.items()},
    "final_norm": (EMBED,),
    "head": (VOCAB, EMBED),
}


def norm(x, scales):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scales


def rotate(x):
    half = HEAD_DIM // 2
    angle = jnp.arange(LENGTH)[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def layer(x, w):
    h = norm(x, w["attention_norm"])
    q, k, v = (jnp.einsum("bse,ehd->bshd", h, w[f"{it}_proj"]) for it in ("query", "key", "value"))
    heads = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += jnp.einsum("bshd,hde->bse", heads, w["out_proj"])
    h = norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["mlpwi_0"]) * (h @ w["mlpwi_1"])) @ w["mlpwo"], None


def loss(w, tokens):
    x, _ = jax.lax.scan(layer, w["embedding"][tokens], {name: w[name] for name in LAYER})
    scores = jax.nn.log_softmax(norm(x, w["final_norm"]) @ w["head"].T)
    return -jnp.take_along_axis(scores, tokens[..., None], -1).mean()


weights = {
    name: 0.5 * np.sin(np.arange(np.prod(shape)) ** 2 * 0.37 + index).reshape(shape)
    for index, (name, shape) in enumerate(SHAPES.items())
}
value, gradients = jax.value_and_grad(loss)(weights, np.arange(8).reshape(2, 4) * 3 % VOCAB)
rounded = [[float(f"{it:.5g}") for it in gradients[name].ravel()] for name in SHAPES]
print(json.dumps({"loss": float(value), "gradients": rounded}, separators=(",", ":")))
