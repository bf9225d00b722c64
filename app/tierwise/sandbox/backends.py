"""The sandbox backends in order of preference, and the command that starts each runner.

A runner writes `ready`, reads an `Execute` and writes an `ExecutionResult`, each as a JSON line.
"""

import shutil
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

GUEST_DIRECTORY = Path(__file__).with_name("guest")


class SandboxUnavailableError(Exception):
    """The backend cannot run code at present."""


class SandboxBackend(Struct, frozen=True):
    name: str
    command: Callable[[], list[str]]
    reusable: bool  # whether a job leaves the runner's state unchanged


def _build_entry_script(directory: Path | str, module: str) -> str:
    return f"import sys; sys.path.append({str(directory)!r}); import guest.{module} as m; m.main()"


def _build_bubblewrap_command() -> list[str]:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxUnavailableError(
            "`bwrap` is not on PATH (on Linux, install the bubblewrap package)"
        )
    python = str(Path(sys.executable).resolve())
    base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    libraries = str(Path(sysconfig.get_path("stdlib", vars=base)).resolve().parent)
    command = [bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL"]
    command += ["--uid", "65534", "--gid", "65534", "--hostname", "sandbox", "--chdir", "/"]
    for path in ("/lib", "/lib64", "/usr/lib", "/usr/lib64", libraries, python):
        command += ["--ro-bind-try", path, path]
    packages = Path(sysconfig.get_path("purelib", vars=base)).resolve()
    if packages.is_dir():
        command += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    command += ["--ro-bind", str(GUEST_DIRECTORY), "/sandbox/guest", "--remount-ro", "/"]
    # Without /proc the loader cannot find libraries relative to the interpreter's path.
    command += ["--setenv", "LD_LIBRARY_PATH", libraries]
    # A fixed hash seed makes set order deterministic, so a replay gets the same result.
    command += ["--setenv", "PYTHONHASHSEED", "0"]
    return [*command, python, "-PSB", "-Xutf8", "-c", _build_entry_script("/sandbox", "cpython")]


def _build_monty_command() -> list[str]:
    if find_spec("pydantic_monty") is None:
        raise SandboxUnavailableError("it is not installed (install `tierwise[sandbox]`)")
    return [
        sys.executable,
        "-PB",
        "-Xutf8",
        "-c",
        _build_entry_script(GUEST_DIRECTORY.parent, "monty"),
    ]


BUBBLEWRAP = SandboxBackend("bubblewrap", _build_bubblewrap_command, reusable=False)
MONTY = SandboxBackend("monty", _build_monty_command, reusable=True)
BACKENDS = (BUBBLEWRAP, MONTY)
