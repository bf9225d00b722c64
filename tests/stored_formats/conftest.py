import pytest

from tests.stored_formats.simulated_models import serve_models


@pytest.fixture(scope="module")
def model_server():
    with serve_models() as server:
        yield server
