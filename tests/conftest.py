import compileall
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support.proxy")
# A background job ignores Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, every subprocess would otherwise compile the package."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "app", quiet=1)


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tierwise.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture(scope="module")
def upstream():
    from tests.support.scripted import ScriptedUpstream

    with ScriptedUpstream() as server:
        yield server
