"""`estimate`, `run` and the pytest plugin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpusim


def step(weights, x):
    return weights - jax.grad(lambda w: jnp.tanh(x @ w).sum())(weights)


@pytest.mark.tpu("v5e-8")
def test_an_estimate_is_what_a_launch_takes(tpu):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    weights = jax.device_put(np.ones((256, 256), np.float32), jax.NamedSharding(mesh, jax.P()))
    x = jax.device_put(np.ones((1024, 256), np.float32), jax.NamedSharding(mesh, jax.P("data")))
    with tpu.measure() as run:
        jax.jit(step)(weights, x)
    estimate = tpusim.estimate(step, weights, x, slice="v5e-8")
    assert (estimate.seconds, estimate.peak_hbm_bytes) == (run.seconds, run.peak_hbm_bytes)
    assert tpusim.estimate(step, weights, x, slice="v6e-8").seconds != run.seconds


def test_an_estimate_leaves_jax_on_its_backend_and_times_what_does_not_fit():
    square = jax.ShapeDtypeStruct((65536, 65536), jnp.bfloat16)
    estimate = tpusim.estimate(jnp.matmul, square, square, slice="v5e-1")
    assert not estimate.fits
    assert estimate.seconds == pytest.approx(2 * 65536**3 / 197e12, rel=0.2)
    assert jax.default_backend() == "cpu"


def test_bad_input_raises_with_its_cause(tmp_path):
    (tmp_path / "plan.toml").write_text('hardware.slice = "v5e-7"')
    with pytest.raises(tpusim.Error, match="plan.toml:1.*v5e-7"):
        tpusim.run(tmp_path / "plan.toml")
    with pytest.raises(tpusim.Error, match="unknown slice"):
        tpusim.use("v5e-7")


TESTS = """
import jax, pytest

@pytest.mark.tpu("v5e-4", "v4-8")
def test_breaks_a_chip(tpu):
    assert int(jax.numpy.arange(4).sum()) == 6
    tpu.inject("chip_down", chip=0)

@pytest.mark.tpu("v4-8")
def test_starts_healthy():
    assert int(jax.numpy.arange(4).sum()) == 6

def test_unmarked():
    print("unmarked:", jax.devices()[0].device_kind)
"""


@pytest.mark.parametrize(("options", "kind"), [([], "cpu"), (["--tpu-slice=v6e-4"], "TPU v6 lite")])
def test_only_tests_that_ask_get_a_slice(pytester, options, kind):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("-s", *options)
    result.assert_outcomes(passed=4)
    assert f"unmarked: {kind}" in result.stdout.str()
