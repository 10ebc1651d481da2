"""The two ways into the Rust side: the `tpusim` binary, and the plugin's JSON call."""

import ctypes
import functools
import importlib.metadata
import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

BAD_INPUT = 2


class Error(Exception):
    """tpusim refused a request. The message names the cause."""


@functools.cache
def path() -> str:
    """The binary that was installed with this package, or else the one on PATH."""
    for distribution in importlib.metadata.distributions(name="tpusim"):
        for file in distribution.files or []:
            if file.name == "tpusim":
                return str(file.locate())
    found = shutil.which("tpusim")
    if found is None:
        raise Error("the tpusim binary is missing: install the package with `pip install`")
    return found


def run(arguments: Sequence[str], input: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run([path(), *arguments], input=input, capture_output=True, encoding="utf-8")


def output(arguments: Sequence[str], input: str | None = None) -> str:
    """What a command prints. A workload that does not fit is a result, not an error."""
    result = run(arguments, input)
    if result.returncode < 0:
        raise Error(f"tpusim was ended by signal {-result.returncode}. {result.stderr}".strip())
    if result.returncode >= BAD_INPUT:
        raise Error(re.sub("(?m)^error: ", "", result.stderr.strip()))
    return result.stdout


def set_options(keys: Mapping[str, object] | None) -> list[str]:
    return [f"--set={key}={value}" for key, value in (keys or {}).items()]


def environment(slice: str, options: Sequence[str] = ()) -> dict[str, str]:
    """The variables under which JAX sees a slice."""
    variables: dict[str, str] = json.loads(
        output(["exec", f"--slice={slice}", *options, "--print-environment"])
    )
    return variables


def call(plugin: str, name: str, payload: bytes = b"", **fields: object) -> Any:
    replies = []

    def keep(data: int, length: int) -> None:
        replies.append(ctypes.string_at(data, length))

    request = json.dumps({"call": name, **fields}).encode() + payload
    reply = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(keep)
    _library(plugin).tpusim_call(request, ctypes.c_size_t(len(request)), reply)
    response = json.loads(replies[0])
    if "error" in response:
        raise Error(response["error"])
    return response["result"]


@functools.cache
def _library(plugin: str) -> ctypes.CDLL:
    return ctypes.CDLL(plugin)
