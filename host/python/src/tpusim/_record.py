"""Run records, and running a scenario to get one."""

import contextlib
import html
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpusim import _binary


class Record(dict[str, Any]):
    """A run record as a dictionary. Its metrics are attributes too: `record.step_seconds`."""

    def __getattr__(self, name: str) -> Any:
        metrics = self.get("metrics", {})
        if name not in metrics:
            raise AttributeError(f"the record has no metric {name!r}, only {', '.join(metrics)}")
        return metrics[name]

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes what `tpusim report` would: HTML, Markdown or a trace, by the name's ending."""
        with self.file() as record:
            _binary.output(["report", record, f"--output={os.fspath(path)}"])

    @contextlib.contextmanager
    def file(self) -> Iterator[str]:
        """The path of a copy on disk, for as long as the block lasts."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "record.json")
            path.write_text(json.dumps(self))
            yield str(path)

    def _repr_html_(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".html") as file:
            self.report(file.name)
            page = html.escape(Path(file.name).read_text(encoding="utf-8"))
        # A frame keeps the report's styles and the notebook's apart.
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def run(
    scenario: str | os.PathLike[str] | None = None, set: Mapping[str, object] | None = None
) -> Record:
    """Runs a scenario file, or the built-in example. `set` overrides keys: `hardware.slice`."""
    file = [] if scenario is None else ["--", os.fspath(scenario)]
    return Record(json.loads(_binary.output(["run", "--json", *_binary.set_options(set), *file])))
