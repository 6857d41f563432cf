"""Puts the bundle in every wheel that is made of this project, an editable one too."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parents[2]))  # hatchling loads this file by its path.

from scripts.bundle import local
from scripts.bundle.workshop import BuildError

_PLACE = "puna/_bundled"
_OLDEST_CMAKE = (3, 21)


class BundleHook(BuildHookInterface):  # type: ignore[type-arg]  # Its releases differ.
    def dependencies(self) -> list[str]:
        if "PUNA_BUNDLE" in os.environ:
            return []
        is_missing = {"pip": True, "cmake": not _has_cmake(), "ninja": not shutil.which("ninja")}
        return [tool for tool in is_missing if is_missing[tool]]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        bundle = Path(os.environ.get("PUNA_BUNDLE") or self._compile())
        files = {str(bundle): _PLACE}
        if version == "editable":
            # With it, mypy and the tests find `llama_cpp`.
            (path_file := Path(self._scratch.name, "path")).write_text(f"{_PLACE}\n")
            files[str(path_file)] = "puna_bundled.pth"
        build_data["force_include"].update(files)
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"\W", "_", _platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _compile(self) -> Path:
        bundle = Path(self._scratch.name, "bundle")
        try:
            local.make(bundle, os.environ.get("CMAKE_ARGS", ""))
        except BuildError as error:
            sys.exit(str(error))
        return bundle


def _has_cmake() -> bool:
    """One that pip installed beside this Python cannot start in an isolated build."""
    if not shutil.which("cmake"):
        return False
    told = subprocess.run(["cmake", "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", told)[:2])) >= _OLDEST_CMAKE


def _platform() -> str:
    if sys.platform == "darwin" and (oldest := os.environ.get("MACOSX_DEPLOYMENT_TARGET")):
        return f"macosx-{oldest.partition('.')[0]}.0-{os.uname().machine}"
    return sysconfig.get_platform()
