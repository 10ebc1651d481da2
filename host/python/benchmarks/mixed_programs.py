"""Times programs unlike each other, warm, on JAX's default backend, and prints one JSON line.

It knows nothing of tpusim. Arguments are the names of programs to run; the default is all of them.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Program = tuple[Callable[..., Any], tuple[Any, ...]]
PROGRAMS: dict[str, Callable[[], Program]] = {}
RANDOM = np.random.default_rng(0)


def program(make: Callable[[], Program]) -> Callable[[], Program]:
    PROGRAMS[make.__name__] = make
    return make


def normal(*shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(RANDOM.standard_normal(shape, np.float32) * scale)


def integers(bound: int, *shape: int) -> jax.Array:
    return jnp.asarray(RANDOM.integers(0, bound, shape, np.int32))


def convolve(x: Any, kernel: Any, stride: int = 1, groups: int = 1) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


@program
def convnet_gradient() -> Program:
    def loss(kernels: Any, x: Any) -> Any:
        for kernel in kernels:
            x = jax.nn.relu(convolve(x, kernel))
            x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.mean()

    kernels = [normal(3, 3, a, b, scale=0.1) for a, b in [(3, 32), (32, 64), (64, 128)]]
    return jax.jit(jax.grad(loss)), (kernels, normal(16, 32, 32, 3))


@program
def separable_convolution() -> Program:
    def block(x: Any, depthwise: Any, pointwise: Any) -> Any:
        return convolve(jax.nn.relu6(convolve(x, depthwise, groups=96)), pointwise)

    return jax.jit(block), (normal(8, 56, 56, 96), normal(3, 3, 1, 96), normal(1, 1, 96, 24))


@program
def lstm_gradient() -> Program:
    def loss(weights: Any, inputs: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ weights, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return lax.scan(cell, (jnp.zeros((16, 128)),) * 2, inputs)[1].sum()

    return jax.jit(jax.grad(loss)), (normal(256, 512, scale=0.05), normal(100, 16, 128))


@program
def small_vector_scan() -> Program:
    def step(state: Any, force: Any) -> Any:
        velocity = state[1] + 0.01 * (force - jnp.sin(state[0]))
        return (state[0] + 0.01 * velocity, velocity), velocity.sum()

    return jax.jit(lambda x: lax.scan(step, (x[0], x[1]), x)), (normal(2000, 256),)


@program
def small_rnn() -> Program:
    def run(weights: Any, inputs: Any) -> Any:
        return lax.scan(lambda h, x: (jnp.tanh(weights @ h + x), h), inputs[0], inputs)

    return jax.jit(run), (normal(32, 32, scale=0.1), normal(5000, 32))


@program
def game_of_life() -> Program:
    def step(_: Any, cells: Any) -> Any:
        near = sum(jnp.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - cells
        return ((near == 3) | ((cells == 1) & (near == 2))).astype(jnp.uint8)

    cells = integers(2, 512, 512).astype(jnp.uint8)
    return jax.jit(lambda cells: lax.fori_loop(0, 10, step, cells)), (cells,)


@program
def decode_with_cache() -> Program:
    def decode(weights: Any, cache: Any, x: Any) -> Any:
        def token(position: Any, state: Any) -> Any:
            (keys, values), x = state
            q, k, v = (part.reshape(4, 8, 1, 64) for part in jnp.split(x @ weights, 3, -1))
            keys = lax.dynamic_update_slice_in_dim(keys, k, position, 2)
            values = lax.dynamic_update_slice_in_dim(values, v, position, 2)
            scores = jnp.einsum("bhqd,bhkd->bhqk", q, keys) / 8
            scores = jax.nn.softmax(jnp.where(jnp.arange(256) <= position, scores, -1e9))
            return (keys, values), x + jnp.einsum("bhqk,bhkd->bhqd", scores, values).reshape(4, -1)

        return lax.fori_loop(0, 64, token, ((cache, cache), x))[1]

    return jax.jit(decode), (normal(512, 1536, scale=0.01), normal(4, 8, 256, 64), normal(4, 512))


@program
def attention_bf16() -> Program:
    x = normal(2, 512, 8, 64).astype(jnp.bfloat16)
    return jax.jit(lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)), (x,)


@program
def matrix_vector() -> Program:
    def iterate(a: Any, x: Any) -> Any:
        return lax.fori_loop(0, 20, lambda _, x: jnp.tanh(a @ x) @ a, x)

    return jax.jit(iterate), (normal(1024, 1024, scale=0.03), normal(1024))


@program
def embedding_gradient() -> Program:
    gradient = jax.grad(lambda table, ids: jnp.square(table[ids]).sum())
    return jax.jit(gradient), (normal(20000, 128), integers(20000, 32768))


@program
def gather_and_histogram() -> Program:
    def count(values: Any, ids: Any) -> Any:
        return jnp.zeros(4096).at[ids % 4096].add(values[ids])

    return jax.jit(count), (normal(1 << 20), integers(1 << 20, 1 << 20))


@program
def sort_and_top_k() -> Program:
    return jax.jit(lambda x: (jnp.argsort(x[:16]), lax.top_k(x, 8))), (normal(128, 8192),)


@program
def argmax_and_cumsum() -> Program:
    return jax.jit(lambda x: (x.argmax(-1), x.cumsum(-1))), (normal(256, 8192),)


@program
def random_numbers() -> Program:
    def sample(key: Any) -> Any:
        return jax.random.normal(key, (1024, 1024)) * jax.random.bernoulli(key, 0.9, (1024, 1024))

    return jax.jit(sample), (jax.random.key(0),)


@program
def heat_stencil() -> Program:
    def step(_: Any, u: Any) -> Any:
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(0.6 * u[1:-1, 1:-1] + 0.1 * around)

    return jax.jit(lambda u: lax.fori_loop(0, 50, step, u)), (normal(512, 512),)


@program
def pairwise_forces() -> Program:
    def forces(x: Any) -> Any:
        gaps = x[:, None] - x[None]
        return (gaps * (jnp.square(gaps).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)

    return jax.jit(forces), (normal(1024, 3),)


@program
def fourier_filter() -> Program:
    def blur(x: Any, gain: Any) -> Any:
        return jnp.fft.irfft2(jnp.fft.rfft2(x) * gain)

    return jax.jit(blur), (normal(8, 256, 256), normal(256, 129))


@program
def linear_solves() -> Program:
    def solve(a: Any, b: Any) -> Any:
        return jnp.linalg.solve(a, b), jnp.linalg.cholesky(a @ a.T + jnp.eye(512))

    return jax.jit(solve), (normal(512, 512), normal(512, 64))


@program
def qr_and_eigh() -> Program:
    return jax.jit(lambda a: (jnp.linalg.qr(a), jnp.linalg.eigh(a.T @ a))), (normal(512, 192),)


@program
def scalar_loop() -> Program:
    def iterate(x: Any) -> Any:
        return lax.fori_loop(0, 200_000, lambda i, x: 3.7 * x * (1 - x) + 1e-9 * i, x)

    return jax.jit(iterate), (jnp.float32(0.3),)


@program
def eager_ops() -> Program:
    def eager(x: Any) -> Any:
        for _ in range(100):
            x = jnp.tanh(x * x + x.sum())
        return x

    return eager, (normal(8, 8),)


@program
def transfers() -> Program:
    def round_trip(x: Any) -> Any:
        return np.asarray(jax.device_put(x) + 1)

    return round_trip, (RANDOM.standard_normal((2048, 2048), np.float32).T,)


def best_seconds(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    """The fastest call after the first, of at least five and of as many as fit in half a second."""
    jax.block_until_ready(function(*arguments))
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.5:
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    seconds = {name: best_seconds(*PROGRAMS[name]()) for name in sys.argv[1:] or PROGRAMS}
    print(json.dumps({"backend": jax.default_backend(), "seconds": seconds}))
