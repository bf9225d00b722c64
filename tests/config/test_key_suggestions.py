import pytest

from tests.support.proxy import write_config
from tierwise.config.load import ConfigSource
from tierwise.core.errors import UsageError

MODEL = {"url": "http://127.0.0.1:9/v1", "model": "m", "price": {"input": 1, "output": 1}}


def build_tier(**signal):
    return {"tiers": [{"model": "small", "signal": signal, "threshold": 0.5}, "large"]}


@pytest.mark.parametrize(
    ("model", "route", "expected"),
    [
        ({"timeout": 1}, {}, "did you mean `timeout_s`?"),
        ({"tolerence": 1}, {}, "remove it"),
        ({"prices": 1}, {}, "remove it"),  # `price` is already set
        ({}, {"timeout": 1}, "remove it"),
        ({}, {"api_key": 1}, "remove it"),
        ({}, {"audit": {"rates": 1}}, "did you mean `rate`?"),
        ({}, {"audit": {"tolerence": 1}}, "remove it"),
        ({}, build_tier(type="vote", sample=3), "did you mean `max_samples`?"),
        ({}, build_tier(type="logprob", sample=3), "remove it"),
    ],
)
def test_suggested_key_is_valid_at_its_path(tmp_path, model, route, expected):
    # The route's name is also the name of a field.
    routes = {"audit": {"tiers": ["small", "large"]} | route}
    path = write_config(
        tmp_path, {"models": {"small": MODEL | model, "large": MODEL}, "routes": routes}
    )
    with pytest.raises(UsageError) as raised:
        ConfigSource(path).load_config()
    assert f"unknown key; {expected}" in str(raised.value)
