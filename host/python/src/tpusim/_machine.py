"""Choosing a slice from inside a process, and the live machine behind JAX's devices."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from tpusim import _binary
from tpusim._record import Record

SETTINGS = "TPUSIM_SETTINGS"


class Measurement(Record):
    """The record of the launches in a `with` block. It is filled in when the block ends."""


class Machine:
    """The emulated slice that JAX's devices belong to in this process."""

    def __init__(self) -> None:
        import jax

        if SETTINGS not in os.environ:
            raise _binary.Error("no slice is in use: call tpusim.use(), or run under `tpusim exec`")
        self.devices = jax.devices("tpu")
        self._plugin = os.environ["TPU_LIBRARY_PATH"]

    @contextlib.contextmanager
    def measure(self) -> Iterator[Measurement]:
        """Records what is launched in the block: `seconds`, `peak_hbm_bytes`, `launches`."""
        measurement, key = Measurement(), self._call("begin_measurement")
        try:
            yield measurement
        finally:
            measurement.update(self._call("end_measurement", id=key))

    def record(self) -> Record:
        """Everything that has been launched so far."""
        return Record(self._call("record"))

    def inject(self, kind: str, **keys: object) -> None:
        """Breaks a part, in the words of `--fault`: `inject("chip_slow", chip=3, factor=2)`."""
        self._call("inject", fault=_fault(kind, keys))

    def repair(self, kind: str | None = None, **keys: object) -> None:
        """Ends the active faults of the part that `inject` would break; by default, every fault."""
        self._call("repair", fault=kind and _fault(kind, keys))

    def memory(self, device: int = 0) -> dict[str, int]:
        """A device's HBM: what buffers take now and at their peak, and the limit."""
        stats: dict[str, int] = self._call("memory", device=device)
        return stats

    def _call(self, name: str, **fields: object) -> Any:
        return _binary.call(self._plugin, name, b"", **fields)


def _fault(kind: str, keys: Mapping[str, object]) -> str:
    return ",".join(f"{key}={value}" for key, value in {"kind": kind, **keys}.items())


def use(
    slice: str,
    *,
    slices: int = 1,
    numerics: Literal["tpu", "ieee"] = "tpu",
    shapes_only: bool = False,
    pace: bool = False,
    set: Mapping[str, object] | None = None,
) -> Machine:
    """Makes JAX's devices those of an emulated slice, as `tpusim exec` would.

    If JAX has already started, it starts afresh, and arrays made before must not be used again.
    """
    flags = [f"--slices={slices}", f"--numerics={numerics}", *_binary.set_options(set)]
    flags += ["--shapes-only"] * shapes_only + ["--pace"] * pace
    switch(_binary.environment(slice, flags), "tpu,cpu")
    return Machine()


def switch(variables: Mapping[str, str | None], platforms: str | None) -> None:
    """Restarts JAX's backends with these variables set, or unset where they are None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    import jax.extend.backend

    forget_failed_launches()
    jax.extend.backend.clear_backends()
    jax.config.update("jax_platforms", platforms)


def forget_failed_launches() -> None:
    """JAX keeps each device's last launch with effects, and raises its error at every barrier."""
    from jax._src import dispatch

    with contextlib.suppress(RuntimeError):
        dispatch.runtime_tokens.block_until_ready()
    dispatch.runtime_tokens.clear()
