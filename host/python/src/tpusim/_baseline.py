"""A file of run records by test, against which pytest gates each test."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from tpusim import _binary
from tpusim._record import Record

FORMAT = 1


class Baseline:
    def __init__(self, path: Path, *, may_be_missing: bool) -> None:
        self.path = path
        self.tests: dict[str, Any] = {}
        if may_be_missing and not path.exists() and path.parent.is_dir():
            return
        try:
            stored = json.loads(path.read_bytes())
            format, self.tests = int(stored["format"]), dict(stored["tests"])
        except OSError as error:
            advice = "" if may_be_missing else "; --tpu-update writes it"
            raise _binary.Error(f"cannot read {path}: {error.strerror}{advice}") from None
        except (KeyError, TypeError, ValueError) as error:
            raise _binary.Error(f"{path} is cut short or is not a baseline: {error!r}") from None
        if format > FORMAT:
            raise _binary.Error(f"{path} is a newer baseline (format {format}): upgrade tpusim")

    def regression(self, test: str, record: Record, limit: str) -> str | None:
        """Why the test fails its gate, if it does."""
        base = self.tests.get(test)
        if base == record or (base is None and not record["programs"]):
            return None
        if base is None:
            return f"{self.path} has no record of this test: run it with --tpu-update"
        with Record(base).file() as base_file, record.file() as head_file:
            compared = _binary.run(["compare", base_file, head_file, f"--fail-above={limit}"])
        return compared.stdout + compared.stderr if compared.returncode else None

    def write(self) -> None:
        """One test a line, in order, so that a diff shows which tests changed."""
        lines = (f"{json.dumps(test)}: {json.dumps(it)}" for test, it in sorted(self.tests.items()))
        path = self.path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(f'{{"format": {FORMAT}, "tests": {{\n' + ",\n".join(lines) + "\n}}\n")
            os.replace(draft, path)


def lasting(record: Record) -> Record:
    """The record without what a comparison never reads."""
    passing = ("timeline", "start_seconds")
    programs = [{k: v for k, v in it.items() if k not in passing} for it in record["programs"]]
    return Record(record, programs=programs, observed={}, network={})
