import asyncio

import pytest

from tests.support.programs import skip_missing_dependency
from tierwise.sandbox import open_blocking_sandbox, probe_backends
from tierwise.sandbox.backends import BUBBLEWRAP, MONTY


def _open_sandbox(backend):
    if problems := asyncio.run(probe_backends([backend])).problems:
        skip_missing_dependency(f"a working sandbox ({problems[0]})")
    with open_blocking_sandbox([backend]) as execute:
        yield execute


@pytest.fixture(scope="module")
def bubblewrap():
    yield from _open_sandbox(BUBBLEWRAP)


@pytest.fixture(scope="module")
def monty():
    yield from _open_sandbox(MONTY)


@pytest.fixture(params=["bubblewrap", "monty"])
def execute(request):
    return request.getfixturevalue(request.param)
