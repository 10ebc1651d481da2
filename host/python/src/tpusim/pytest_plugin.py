"""Runs tests on emulated slices. Without `--tpu-slice` or the `tpu` marker it does nothing."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from tpusim import Error, _machine
from tpusim._baseline import Baseline, lasting


@dataclass
class Selection:
    """The slice that JAX has now, and what to restore for a test that wants none."""

    options: dict[str, Any] | None = None
    machine: _machine.Machine | None = None
    environment: dict[str, str | None] = field(default_factory=dict)
    platforms: str | None = None

    def select(self, options: dict[str, Any] | None) -> None:
        if options == self.options:
            return
        import jax

        if options is None:
            _machine.switch(self.environment, self.platforms)
            self.options, self.machine, self.environment = None, None, {}
            return
        before = dict(os.environ)
        if self.options is None:
            self.platforms = jax.config.values["jax_platforms"]
        self.machine, self.options = _machine.use(**options), options
        for name, value in os.environ.items():
            if before.get(name) != value:
                self.environment.setdefault(name, before.get(name))


@dataclass(eq=False)
class Updater:
    """Writes the baseline. Records reach it in test reports, so from xdist's workers too."""

    baseline: Baseline

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and (record := getattr(report, "tpu_record", None)) is not None:
            self.baseline.tests.pop(report.nodeid, None)
            if record["programs"]:
                self.baseline.tests[report.nodeid] = record

    def pytest_sessionfinish(self) -> None:
        self.baseline.write()


SELECTION = pytest.StashKey[Selection]()
BASELINE = pytest.StashKey[Baseline]()
RECORD = pytest.StashKey[dict[str, Any]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tpusim").addoption
    add("--tpu-slice", metavar="SLICE", help="run tests on this emulated TPU slice, such as v5e-8")
    add(
        "--tpu-baseline",
        metavar="FILE",
        type=Path,
        help="fail a test whose predicted time or peak HBM has risen above its record in this file",
    )
    add("--tpu-update", action="store_true", help="write the records to --tpu-baseline instead")
    add("--tpu-fail-above", metavar="PERCENT", default="2%", help="the rise that fails (2%%)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "tpu(*slices, **options): run on each emulated slice; options as in tpusim.use"
    )
    config.stash[SELECTION] = Selection()
    path, updates = config.getoption("tpu_baseline"), config.getoption("tpu_update")
    if path is None:
        if updates:
            raise pytest.UsageError("--tpu-update needs --tpu-baseline FILE")
        return
    try:
        config.stash[BASELINE] = baseline = Baseline(path.absolute(), may_be_missing=updates)
    except Error as error:
        raise pytest.UsageError(f"--tpu-baseline: {error}") from None
    if updates and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Updater(baseline))


def pytest_collection(session: pytest.Session) -> None:
    # Modules may ask JAX for its devices as they are imported.
    if (slice := session.config.getoption("tpu_slice")) is not None:
        try:
            session.config.stash[SELECTION].select({"slice": slice})
        except Error as error:
            raise pytest.UsageError(f"--tpu-slice: {error}") from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("tpu")
    if marker is not None and len(marker.args) > 1:
        metafunc.fixturenames.append("_tpu_slice")
        metafunc.parametrize("_tpu_slice", marker.args)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    selection = item.config.stash[SELECTION]
    selection.select(_options(item))
    if selection.machine is not None:
        selection.machine.repair()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    config = item.config
    machine, baseline = config.stash[SELECTION].machine, config.stash.get(BASELINE, None)
    if machine is None or baseline is None:
        return (yield)
    with machine.measure() as measured:
        yield
    record, limit = lasting(measured), config.getoption("tpu_fail_above")
    if config.getoption("tpu_update"):
        item.stash[RECORD] = dict(record)
    elif (regression := baseline.regression(item.nodeid, record, limit)) is not None:
        pytest.fail(regression, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if RECORD in item.stash:
        vars(report)["tpu_record"] = item.stash[RECORD]
        del item.stash[RECORD]
    return report


def pytest_runtest_teardown(item: pytest.Item) -> None:
    if item.config.stash[SELECTION].machine is not None:
        _machine.forget_failed_launches()


def _options(item: pytest.Item) -> dict[str, Any] | None:
    marker, default = item.get_closest_marker("tpu"), item.config.getoption("tpu_slice")
    if marker is None:
        return None if default is None else {"slice": default}
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    slice = parameters.get("_tpu_slice") or (marker.args[0] if marker.args else default)
    # Other projects mark tests that need a TPU with a bare `tpu`; that alone chooses no slice.
    return None if slice is None else {"slice": slice, **marker.kwargs}


@pytest.fixture
def tpu(request: pytest.FixtureRequest) -> Iterator[_machine.Machine]:
    """The live machine of the test's slice."""
    machine = request.config.stash[SELECTION].machine
    if machine is None and _machine.SETTINGS not in os.environ:
        pytest.fail('choose a slice with @pytest.mark.tpu("v5e-8") or --tpu-slice', pytrace=False)
    machine = machine or _machine.Machine()
    yield machine
    machine.repair()
