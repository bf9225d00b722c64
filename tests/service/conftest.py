import pytest

from tests.support.proxy import build_gated_route


@pytest.fixture
def configured(upstream):
    """A factory of configurations with two scripted models. `route` holds route settings."""
    upstream.reset()

    def build_config(route=None, **settings):
        models = {
            "small": upstream.build_model("small", 0.1),
            "large": upstream.build_model("large", 2),
        }
        return {"models": models, "routes": {"auto": build_gated_route(**route or {})}, **settings}

    return build_config
