"""A simulator and emulator of Google TPU slices.

Importing this package does not import JAX, and changes nothing until a slice is asked for.
"""

from tpusim._binary import Error
from tpusim._estimate import estimate
from tpusim._machine import Machine, Measurement, use
from tpusim._record import Record, run

__all__ = ["Error", "Machine", "Measurement", "Record", "estimate", "run", "use"]
