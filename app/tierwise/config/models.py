"""The `models` section: each model's endpoint and price."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, model_validator

from tierwise.config.presets import load_presets, resolve_location, resolve_preset
from tierwise.core.hosts import is_http_url
from tierwise.core.request import DialectName
from tierwise.core.settings import NonNegative, Positive, Settings, lowercase_keys
from tierwise.core.target import ParameterRestriction, UpstreamTarget

HEADER_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")

_NO_URL = "command:"
_POOL_URL = "deployments:"  # the `url` of a model whose deployments each have their own
# A deployment at another provider does not inherit these, so that no key reaches the wrong one.
_ACCOUNT_FIELDS = ("url", "api", "key_env", "key_header", "auth", "region", "project")
_TRANSPORT_HEADERS = ("host", "content-length", "content-type", "transfer-encoding", "connection")
_TOKEN_LIMIT_FIELDS = frozenset({"max_tokens", "max_completion_tokens", "max_output_tokens"})
# These define the prompt, the response format or a side effect, and would break judges and audits.
_RESERVED_FIELDS = frozenset(
    {"model", "messages", "input", "system", "instructions", "prompt", "tierwise"}
    | {"stream", "stream_options", "n", "include", "response_format", "logprobs", "top_logprobs"}
    | {"tools", "tool_choice", "functions", "function_call", "web_search_options"}
    | {"mcp_servers", "container", "previous_response_id", "conversation", "background"}
)


def _validate_base_url(url: str) -> str:
    if url in (_NO_URL, _POOL_URL):
        return url
    if not is_http_url(url):
        raise ValueError("write a base URL, such as http://localhost:11434/v1")
    parts = urlsplit(url)
    if parts.username or parts.password:
        raise ValueError("take the credential out of the URL, and name it with `key_env`")
    if parts.path.rstrip("/").endswith(("/chat/completions", "/responses", "/messages")):
        raise ValueError("write only the base URL, which usually ends in /v1")
    return url


def _validate_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("write the name of an environment variable, not the secret itself")
    return name


VariableName = Annotated[str, AfterValidator(_validate_variable_name)]


def _validate_params(params: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name, value in params.items():
        if name in _TOKEN_LIMIT_FIELDS:
            raise ValueError(f"remove `{name}`, and set the model's `max_output_tokens`")
        if name in _RESERVED_FIELDS or (name == "store" and value is not False):
            raise ValueError(f"remove `{name}`: each request sets its own")
        if value is None:
            raise ValueError(f"`{name}` is null; to remove a field, list it in `omit`")
        if "." in name:
            raise ValueError(f"write `{name}` as a nested mapping")
    return params


def _validate_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f"{name!r} is not a valid header name")
        if name.lower() in _TRANSPORT_HEADERS:
            raise ValueError(f"remove `{name}`: each request sets its own")
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"the value of `{name}` has non-ASCII or control characters")
        if re.search(r"\$\{|^\$\w+$", HEADER_VARIABLE.sub("", value)):
            raise ValueError(f"in `{name}`, write an environment variable as ${{NAME}}")
    return {name.lower(): value for name, value in headers.items()}


class _ModelRule(Settings):
    """One entry of a preset's `rules`. presets.yaml documents the keys."""

    pattern: re.Pattern[str]
    apis: tuple[DialectName, ...] = ()
    target: dict[str, Any] = {}
    restrictions: tuple[ParameterRestriction, ...] = ()


@cache
def _find_rules(provider: str | None, model_name: str, url: str) -> tuple[_ModelRule, ...]:
    entries = resolve_preset(provider, model_name, url).get("rules", ()) if provider else ()
    rules = map(_ModelRule.model_validate, entries)
    return tuple(rule for rule in rules if rule.pattern.search(model_name))


class PriceSettings(Settings):
    """USD per million tokens. Cached and cache-writing tokens default to the input rate."""

    input: NonNegative
    output: NonNegative
    cached_input: NonNegative | None = None
    cache_write: NonNegative | None = None
    cache_write_1h: NonNegative | None = None
    audio_input: NonNegative | None = None
    audio_output: NonNegative | None = None


class Model(Settings):
    provider: str | None = None
    url: Annotated[str, AfterValidator(_validate_base_url)]
    model: str = Field(min_length=1)
    api: Literal["chat", "responses", "messages", "command"] = "chat"
    command: tuple[str, ...] = ()  # for `api: command`: a program and its arguments
    processes: int = Field(4, gt=0)  # concurrent runs of `command`, in each proxy process
    key_env: VariableName | None = None
    key_header: str | None = None  # the key goes in this header, in place of a bearer token
    auth: Literal["key", "aws", "google", "entra"] | None = None  # see `auth_method`
    region: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    project: str | None = Field(None, pattern=r"^[\w-][\w.:-]*$", coerce_numbers_to_str=True)
    headers: Annotated[dict[str, str], AfterValidator(_validate_headers)] = Field({}, repr=False)
    price: PriceSettings | None = None
    logprobs: bool = True  # if false, they are never requested
    max_output_tokens: int | None = Field(None, gt=0)  # lowers any limit that is above it
    context_tokens: int | None = Field(None, gt=0)  # a longer prompt skips a cheap tier
    omit: tuple[str, ...] = ()  # request fields, in its own dialect, that it is never sent
    # Request fields that are set on every call, over the client's values.
    params: Annotated[dict[str, JsonValue], AfterValidator(_validate_params)] = {}
    timeout_s: Positive = 600  # for a complete response, or a stream's idle time
    draft_timeout_s: Positive = 60
    first_byte_timeout_s: Positive | None = None  # a call that exceeds it fails over
    retries: int = Field(2, ge=0, le=10)
    deployments: tuple[DeploymentSettings, ...] = ()
    fallbacks: tuple[str, ...] = ()  # keys of `models`

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        values = lowercase_keys(values, cls.model_fields) if isinstance(values, dict) else values
        if not isinstance(values, dict) or values.get("provider") is None:
            return values
        provider = str(values["provider"]).lower()
        if provider not in load_presets():
            known = ", ".join(load_presets())
            raise ValueError(f"`provider` is {values['provider']!r}; write one of {known}")
        preset = resolve_preset(provider, str(values.get("model")), str(values.get("url", "")))
        defaults = {key: value for key, value in preset.items() if key in cls.model_fields}
        return defaults | values | resolve_location(preset, values) | {"provider": provider}

    @model_validator(mode="before")
    @classmethod
    def _apply_command_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("api") != "command":
            return values
        command = values.get("command")
        if not (isinstance(command, list | tuple) and command):
            raise ValueError("write `command` as a list, such as [llm, -m, NAME]: no shell runs it")
        return {"url": _NO_URL, "model": str(command[0]), "logprobs": False} | values

    # Defined last, so that it runs first and copies no default of the model's preset.
    @model_validator(mode="before")
    @classmethod
    def _expand_deployments(cls, values: Any) -> Any:
        values = lowercase_keys(values, cls.model_fields) if isinstance(values, dict) else values
        entries = values.get("deployments") if isinstance(values, dict) else None
        if not (entries and isinstance(entries, list | tuple)):
            return values
        if issubclass(cls, DeploymentSettings):
            raise ValueError("`deployments` cannot be nested")
        if values.get("api") == "command":
            raise ValueError("`api: command` takes no `deployments`; raise `processes` instead")
        deployments = [_inherit_settings(values, entry) for entry in entries]
        return values | {"deployments": deployments, "url": _POOL_URL, "key_env": None}

    @model_validator(mode="after")
    def _validate_deployments(self) -> Self:
        names = [entry.name or str(index) for index, entry in enumerate(self.deployments)]
        if len(set(names)) < len(names):
            raise ValueError("two `deployments` have the same `name`")
        if any(entry.fallbacks for entry in self.deployments):
            raise ValueError("move `fallbacks` from the deployment to its model")
        if self.url == _POOL_URL and not self.deployments:
            raise ValueError("write `url` as a base URL, such as http://localhost:11434/v1")
        return self

    @model_validator(mode="after")
    def _validate_cloud_settings(self) -> Self:
        if self.deployments:
            return self
        cloud_auth = self.preset.get("cloud_auth")
        if self.auth not in (None, "key", cloud_auth):
            allowed = f"`key` or `{cloud_auth}`" if cloud_auth else "`key`"
            raise ValueError(f"`auth` is `{self.auth}`; this `provider` accepts {allowed}")
        for name in ("region", "project"):
            if getattr(self, name) and name not in self.preset.get("variables", ()):
                raise ValueError(f"remove `{name}`: this `provider` does not use it")
        return self

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        if self.api != "command" and (self.command or self.url == _NO_URL):
            raise ValueError("`command` needs `api: command`")
        if self.command and (self.provider or self.url != _NO_URL):
            raise ValueError("`api: command` takes no `url` or `provider`")
        if self.command and self.params:
            raise ValueError("`api: command` takes no `params`; add arguments to `command`")
        return self

    @property
    def address(self) -> str:
        return self.command[0] if self.command else self.url.partition("?")[0]

    @property
    def preset(self) -> dict[str, Any]:
        return resolve_preset(self.provider, self.model, self.url) if self.provider else {}

    @property
    def auth_method(self) -> str:
        """`auth`, or by default the cloud's credentials where the preset's key is not set."""
        if self.auth or self.deployments:
            return self.auth or "key"
        preset = self.preset
        if self.key_env and (self.key_env != preset.get("key_env") or os.getenv(self.key_env)):
            return "key"
        variables = preset.get("cloud_auth_variables")
        if variables and not any(map(os.getenv, variables)):
            return "key"
        return str(preset.get("cloud_auth", "key"))

    def list_endpoints(self, key: str) -> list[Endpoint]:
        """Return the deployments of `models[key]`. A model that lists none is its only one."""
        if not self.deployments:
            return [Endpoint("0", key, 1, self, self.targets)]
        # All share the first one's issuer; the pool finds the account that holds a given state.
        account = self.deployments[0]._account
        return [
            Endpoint(
                entry.name or str(index),
                f"{key}.deployments.{index}",
                entry.weight,
                entry,
                entry._build_targets(account),
            )
            for index, entry in enumerate(self.deployments)
        ]

    @property
    def _account(self) -> str:
        return f"{self.url.rstrip('/')} {self.key_env}"

    @property
    def privacy_fields(self) -> tuple[str, ...] | None:
        """The privacy fields that the provider accepts, or None for a model with no preset."""
        return tuple(self.preset.get("privacy_fields", ())) if self.provider else None

    @property
    def target(self) -> UpstreamTarget:
        return self.targets[0]

    @property
    def targets(self) -> tuple[UpstreamTarget, ...]:
        """One for each API that the model may be called through, in order of preference."""
        first = self.deployments[0] if self.deployments else self
        return first._build_targets(first._account)

    def _build_targets(self, account: str) -> tuple[UpstreamTarget, ...]:
        rules = _find_rules(self.provider, self.model, self.url)
        rule_apis = next((rule.apis for rule in rules if rule.apis), ())
        apis = rule_apis if rule_apis and "api" not in self.model_fields_set else (self.api,)
        return tuple(self._build_target(api, rules, account) for api in apis)

    def _build_target(
        self, api: DialectName | Literal["command"], rules: tuple[_ModelRule, ...], account: str
    ) -> UpstreamTarget:
        settings = dict(self.preset.get("target", {}))
        for rule in rules:
            settings |= rule.target
        if self.context_tokens:
            settings["context_tokens"] = self.context_tokens
        restrictions = (restriction for rule in rules for restriction in rule.restrictions)
        return UpstreamTarget(
            api="chat" if api == "command" else api,
            model=self.model,
            issuer=hashlib.sha256(f"{api} {account}".encode()).hexdigest()[:8],
            max_output_tokens=self.max_output_tokens,
            omit=self.omit,
            params=self.params,
            restrictions=tuple(entry for entry in restrictions if entry.api in (None, api)),
            **settings,
        )

    @property
    def identity(self) -> str:
        """The value that a certificate is bound to. It excludes `url` and `deployments`."""
        params = [json.dumps(self.params, sort_keys=True)] if self.params else []
        return " ".join((f"{self.provider or ''}/{self.model}", *self.command[1:], *params))


class DeploymentSettings(Model):
    """One entry of `deployments`, merged with the settings of its model."""

    name: str | None = Field(None, pattern=r"^[\w.-]{1,64}$")  # by default its index
    weight: Positive = 1


@dataclass(frozen=True)
class Endpoint:
    """A resolved deployment."""

    name: str
    path: str  # its location under `models`, for error messages
    weight: float
    model: Model
    targets: tuple[UpstreamTarget, ...]


def _inherit_settings(model_values: dict[str, Any], entry: object) -> object:
    if not isinstance(entry, dict):
        return entry
    overrides = lowercase_keys(entry, DeploymentSettings.model_fields)
    excluded: tuple[str, ...] = ("deployments", "fallbacks")
    provider = model_values.get("provider")
    if provider and str(overrides.get("provider", provider)).lower() != str(provider).lower():
        excluded += _ACCOUNT_FIELDS
    inherited = {
        key: value
        for key, value in model_values.items()
        if key in Model.model_fields and key not in excluded
    }
    return inherited | overrides
