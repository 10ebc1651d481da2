"""Pallas kernels run unmodified: their values, what a TPU refuses, and their time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention

import tpusim

pytestmark = pytest.mark.tpu("v5e-4")
TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)
HBM = pl.BlockSpec(memory_space=pl.ANY)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attention(q, k, v):
    scores = jnp.einsum("...qd,...kd->...qk", q, k, precision="highest")
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("...qk,...kd->...qd", weights, v, precision="highest")


def flash(q, k, v):
    return flash_attention.flash_attention(q[None], k[None], v[None], causal=True)[0]


def splash(q, k, v, mask=splash_attention.CausalMask, block=128):
    masks = splash_attention.MultiHeadMask([mask((q.shape[1],) * 2)] * len(q))
    sizes = splash_attention.BlockSizes(*[block] * 8)
    return splash_attention.make_splash_mha_single_device(masks, block_sizes=sizes)(q, k, v)


@pytest.mark.parametrize("kernel", [flash, splash])
def test_attention_and_its_gradients(kernel):
    operands = [normal(2, 384, 128, seed=seed) / 4 for seed in range(3)]
    got, want = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: (f(*x) ** 2).sum(), (0, 1, 2)))(*operands)
        for f in (kernel, attention)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-2, atol=1e-2), got, want)


def test_a_grouped_matmul_is_timed_by_its_groups(tpu):
    rows, weights = normal(1024, 256), normal(8, 256, 128)
    seconds = []
    for sizes in ([128] * 8, [100, 200, 0, 50, 274, 150, 150, 100]):
        sizes = np.array(sizes, np.int32)
        with tpu.measure() as measured:
            got = np.asarray(megablox.gmm(rows, weights, sizes))
        want = np.einsum("rk,rkn->rn", rows, np.repeat(weights, sizes, 0))
        np.testing.assert_allclose(got, want, atol=0.3)
        ops = [op for program in measured["programs"] for op in program["ops"]]
        seconds += [op["seconds"] for op in ops if op["kind"] == "pallas kernel"]
    assert seconds[1] / seconds[0] == pytest.approx(14 / 8, rel=0.15)


@pytest.mark.parametrize("seed", range(6))
def test_random_blocks_of_a_ragged_array(seed):
    random = np.random.default_rng(seed)
    x, block = normal(*random.integers(9, 700, 2)), (8 * random.integers(1, 3), 128)
    spec = pl.BlockSpec(block, lambda i, j: (i, j))

    def kernel(x, out):
        out[...] = 2 * x[...] + pl.program_id(0).astype(jnp.float32)

    grid = tuple(map(pl.cdiv, x.shape, block))
    parallel = pltpu.CompilerParams(dimension_semantics=["parallel"] * 2)
    call = pl.pallas_call(
        kernel, x, grid=grid, in_specs=[spec], out_specs=spec, compiler_params=parallel
    )
    want = 2 * x + (np.arange(len(x)) // block[0]).astype(np.float32)[:, None]
    np.testing.assert_array_equal(call(x), want)


def test_rows_are_packed_into_words():
    def kernel(x, out):
        out[...] = x.bitcast(jnp.uint32)[...]

    x = np.arange(16 * 128, dtype=np.uint16).reshape(16, 128)
    got = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), jnp.uint32))(x)
    np.testing.assert_array_equal(got, x[::2] | x[1::2].astype(np.uint32) << 16)


def test_uninitialised_memory_is_nan():
    def kernel(out, scratch):
        out[...] = scratch[...]

    assert np.isnan(
        pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.VMEM(*[(8, 128), "f4"])])()
    ).all()


def test_print(capfd):
    def kernel(out):
        pl.debug_print("step {} of {}.", pl.program_id(0), pl.num_programs(0) + pl.program_id(0))

    pl.pallas_call(kernel, TILE, grid=2)().block_until_ready()
    assert "step 0 of 2.\nstep 1 of 3.\n" in capfd.readouterr().err


def on_a_ring(kernel, x):
    semaphores = [pltpu.SemaphoreType.DMA] * 2
    call = pl.pallas_call(kernel, TILE, in_specs=[HBM], out_specs=HBM, scratch_shapes=semaphores)
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x")
    sharded = jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return np.asarray(jax.jit(sharded)(x))


def to_the_right(*refs):
    return pltpu.make_async_remote_copy(*refs, device_id=((jax.lax.axis_index("x") + 1) % 4,))


def test_a_remote_copy():
    def kernel(*refs):
        to_the_right(*refs).start()
        to_the_right(*refs).wait()

    x = normal(32, 128)
    np.testing.assert_array_equal(on_a_ring(kernel, x), np.roll(x, 8, 0))


def test_a_wait_that_cannot_end_names_the_device_and_the_semaphore():
    def kernel(*refs):
        pl.when(jax.lax.axis_index("x") != 1)(to_the_right(*refs).start)
        to_the_right(*refs).wait_recv()

    with pytest.raises(Exception, match="device 2 waits .* on semaphore 0 of scratch 1"):
        on_a_ring(kernel, normal(32, 128))


def test_a_copy_out_of_bounds():
    def kernel(start, x, out):
        pltpu.sync_copy(x.at[pl.ds(start[0], 8)], out)

    call = pl.pallas_call(kernel, TILE, in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), HBM])
    x = normal(32, 128)
    np.testing.assert_array_equal(call(np.array([24]), x), x[24:])
    with pytest.raises(Exception, match="Out-of-bounds access: a DMA of input 1"):
        call(np.array([32]), x).block_until_ready()


def test_vmem_is_double_buffered_and_smem_is_small():
    x, spec = jax.ShapeDtypeStruct((4096, 1280), "f4"), pl.BlockSpec((1024, 1280), lambda i: (i, 0))

    def compile(**options):
        call = pl.pallas_call(
            lambda *_: None, x, grid=4, in_specs=[spec], out_specs=spec, **options
        )
        return jax.jit(call).lower(x).compile()

    with pytest.raises(Exception, match="size 20.00M and limit 16.00M exceeded scoped vmem limit"):
        compile()
    roomy = pltpu.CompilerParams(vmem_limit_bytes=20 << 20)
    compile(compiler_params=roomy)
    with pytest.raises(Exception, match="memory space smem. Used 2.00M of 1.00M"):
        compile(compiler_params=roomy, scratch_shapes=[pltpu.SMEM((1 << 19,), jnp.int32)])


def test_a_causal_mask_skips_steps():
    x = jax.ShapeDtypeStruct((8, 16384, 128), jnp.bfloat16)
    causal, full = (
        tpusim.estimate(functools.partial(splash, mask=mask, block=1024), x, x, x, slice="v5e-1")
        for mask in (splash_attention.CausalMask, splash_attention.FullMask)
    )
    assert 0.5 < causal.seconds / full.seconds < 0.7
    assert not any("depend on data" in it for it in causal["assumptions"])


@pytest.mark.parametrize("slice, length, block", [("v6e-1", 8192, 2048), ("v5e-1", 4096, 512)])
def test_a_scenarios_attention_takes_as_long_as_the_kernel(tmp_path, slice, length, block):
    x = jax.ShapeDtypeStruct((32, length, 128), jnp.bfloat16)
    kernel = functools.partial(splash, block=block)
    flags = {"hardware.scoped_vmem": "128 MiB"}
    (tmp_path / "step.toml").write_text(f"""
        hardware = {{ slice = "{slice}", attention_efficiency = 1 }}
        model = {{ name = "llama2-7b", layers = 1 }}
        training = {{ sequence_length = {length}, global_batch = 1, attention_block = {block} }}
    """)
    ops = tpusim.run(tmp_path / "step.toml")["programs"][0]["ops"]
    (coarse,) = (op["seconds"] for op in ops if op["name"] == "forward/layer/context")
    real = tpusim.estimate(kernel, x, x, x, slice=slice, set=flags).seconds
    assert coarse == pytest.approx(real, rel=0.15)


def test_an_output_is_restored_for_a_later_visit():
    def kernel(x, out):
        out[...] = x[...] + jnp.where(pl.program_id(0) == 0, 0, out[...])

    revisited = pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    x = normal(16, 256)
    got = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((8, 256), jnp.float32),
        grid=(2, 2),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 128), lambda i, j: (0, j), pipeline_mode=revisited),
    )(x)
    np.testing.assert_array_equal(got, x[:8] + x[8:])


def test_a_block_that_never_moves_has_one_buffer():
    def compile(index_map):
        spec, x = pl.BlockSpec((2560, 1024), index_map), jax.ShapeDtypeStruct((10240, 1024), "f4")
        jax.jit(pl.pallas_call(lambda _: None, x, grid=(4, 1), out_specs=spec)).lower().compile()

    compile(lambda i, j: (j, 0))
    with pytest.raises(Exception, match=r"output 0\. .* f32\[2560,1024\].* has 2 buffering levels"):
        compile(lambda i, j: (i, 0))


def test_a_delay_takes_time_and_a_stated_cost_is_reported():
    cost = pl.CostEstimate(flops=7, transcendentals=5, bytes_accessed=3)
    call = pl.pallas_call(lambda _: pl.delay(250_000), TILE, grid=4, cost_estimate=cost)
    assert tpusim.estimate(call, slice="v5e-1").seconds == pytest.approx(1e-3, rel=0.01)
    stated = jax.jit(call).lower().compile().cost_analysis()
    assert [stated[key] for key in ["flops", "transcendentals", "bytes accessed"]] == [7, 5, 3]


@pytest.mark.parametrize(
    "dtype, body, words",
    [
        ("i1", lambda x: x + x, "Only vector<i16> and vector<i32>"),
        ("i4", lambda x: pltpu.roll(x, x[0, 0], 1), "unsupported unaligned shape"),
    ],
)
def test_what_mosaic_cannot_compile(dtype, body, words):
    def kernel(x, out):
        out[...] = body(x[...])

    x = np.ones((32, 96), dtype)
    with pytest.raises(Exception, match=words):
        pl.pallas_call(kernel, x)(x)
