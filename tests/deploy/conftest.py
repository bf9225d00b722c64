import pytest

from tests.deploy.receiver import Receiver
from tests.service.conftest import configured  # noqa: F401


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
