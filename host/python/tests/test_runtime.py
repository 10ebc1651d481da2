"""Buffers, launches and errors, as JAX drives them through the plugin."""

import concurrent.futures
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler, xla_bridge
from jax._src.lib import xla_client
from jax.experimental import io_callback, serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType

pytestmark = pytest.mark.tpu("v5e-8")


def mesh_of(devices, shape=(4, 2)):
    grid = np.reshape(devices, shape)
    return jax.sharding.Mesh(grid, ("a", "b"), axis_types=(AxisType.Auto,) * 2)


def put(array, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh_of(jax.devices()), jax.P(*spec)))


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "bfloat16", "float32", "complex64"])
def test_arrays_of_any_strides_come_back_unchanged(dtype):
    host = (np.arange(48).reshape(2, 4, 6) % 7).astype(jnp.dtype(dtype))
    for view in [host, host.T, host[::-1, :, ::2], host[:0], np.broadcast_to(host[0], (3, 4, 6))]:
        np.testing.assert_array_equal(np.asarray(jax.device_put(view) + 0 * view), view + 0 * view)


def test_output_shardings_are_propagated():
    a, b = np.arange(128.0).reshape(16, 8) % 5, np.arange(64.0).reshape(8, 8) % 3
    product, sums = jax.jit(lambda a, b: ((a @ b).T, a.sum(1)))(put(a, "a"), put(b, None, "b"))
    assert (product.sharding.spec, sums.sharding.spec) == (jax.P("b", "a"), jax.P("a"))
    assert product.addressable_shards[0].data.shape == (4, 4)
    np.testing.assert_array_equal(product, (a @ b).T)


def test_replicas_that_differ_stay_apart_as_on_the_cpu():
    def shards(devices):
        index = lambda: jax.lax.axis_index(("a", "b")) * jnp.ones(3)  # noqa: E731
        lying = jax.shard_map(
            index, mesh=mesh_of(devices), in_specs=(), out_specs=jax.P(), check_vma=False
        )
        doubled = jax.jit(lambda x: 2 * x)(jax.jit(lying)())
        return [shard.data.tolist() for shard in doubled.addressable_shards]

    assert shards(jax.devices()) == shards(jax.devices("cpu")) == [[2.0 * i] * 3 for i in range(8)]


def test_donation_frees_the_argument_and_spares_its_copies(tpu):
    x = put(np.ones((32, 128), np.float32), "a")
    shard = jax.device_put(x.addressable_shards[0].data, jax.devices()[5])
    before = tpu.memory()["bytes_in_use"]
    y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted()
    assert (float(y.min()), float(shard.max())) == (2.0, 1.0)
    assert tpu.memory()["bytes_in_use"] == before


def test_pinned_host_memory_takes_no_hbm(tpu):
    first = mesh_of(jax.devices()[:1], (1, 1))
    on_host = jax.NamedSharding(first, jax.P(), memory_kind="pinned_host")
    before = tpu.memory()["bytes_in_use"]
    doubled = jax.jit(lambda x: 2 * x, out_shardings=on_host)(np.ones(1000, np.float32))
    assert (doubled.sharding.memory_kind, np.asarray(doubled)[0]) == ("pinned_host", 2)
    assert tpu.memory()["bytes_in_use"] == before


def test_callbacks_run_in_order_and_their_errors_come_back():
    seen = []

    @jax.jit
    def count(x):
        for step in range(3):
            io_callback(lambda value: seen.append(int(value)), None, x + step, ordered=True)
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.int32), x)

    assert (int(count(10)), int(count(20))) == (-10, -20)
    jax.effects_barrier()
    assert seen == [10, 11, 12, 20, 21, 22]

    failing = jax.jit(lambda x: jax.pure_callback(lambda _: 1 // 0, x, x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        failing(1.0).block_until_ready()


def test_a_long_launch_is_asynchronous():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 40, lambda _, y: jnp.tanh(y @ y), x))
    x = slow(jnp.eye(512)).block_until_ready()
    assert not slow(x).is_ready()


def test_many_threads_share_the_devices(tpu):
    step = jax.jit(lambda x: x * 2 + 1, donate_argnums=0)

    def work(start):
        x = jax.device_put(np.full(100_000 if start % 2 else 10, start), jax.devices()[start])
        for _ in range(20):
            x = step(x)
        return int(np.asarray(x)[0])

    with tpu.measure() as run, concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [(start + 1) * 2**20 - 1 for start in range(8)]
    assert run.launches == 160


def test_an_executable_survives_serialization():
    compiled = jax.jit(lambda x: x.sum(0)).lower(put(np.ones((8, 4)), "a", "b")).compile()
    stored = pickle.dumps(serialize_executable.serialize(compiled))
    loaded = serialize_executable.deserialize_and_load(*pickle.loads(stored))
    assert loaded(put(np.ones((8, 4)), "a", "b")).tolist() == [8] * 4


def test_a_compiled_program_describes_itself():
    compiled = jax.jit(lambda a: a.T @ a).lower(put(np.ones((1024, 256)), "a")).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == 256 * 256 * 4
    assert compiled.cost_analysis()["flops"] == pytest.approx(2 * 256**3, rel=0.01)
    assert "all-reduce(" in compiled.as_text()


def test_an_unsupported_op_is_named_with_its_line():
    call = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), np.float32))
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"(?s)UNIMPLEMENTED.*no_such_kernel.*test_runtime.py"
    ):
        call(1.0)


def test_a_truncated_executable_is_an_exception():
    backend, devices = xla_bridge.get_backend(), xla_client.DeviceList(tuple(jax.devices()[:1]))
    stored = backend.serialize_executable(
        jax.jit(jnp.sin).lower(1.0).compile().runtime_executable()
    )
    start = stored.index(b"ML\xefR") + 60
    damaged = stored[:start] + b"\xff" * 100 + stored[start + 100 :]
    with pytest.raises(jax.errors.JaxRuntimeError, match="truncated or corrupt"):
        backend.deserialize_executable(damaged, devices, compiler.get_compile_options(1, 1))


def test_a_fault_reaches_jax_as_an_error_or_a_slower_step(tpu):
    total, x = jax.jit(lambda x: (x @ x.T).sum()), put(np.ones((512, 512)), "a")

    def seconds():
        with tpu.measure() as run:
            total(x).block_until_ready()
        return run.seconds

    healthy = seconds()
    tpu.inject("chip_slow", chip=3, factor=4)
    assert seconds() > 1.2 * healthy
    tpu.inject("chip_down", chip=3)
    with pytest.raises(jax.errors.JaxRuntimeError, match="halted unexpectedly.*device 3"):
        seconds()
    tpu.repair()
    assert seconds() == healthy


def test_compiler_options_are_checked_and_listed(tpu):
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'fast'"):
        jax.jit(abs, compiler_options={"fast": True})(1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="'1' is not a valid bool value"):
        jax.jit(abs, compiler_options={"xla_dump_hlo_as_text": 1})(1)
    options = {"xla_latency_hiding_scheduler_rerun": 2, "xla_allow_excess_precision": False}
    with tpu.measure() as run:
        jax.jit(abs, compiler_options=options)(1)
    assert any(", ".join(sorted(options)) in it for it in run["assumptions"])


@pytest.mark.parametrize("function", [jnp.square, jnp.flip])
def test_a_result_with_an_automatic_layout_reuses_a_donation(function):
    x = put(np.ones((1024, 16)), "a", "b")
    jax.jit(function, out_shardings=Format(Layout.AUTO), donate_argnums=0)(x)
    assert x.is_deleted()
