"""The `webhooks` and `tracing` sections."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from tierwise.autopilot.state import EventKind
from tierwise.config.models import VariableName
from tierwise.core.hosts import is_http_url
from tierwise.core.settings import Proportion, Settings

_EventKind = Annotated[EventKind, BeforeValidator(lambda kind: str(kind).lower())]


class WebhookSettings(Settings):
    url_env: VariableName  # a chat webhook's URL is its credential
    secret_env: VariableName | None = None
    events: tuple[_EventKind, ...] = Field(
        (
            EventKind.BREACH,
            EventKind.RESOLVED,
            EventKind.BLIND,
            EventKind.SIGHTED,
            EventKind.VERDICTS_MISSING,
            EventKind.NOISE_FLOOR,
            EventKind.TIER_FAILING,
            EventKind.TIER_RECOVERED,
            EventKind.ACCEPTANCE_DROPPED,
        ),
        min_length=1,
    )
    routes: tuple[str, ...] | None = Field(None, min_length=1)  # None means every route


def _normalize_traces_url(url: str) -> str:
    if not is_http_url(url):
        raise ValueError("write an OTLP/HTTP collector's URL, such as http://localhost:4318")
    parts = urlsplit(url)
    return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()


class TracingSettings(Settings):
    url: Annotated[str, AfterValidator(_normalize_traces_url)]
    sample: Proportion = 1.0  # of the requests without a `traceparent`
    content: bool = False
