"""Finds the real programs that tests and benchmarks run against, and a port for each."""

import os
import shutil
import socket
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("TIERWISE_CACHE", "~/.cache/tierwise")).expanduser().resolve()

# Debian keeps these out of the usual PATH.
_EXTRA_PATHS = ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]


def skip_missing_dependency(name):
    """Skip the test; in CI, which installs everything, fail it."""
    if os.environ.get("TIERWISE_REQUIRE_PROGRAMS"):
        pytest.fail(f"{name} is required here, and is missing")
    pytest.skip(f"{name} is not installed")


def find_program(name):
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *_EXTRA_PATHS]))


def require_program(name):
    return find_program(name) or skip_missing_dependency(name)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
