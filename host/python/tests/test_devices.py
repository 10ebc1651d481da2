"""What JAX sees of a slice."""

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils, topologies


def listing(devices):
    return " ".join(f"{d.id}({''.join(map(str, d.coords))})" for d in devices)


@pytest.mark.tpu("v5e-8")
def test_devices_look_real():
    assert jax.default_backend() == "tpu"
    device = jax.devices()[3]
    assert repr(device) == "TpuDevice(id=3, process_index=0, coords=(1,1,0), core_on_chip=0)"
    assert str(device) == "TPU_3(process=0,(1,1,0,0))"
    assert (device.device_kind, device.num_cores) == ("TPU v5 lite", 1)
    assert not hasattr(device, "slice_index")
    kinds = [memory.kind for memory in device.addressable_memories()]
    assert kinds == ["device", "pinned_host", "unpinned_host"]


@pytest.mark.tpu("v5e-8")
def test_a_mesh_follows_the_ring():
    assert [d.id for d in jax.make_mesh((8,), ("x",)).devices] == [0, 1, 2, 3, 7, 6, 5, 4]


@pytest.mark.tpu("v3-8", "tpu7x-8")
def test_two_devices_share_a_chip():
    assert listing(jax.devices()) == "0(000) 1(000) 2(100) 3(100) 4(010) 5(010) 6(110) 7(110)"
    assert [device.core_on_chip for device in jax.devices()] == [0, 1] * 4


@pytest.mark.tpu("v5e-4", slices=2)
def test_several_slices_make_a_hybrid_mesh():
    grid = mesh_utils.create_hybrid_device_mesh((1, 4), (2, 1))
    assert np.vectorize(lambda d: d.slice_index)(grid).tolist() == [[0] * 4, [1] * 4]


@pytest.mark.tpu("v5e-8")
def test_any_slice_can_be_described_and_compiled_for():
    devices = topologies.get_topology_desc("v5e:4x4", "tpu").devices
    assert listing(devices[:8]) == "0(000) 1(100) 4(010) 5(110) 2(200) 3(300) 6(210) 7(310)"
    assert [device.process_index for device in devices[::4]] == [0, 1, 2, 3]

    rows = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
    operand = jax.ShapeDtypeStruct((16 * 1024, 1024), np.float32, sharding=rows)
    compiled = jax.jit(lambda x: x + 1).lower(operand).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == 4 * 1024 * 1024

    with pytest.raises(jax.errors.JaxRuntimeError, match="unknown slice `v9:2x2`"):
        topologies.get_topology_desc("v9:2x2", "tpu")
