"""Route patterns, paths, forms and the `passthrough` section."""

import pytest

from tests.support.proxy import write_config
from tierwise.api.passthrough import multipart
from tierwise.api.paths import parse_api_path
from tierwise.config.load import ConfigSource
from tierwise.config.patterns import match_name
from tierwise.core.errors import RequestError, UsageError

MODELS = {"large": {"provider": "openai", "model": "gpt-4.1"}}


def load_config(directory, **sections):
    return ConfigSource(write_config(directory, {"models": MODELS, **sections})).load_config()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt", "gpt"),
        ("gpt-4", "gpt-[45]"),
        ("gpt-3", "gpt*"),
        ("gpt-3-mini", "gpt*mini"),
        ("org/gpt", "*/gpt"),
        ("GPT", None),
    ],
)
def test_exact_name_precedes_longest_pattern(name, expected):
    assert match_name(name, ["gpt*", "gpt*mini", "gpt-[45]", "*/gpt", "gpt"]) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/openai/deployments/org/a/chat/completions", ("/chat/completions", "org/a")),
        ("/openai/deployments/a/completions", ("/completions", "a")),
        ("/openai/deployments/a/files", ("/files", None)),
        ("/openai/v1/responses", ("/responses", None)),
        ("/openai/responses", ("/responses", None)),
        ("/v1/files/./a//content", ("/files/a/content", None)),
        ("/v1/../admin/status", None),
    ],
)
def test_api_path_is_normalized(path, expected):
    assert parse_api_path(path) == expected


@pytest.mark.parametrize(
    "head",
    [
        b'\nContent-Disposition: form-data; name="model"\n\n',
        b"\r\nContent-Disposition: form-data; name*=UTF-8''model\r\n\r\n",
        b'\r\nContent-Disposition: form-data; name="a"; name="model"\r\n\r\n',
        b'\r\nContent-Disposition: form-data; name="mod\\el"\r\n\r\n',
    ],
)
def test_strict_form_rejects_ambiguous_field_name(head):
    with pytest.raises(RequestError, match="no valid field name"):
        multipart.remove_model(b"--b%bother\r\n--b--\r\n" % head, b"--b", is_strict=True)


def test_cache_routes_accept_patterns(tmp_path):
    routes = {name: {"tiers": ["large"]} for name in ("a*", "a1", "b1", "b2")}
    config = load_config(tmp_path, routes=routes, cache={"routes": ["a*", "b*"]})
    assert config.cache.routes == ("a*", "b1", "b2")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"passthrough": True}, "write an account"),
        ({"passthrough": {}}, "`url`"),
        ({"passthrough": {"provider": "absent"}}, "write one of openai"),
        ({"passthrough": {"provider": "openai", "key_env": "sk-1"}}, "not the secret itself"),
        ({"passthrough": {"provider": "openai", "provder": "a"}}, "provder"),
        ({"routes": {"a[": {"tiers": ["large"]}}}, "a pattern may also use"),
        ({"cache": {"routes": ["x*"]}}, "not a route or a model"),
        (
            {
                "passthrough": {"provider": "openai"},
                "routes": {"passthrough": {"tiers": ["large"]}},
            },
            "rename it",
        ),
    ],
)
def test_invalid_configuration_names_cause(tmp_path, sections, message):
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path, **sections)
