"""Timing a JAX function on any slice, from shapes alone."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

from tpusim import _binary
from tpusim._machine import SETTINGS
from tpusim._record import Record


def estimate(
    function: Callable[..., Any],
    /,
    *args: Any,
    slice: str,
    slices: int = 1,
    set: Mapping[str, object] | None = None,
    **kwargs: Any,
) -> Record:
    """The record of one call of `function`: `seconds`, `peak_hbm_bytes`, `fits` and its ops.

    Arguments may be arrays or `jax.ShapeDtypeStruct`s. Their shardings may be over a
    `jax.sharding.AbstractMesh`, which is placed on the slice as JAX would place it.
    """
    import jax

    variables = _binary.environment(slice, [f"--slices={slices}", *_binary.set_options(set)])
    devices = _described_devices(variables, slice, slices)
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    args, kwargs = jax.tree.map(_abstract, (args, kwargs))
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves((args, kwargs)))
    meshes = [sharding.mesh for sharding in shardings if sharding is not None]
    mesh = meshes[0] if meshes else jax.sharding.get_abstract_mesh()

    chip = jax.sharding.AbstractDevice(
        device_kind=devices[0].device_kind, num_cores=devices[0].num_cores, platform="tpu"
    )
    on_chip = mesh.update(abstract_device=chip)
    args, kwargs = jax.tree.map(lambda leaf: _on_mesh(leaf, mesh, on_chip), (args, kwargs))
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(on_chip):
        lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("tpu",))

    options = {
        "devices": _placement(mesh, devices, slices),
        "free_parameters": [True],
        "free_results": [True],
    }
    program = lowered.as_text(debug_info=True).encode()
    plugin, settings = variables["TPU_LIBRARY_PATH"], json.loads(variables[SETTINGS])
    return Record(_binary.call(plugin, "estimate", program, settings=settings, options=options))


def _described_devices(variables: Mapping[str, str], slice: str, slices: int) -> list[Any]:
    from jax.experimental import topologies

    with mock.patch.dict(os.environ, TPU_LIBRARY_PATH=variables["TPU_LIBRARY_PATH"]):
        return topologies.get_topology_desc(slice, "tpu", num_slices=slices).devices


def _abstract(leaf: Any) -> Any:
    """An array's shape and named sharding, without its devices. Anything else stays."""
    import jax

    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    sharding = None
    if isinstance(leaf.sharding, jax.NamedSharding):
        sharding = leaf.sharding.update(mesh=leaf.sharding.mesh.abstract_mesh)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)


def _on_mesh(leaf: Any, old: Any, new: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or sharding.mesh != old:
        return leaf
    return leaf.update(sharding=sharding.update(mesh=new))


def _placement(mesh: Any, devices: list[Any], slices: int) -> list[int]:
    """The device at each position of a mesh over the whole machine; else the first devices."""
    from jax.experimental import mesh_utils

    if mesh.size != len(devices) or not mesh.axis_sizes:
        return []
    first, *rest = mesh.axis_sizes
    if slices == 1:
        grid = mesh_utils.create_device_mesh(
            [first, *rest], devices, allow_split_physical_axes=True
        )
    elif first % slices == 0:
        within, across = [first // slices, *rest], [slices, *[1] * len(rest)]
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    else:
        raise _binary.Error(f"the mesh's first axis, of {first}, must span the {slices} slices")
    return [device.id for device in grid.flat]
