"""Installs each peer by its package name, in its own environment under the cache directory."""

import json
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

from benchmarks.hop import BenchmarkError
from tests.support.programs import CACHE, find_program


def require_program(name: str) -> str:
    path = find_program(name)
    if path is None:
        raise BenchmarkError(f"{name} is not installed")
    return path


def install_python_package(name: str, requirement: str, version: str) -> Path:
    """Return the `bin` directory of a virtual environment that holds the package."""

    def install_package(directory: Path) -> None:
        venv.create(directory, with_pip=True)
        _run_installer(
            directory, str(directory / "bin" / "pip"), "install", f"{requirement}=={version}"
        )

    return _install_once(f"{name}-{version}", install_package) / "bin"


def install_node_package(name: str, package: str, version: str, overrides: dict[str, str]) -> Path:
    """Return the directory of the installed package."""

    def install_package(directory: Path) -> None:
        manifest = {"dependencies": {package: version}, "overrides": overrides}
        (directory / "package.json").write_text(json.dumps(manifest))
        _run_installer(
            directory,
            require_program("npm"),
            "install",
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
        )

    return _install_once(f"{name}-{version}", install_package) / "node_modules" / package


def _install_once(name: str, install_package: Callable[[Path], None]) -> Path:
    directory = CACHE / "peers" / name
    marker_path = directory / "installed"
    if not marker_path.exists():
        print(f"Installing {name} in {directory}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        install_package(directory)
        marker_path.touch()
    return directory


def _run_installer(directory: Path, *command: str) -> None:
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise BenchmarkError(f"could not install {directory.name}: {result.stderr[-1000:]}")
