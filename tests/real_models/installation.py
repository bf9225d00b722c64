"""Installs the product outside the checkout, with its own dependencies."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.programs import require_program

ROOT = Path(__file__).parents[2]


def build_wheel(directory):
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", directory, ROOT]
    subprocess.run(command, check=True)
    return next(directory.glob("tierwise-*.whl"))


def get_git_url(_):
    require_program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git repository")
    return f"git+{ROOT.as_uri()}"


def install_product(requirement, directory):
    """Return the path of the installed `tierwise` command."""
    venv.create(directory)
    command = [sys.executable, "-m", "pip", "--python", directory / "bin" / "python", "install"]
    subprocess.run([*command, "-q", "--no-compile", "--only-binary=:all:", requirement], check=True)
    return directory / "bin" / "tierwise"
