"""GPT-2 with its real weights: greedy decoding with a KV cache, its heads sharded over the devices.

    pip install huggingface_hub safetensors "tokenizers>=1"
    tpusim exec --slice v5e-4 --numerics ieee -- python gpt2.py "Tensor processing units are"

It prints the text that JAX's CPU backend gives. The summary has the time of a token on a TPU.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL, LAYERS, HEADS, HEAD_SIZE = "openai-community/gpt2", 12, 12, 64
NEW_TOKENS = 24
SHARDINGS = {
    "attn.c_attn.weight": jax.P(None, None, "model"),
    "attn.c_proj.weight": jax.P("model"),
    "mlp.c_fc.weight": jax.P(None, "model"),
    "mlp.c_proj.weight": jax.P("model"),
    "wte.weight": jax.P(None, "model"),
}

Weights = dict[str, jax.Array]
mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(jax.sharding.AxisType.Auto,))


def load_weights() -> Weights:
    weights = {}
    for name, array in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if "c_attn" in name:
            array = array.reshape(*array.shape[:-1], 3, HEADS * HEAD_SIZE)
        spec = next((spec for end, spec in SHARDINGS.items() if name.endswith(end)), jax.P())
        weights[name] = jax.device_put(array, jax.NamedSharding(mesh, spec))
    return weights


@partial(jax.jit, donate_argnames="cache")
def decode(
    weights: Weights, cache: jax.Array, tokens: jax.Array, start: int
) -> tuple[jax.Array, jax.Array]:
    """Adds `tokens` to the cache at position `start`, and gives the likeliest token after them."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, weights[f"{name}.weight"], 1) + weights[f"{name}.bias"]

    positions = start + jnp.arange(len(tokens))
    is_seen = jnp.arange(cache.shape[1]) <= positions[:, None]
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for layer in range(LAYERS):
        block = f"h.{layer}"
        projected = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        projected = projected.reshape(-1, 3, HEADS, HEAD_SIZE)
        cache = jax.lax.dynamic_update_slice(cache, projected[None, :, 1:], (layer, start, 0, 0, 0))
        keys, values = cache[layer, :, 0], cache[layer, :, 1]
        attended = jax.nn.dot_product_attention(projected[:, 0], keys, values, mask=is_seen)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    return cache, jnp.argmax(weights["wte.weight"] @ norm("ln_f", x[-1]))


def main(prompt: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    weights, tokens, cached = load_weights(), tokenizer.encode(prompt).ids, 0
    by_heads = jax.NamedSharding(mesh, jax.P(None, None, None, "model"))
    cache = jnp.zeros((LAYERS, len(tokens) + NEW_TOKENS, 2, HEADS, HEAD_SIZE), device=by_heads)
    for _ in range(NEW_TOKENS):
        cache, token = decode(weights, cache, jnp.array(tokens[cached:]), cached)
        cached = len(tokens)
        tokens.append(int(token))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(sys.argv[1])
