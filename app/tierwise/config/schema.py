"""The whole configuration file."""

import re
from difflib import get_close_matches
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from tierwise.config.models import Model
from tierwise.config.passthrough import PASSTHROUGH_NAME, PassthroughAccounts
from tierwise.config.patterns import expand_patterns
from tierwise.config.telemetry import TracingSettings, WebhookSettings
from tierwise.core.settings import Positive, Settings
from tierwise.core.units import DAY_S
from tierwise.routing.route import Route, TierSettings
from tierwise.signals.base import DECIDER


def _validate_name(name: str) -> str:
    # Names are used in headers and metric labels.
    if not re.fullmatch(r"[\w][\w.:/@+-]{0,127}", name, re.ASCII):
        raise ValueError(
            "name it with up to 128 ASCII letters, digits and . _ - : / @ +, "
            "starting with a letter, a digit or _"
        )
    return name


def _validate_route_name(name: str) -> str:
    try:
        _validate_name(re.sub(r"[*?]|\[!?[\w.-]+\]", "x", name, flags=re.ASCII))
    except ValueError as error:
        raise ValueError(f"{error}; a pattern may also use * ? and [abc]") from None
    return name


ConfigName = Annotated[str, AfterValidator(_validate_name)]
RouteName = Annotated[str, AfterValidator(_validate_route_name)]


class LimitSettings(Settings):
    body_mb: Positive = 32  # after decompression
    in_flight: int = Field(4096, gt=0)  # concurrent requests, in each process
    # Total size of request bodies of 16 KB or more. Conversion needs up to five times as much.
    in_flight_mb: Positive = 128
    audits_at_once: int = Field(32, gt=0)  # in each worker
    drain_s: Positive = 30  # how long a stopping process waits for its requests


class RetentionSettings(Settings):
    text_days: Positive = 7
    request_days: Positive = 90


class CacheSettings(Settings):
    routes: tuple[str, ...] = Field(min_length=1)  # or models, for requests that name one
    ttl_s: Positive = 300
    memory_mb: Positive = 64  # in each process


class Config(Settings):
    database: str | None = Field(None, repr=False)
    redis: str | None = Field(None, repr=False)
    models: dict[ConfigName, Model] = Field(min_length=1)
    routes: dict[RouteName, Route] = Field(default_factory=dict)
    passthrough: PassthroughAccounts = ()
    cache: CacheSettings | None = None
    limits: LimitSettings = Field(default_factory=LimitSettings)
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
    webhooks: dict[ConfigName, WebhookSettings] = Field(default_factory=dict)
    tracing: TracingSettings | None = None
    simulated: bool = False  # the models are simulated, and reports are labelled so

    @field_validator("cache")
    @classmethod
    def _expand_cache_routes(
        cls, cache: CacheSettings | None, info: ValidationInfo
    ) -> CacheSettings | None:
        names = [*info.data.get("routes", ()), *info.data.get("models", ())]
        return cache and cache.model_copy(update={"routes": expand_patterns(cache.routes, names)})

    @model_validator(mode="after")
    def _validate_reserved_names(self) -> Self:
        for section, names in (("models", self.models), ("routes", self.routes)):
            for name in names if self.passthrough else ():
                if name.partition("/")[0] == PASSTHROUGH_NAME:
                    raise ValueError(
                        f"{section}.{name}: the ledger uses that name for `passthrough`; rename it"
                    )
        return self

    @model_validator(mode="after")
    def _validate_model_names(self) -> Self:
        if DECIDER in self.models:
            raise ValueError(f"models.{DECIDER}: that is a built-in tier; rename the model's key")
        for name, route in self.routes.items():
            if name in self.models:
                raise ValueError(
                    f"routes.{name}: {name!r} is also a key of `models`, so a request for it "
                    "would be ambiguous; rename the model's key"
                )
            for unknown in sorted(route.get_model_names() - self.models.keys()):
                matches = get_close_matches(unknown, self.models, 1)
                suggestion = f"did you mean {matches[0]!r}?" if matches else "add it there"
                key = "audit" if unknown in (*route.audit.reference, route.audit.judge) else "tiers"
                raise ValueError(
                    f"routes.{name}.{key}: {unknown!r} is not a key of `models` "
                    f"({', '.join(self.models)}); {suggestion}"
                )
        return self

    @model_validator(mode="after")
    def _validate_fallbacks(self) -> Self:
        for name, model in self.models.items():
            others = [key for key in self.models if key != name]
            for fallback in model.fallbacks:
                if fallback not in others:
                    raise ValueError(
                        f"models.{name}.fallbacks: {fallback!r} is not another key of `models` "
                        f"({', '.join(others)})"
                    )
        return self

    @model_validator(mode="after")
    def _validate_cache(self) -> Self:
        for name in self.cache.routes if self.cache else ():
            if name not in self.routes and name not in self.models:
                known = ", ".join([*self.routes, *self.models])
                raise ValueError(f"cache.routes: {name!r} is not a route or a model ({known})")
        if self.cache and self.cache.ttl_s > self.retention.text_days * DAY_S:
            raise ValueError("cache.ttl_s: it would keep text past `retention.text_days`; lower it")
        return self

    @model_validator(mode="after")
    def _validate_webhook_routes(self) -> Self:
        for name, webhook in self.webhooks.items():
            for unknown in sorted({*(webhook.routes or ())} - self.routes.keys()):
                known = ", ".join(self.routes)
                raise ValueError(f"webhooks.{name}.routes: {unknown!r} is not a route ({known})")
        return self

    def get_identities(self) -> dict[str, str]:
        return {name: model.identity for name, model in self.models.items()}

    def compute_binding(self, route: Route) -> str:
        return route.compute_binding(self.get_identities())

    def build_direct_routes(self) -> dict[str, Route]:
        """Build a single-tier route for each model, for requests that name the model."""
        return {name: Route(tiers=(TierSettings(model=name),)) for name in self.models}
