"""Builds the binary and the plugin with Cargo, and adds them to the wheel."""

import json
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=self.root, check=True)
        query = ["cargo", "metadata", "--no-deps", "--format-version=1"]
        metadata = json.loads(subprocess.check_output(query, cwd=self.root))
        built = Path(metadata["target_directory"], "release")
        plugin = "libtpusim_pjrt.so"
        build_data["shared_scripts"] = {str(built / "tpusim"): "tpusim"}
        build_data["shared_data"] = {str(built / plugin): f"lib/tpusim/{plugin}"}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{next(platform_tags())}"
