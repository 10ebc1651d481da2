"""Run records, and running a scenario to get one."""

import json
import os
from collections.abc import Mapping
from typing import Any

from tpusim import _binary


class Record(dict[str, Any]):
    """A run record as a dictionary. Its metrics are attributes too: `record.step_seconds`."""

    def __getattr__(self, name: str) -> Any:
        metrics = self.get("metrics", {})
        if name not in metrics:
            raise AttributeError(f"the record has no metric {name!r}, only {', '.join(metrics)}")
        return metrics[name]


def run(
    scenario: str | os.PathLike[str] | None = None, set: Mapping[str, object] | None = None
) -> Record:
    """Runs a scenario file, or the built-in example. `set` overrides keys: `hardware.slice`."""
    file = [] if scenario is None else ["--", os.fspath(scenario)]
    return Record(json.loads(_binary.output(["run", "--json", *_binary.set_options(set), *file])))
