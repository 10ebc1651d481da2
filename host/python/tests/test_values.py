"""Values beside JAX's CPU backend, NumPy and the identities that define them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

pytestmark = pytest.mark.tpu("v5e-8", numerics="ieee")


def normal(*shape, dtype="float32"):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(jnp.dtype(dtype))


def assert_close(got, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def on_both(function, *arguments):
    for platform in ["tpu", "cpu"]:
        yield jax.jit(function)(*jax.device_put(arguments, jax.devices(platform)[0]))


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 1), "SAME")


def ragged(x):
    def layer(rows, weights):
        return jnp.sin(lax.ragged_dot(rows, weights, jnp.array([9, 0, 20]))).sum()

    return jax.value_and_grad(layer, (0, 1))(x, x[:21].reshape(3, 40, 7))


FUNCTIONS = {
    "special": lambda x: [lax.erf(x), lax.lgamma(x), jnp.abs(x) ** x, jnp.tan(x), jnp.sin(1e7 * x)],
    "running totals": lambda x: [x.cumsum(0), lax.cummax(x, 1, True), lax.cumlogsumexp(x, 1)],
    "arguments": lambda x: [x.round().argmax(0), jnp.sqrt(x).argmin(1), (x > 1).argmax(1)],
    "sorts": lambda x: [
        jnp.lexsort(x.round()[:3]),
        jnp.sqrt(x).argsort(0),
        lax.top_k(x.round(), 5),
    ],
    "approximate top k": lambda x: lax.approx_min_k(x, 3),
    "pooling": jax.value_and_grad(lambda x: jnp.square(pool(x)).sum()),
    "transforms": lambda x: [jnp.fft.rfft2(x), jnp.fft.ifft(x, axis=0), jnp.fft.irfft2(x, (9, 15))],
    "ragged dot": ragged,
    "division": lambda x: jnp.divmod((x * 1e9).astype("int32"), (x[::-1] * 3).astype("int32")),
    "powers of two": lambda x: [
        op((x * 50).astype("int32").astype(dtype), np.dtype(dtype).type(divisor))
        for op in [lax.div, lax.rem]
        for dtype in ["int8", "uint8", "int32", "uint32"]
        for divisor in [1, 8, 64]
    ],
    "indices": lambda x: [x[:, (x[0] * 9).astype(int)], x.at[(x[0] * 20).astype(int)].subtract(1)],
    "bits": lambda x: [lax.bitcast_convert_type(x, dtype) for dtype in ["uint8", "uint4"]],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_agree_with_the_cpu_backend(name):
    assert_close(*on_both(FUNCTIONS[name], normal(33, 40)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_integer_division_by_constants_rounds_down(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min + 1, *range(-70, 70), limits.max]).astype(dtype)
    divisors = [n for n in [1, 2, 3, 8, 64, 2**30, -1, -4] if limits.min <= n <= limits.max]
    results = jax.jit(lambda x: [(x // n, x % n) for n in divisors])(x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(results, [(x // n, x % n) for n in divisors])


@pytest.mark.parametrize("algorithm", ["RNG_DEFAULT", "RNG_THREE_FRY"])
def test_random_streams_are_the_cpu_backends(algorithm):
    def draw(state):
        choice = lax.RandomAlgorithm[algorithm]
        cases = [((3, 5), "uint32"), ((3, 4), "uint8"), ((), "uint32")]
        key = jax.random.wrap_key_data(state[:2])
        return [lax.rng_bit_generator(state, *case, choice) for case in cases], jax.random.bits(key)

    assert_close(*on_both(draw, np.uint32([1, 2, 3, 4])), tolerance=0)


NARROW = ["bfloat16", "float16", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3fn"]
NARROW += ["float8_e4m3b11fnuz", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_round_as_numpy_does(dtype):
    x = (np.arange(1 << 19, dtype=np.uint32) << 13).view(np.float32)
    x = x[~np.isnan(x)]
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(jnp.dtype(dtype)).astype(np.float32)
    np.testing.assert_array_equal(jnp.asarray(x).astype(dtype).astype("float32"), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("size", [1, 5, 70])
def test_factorizations_multiply_back(size, dtype):
    def adjoint(x):
        return x.conj().swapaxes(-1, -2)

    a, b = normal(2, size + 3, size, dtype=dtype), normal(2, size, 3, dtype=dtype)
    gram = adjoint(a) @ a / size + np.eye(size, dtype=dtype)
    q, r = jnp.linalg.qr(a)
    values, vectors = jnp.linalg.eigh(gram)
    lower = jnp.linalg.cholesky(gram)
    assert_close([q @ r, lower @ adjoint(lower), gram @ jnp.linalg.solve(gram, b)], [a, gram, b])
    assert_close([values, gram @ vectors], [np.linalg.eigvalsh(gram), vectors * values[:, None]])
    assert_close(*on_both(lax.linalg.lu, adjoint(a)), tolerance=1e-3)
    solution = lax.linalg.triangular_solve(
        lower, adjoint(b), lower=True, transpose_a=True, conjugate_a=True
    )
    assert_close(solution @ adjoint(lower), adjoint(b))


def ring(x):
    def step(_, x):
        return 0.5 * x + lax.ppermute(x, "a", [(i, (i + 1) % 4) for i in range(4)])

    return lax.fori_loop(0, 3, step, x)


def own_window(x):
    row = lax.dynamic_slice_in_dim(x, lax.axis_index("a") ** 2 % 5, 2)
    return lax.dynamic_update_slice(x, -row, (lax.axis_index("b"), 0))


BODIES = {
    "matmul": lambda x: lax.psum_scatter(
        x @ lax.all_gather(x, "b", axis=1, tiled=True), "b", tiled=True
    ),
    "gradient": lambda x: lax.psum((jnp.sin(x).T @ x[:, :3]).T, ("a", "b")),
    "all to all": lambda x: lax.all_to_all(x, ("b", "a"), 0, 1, tiled=True),
    "groups": lambda x: lax.pmax(x, "a", axis_index_groups=[[0, 3], [1, 2]]),
    "ring": ring,
    "own window": own_window,
    "own branch": lambda x: lax.switch(lax.axis_index("a"), [jnp.sin, jnp.cos, jnp.sort], x),
    "own trip count": lambda x: lax.while_loop(lambda x: jnp.abs(x[0, 0]) < 9, lambda x: 2 * x, x),
    "indexing": lambda x: x.at[x.argmax(1)].add(x[x.argmin(1)]).cumsum(0),
    "solve": lambda x: jnp.linalg.solve(x + 5 * jnp.eye(8), x),
}


@pytest.mark.parametrize("name", BODIES)
def test_per_device_code_agrees_with_the_cpu_backend(name):
    def run(platform):
        devices = np.reshape(jax.devices(platform), (4, 2))
        mesh = jax.sharding.Mesh(devices, ("a", "b"), axis_types=(AxisType.Auto,) * 2)
        specs = {"in_specs": P("a", "b"), "out_specs": P("a", "b")}
        return jax.jit(jax.shard_map(BODIES[name], mesh=mesh, check_vma=False, **specs))(x)

    x = normal(32, 16)
    assert_close(run("tpu"), run("cpu"))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older versions send no such pairs")
def test_asynchronous_collectives_are_the_plain_ones():
    from jax._src.lax import parallel

    calls = {
        "psum": {},
        "all_gather": {"axis": 1, "tiled": True},
        "psum_scatter": {"tiled": True},
        "all_to_all": {"split_axis": 0, "concat_axis": 1, "tiled": True},
        "ppermute": {"perm": [(0, 1), (1, 3)]},
    }
    mesh = jax.make_mesh((4, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))
    def both(x):
        plain = [getattr(lax, name)(x, "a", **options) for name, options in calls.items()]
        futures = [getattr(parallel, f"{name}_start")(x, "a", **calls[name]) for name in calls]
        return [future.done() for future in futures], plain

    assert_close(*both(normal(32, 16)))


def test_replicas_that_differ_stay_apart_in_later_programs():
    def run(platform):
        devices = np.reshape(jax.devices(platform), (4, 2))
        mesh = jax.sharding.Mesh(devices, ("a", "b"), axis_types=(AxisType.Auto,) * 2)
        unchecked = {"mesh": mesh, "out_specs": P("a"), "check_vma": False}
        apart = jax.shard_map(lambda x: x, in_specs=P("a", "b"), **unchecked)(normal(8, 6))
        doubled = jax.jit(lambda x: 2 * x)(apart)
        summed = jax.shard_map(lambda x: lax.psum(x, "b"), in_specs=P("a"), **unchecked)(doubled)
        return [[shard.data for shard in x.addressable_shards] for x in (doubled, summed)]

    assert_close(run("tpu"), run("cpu"))


def test_each_device_holds_its_own_term_of_an_unreduced_product():
    x = normal(4, 8)
    with jax.set_mesh(jax.make_mesh((8,), ("a",), axis_types=(AxisType.Explicit,))):
        columns = jax.device_put(x, P(None, "a"))
        terms = jnp.dot(columns, columns.T, out_sharding=P(unreduced={"a"}))
        assert_close(jax.reshard(terms, P()), x @ x.T)
    held = {shard.device: shard.data for shard in terms.addressable_shards}
    for shard in columns.addressable_shards:
        assert_close(held[shard.device], x[shard.index] @ x[shard.index].T)


@pytest.mark.tpu("v5e-8")
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("outputs", [1, 4])
def test_a_convolution_rounds_its_operands_to_bf16(dtype, outputs):
    x, kernel = np.full((1, 1, 8), 1 + 2**-10, dtype), np.ones((outputs, 1, 2), dtype)
    np.testing.assert_array_equal(lax.conv(x, kernel, (1,), "VALID"), 2)


def test_shapes_only_runs_no_callback_under_an_unknown_condition(run_script):
    script = """
        import jax, jax.numpy as jnp
        def report(size):
            say = lambda word: lambda: jax.debug.print(word)
            jax.lax.cond(jnp.ones(size).sum() > 0, say(f"positive {size}"), say(f"zero {size}"))
        for size in [10, 10**9]:
            jax.jit(report, static_argnums=0)(size)
    """
    assert run_script("v5e-1 --shapes-only", script).stdout == "positive 10\n"


def test_results_do_not_depend_on_threads_or_vector_width(run_script):
    script = """
        import hashlib, jax, jax.numpy as jnp, numpy as np
        x = jax.random.normal(jax.random.key(0), (700, 500))
        results = jax.jit(lambda x: [x.sum(), x.sum(0), jnp.tanh(x @ x.T).sum(1), x @ x[0]])(x)
        print(hashlib.sha256(b"".join(np.asarray(r).tobytes() for r in results)).hexdigest())
    """
    settings = [{"TPUSIM_THREADS": "3"}, {"TPUSIM_THREADS": "1", "TPUSIM_ISA": "portable"}]
    runs = [run_script("v5e-1 --numerics ieee", script, env=env) for env in settings]
    assert runs[0].stdout == runs[1].stdout != ""


@pytest.mark.parametrize(("name", "value"), [("TPUSIM_THREADS", "two"), ("TPUSIM_ISA", "avx-2")])
def test_a_mistyped_variable_is_named(run_script, name, value):
    script = "import jax.numpy as jnp; print(jnp.arange(3) + 1)"
    result = run_script("v5e-1", script, env={name: value}, check=False)
    assert result.returncode != 0
    assert f"{name} is `{value}`; it must be" in result.stderr


@pytest.mark.tpu("v5e-8")
@pytest.mark.parametrize("precision", ["default", "high", "highest"])
@pytest.mark.parametrize("unroll", [False, True])
def test_checkpointing_changes_no_bit_of_a_gradient(precision, unroll):
    random = np.random.default_rng(0)
    x = random.normal(size=(192, 192)).astype(np.float32)
    weights = random.normal(size=(3, 2, 192, 192)).astype(np.float32) / 16
    # Products that start alike must still be told apart.
    weights[:, :, 0] = 0

    def layer(x, pair):
        gate, value = (jnp.dot(x, weight, precision=precision) for weight in pair)
        return (jnp.tanh(gate) * value).at[0].set(1), None

    def gradient(layer):
        return jax.jit(jax.grad(lambda w: lax.scan(layer, x, w, unroll=unroll)[0].sum()))(weights)

    np.testing.assert_array_equal(gradient(jax.checkpoint(layer)), gradient(layer))
