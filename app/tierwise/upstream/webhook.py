"""Posts a route event as a Slack-compatible message with a Standard Webhooks signature."""

import base64
import html
import os
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp
import msgspec
from msgspec import Struct
from standardwebhooks import Webhook
from yarl import URL

from tierwise.autopilot.state import RouteEvent
from tierwise.config.telemetry import WebhookSettings
from tierwise.core.errors import UsageError
from tierwise.core.hosts import is_http_url
from tierwise.upstream.egress import get_forward_proxy
from tierwise.upstream.failover.retry import parse_retry_after
from tierwise.upstream.http import UPSTREAM_ERRORS

TIMEOUT_S = 10
_MIN_SECRET_BYTES = 24  # the minimum in the Standard Webhooks specification
# These reject the message itself. Any other status may succeed once the receiver is fixed.
_PERMANENT_STATUSES = (400, 413, 422)


class DeliveryFailure(Struct, frozen=True):
    cause: str  # never the URL, nor the response body, which may quote it
    is_permanent: bool = False
    retry_after_s: float | None = None


class WebhookClient:
    def __init__(self, name: str, webhook: WebhookSettings) -> None:
        self._url = _read_url(name, webhook.url_env)
        self._proxy = get_forward_proxy(self._url)
        self._signer = (
            Webhook(_read_secret(name, webhook.secret_env)) if webhook.secret_env else None
        )

    async def post_event(
        self, session: aiohttp.ClientSession, message_id: str, body: bytes
    ) -> DeliveryFailure | None:
        try:
            async with session.post(
                self._url,
                data=body,
                headers=self._build_headers(message_id, body),
                timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                status, retry_after_s = response.status, parse_retry_after(response.headers)
        except (*UPSTREAM_ERRORS, ValueError) as error:
            return DeliveryFailure(type(error).__name__)
        if 200 <= status < 300:
            return None
        return DeliveryFailure(
            f"it answered {status}", status in _PERMANENT_STATUSES, retry_after_s
        )

    def _build_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        sent_at = datetime.now(UTC).replace(microsecond=0)
        headers = {"content-type": "application/json", "user-agent": "tierwise"}
        headers |= {"webhook-id": message_id, "webhook-timestamp": str(int(sent_at.timestamp()))}
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(message_id, sent_at, body)
        return headers


def encode_message(route: str, event: RouteEvent, simulated: bool) -> bytes:
    kind = event.kind.replace("_", " ")
    scope = f"route {route}" + (f", workload {event.workload}" if event.workload else "")
    text = f"tierwise{' (simulated)' * simulated}, {scope}: {kind}. {event.message}"
    details = msgspec.structs.asdict(event) | {"at": datetime.fromtimestamp(event.at, UTC)}
    return msgspec.json.encode(
        {
            # Slack reads <…> as a link or a mention, even with its formatting off.
            "text": html.escape(text, quote=False),
            "mrkdwn": False,
            "event": {"route": route, **details, "simulated": simulated},
        }
    )


def _require_variable(setting: str, name: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    raise UsageError(f"{setting}: the environment variable {name} is not set")


def _read_url(name: str, variable: str) -> URL:
    setting = f"webhooks.{name}.url_env"
    if is_http_url(text := _require_variable(setting, variable)):
        with suppress(ValueError):
            return URL(text)
    raise UsageError(f"{setting}: {variable} is not an http(s) URL")


def _read_secret(name: str, variable: str) -> bytes:
    setting = f"webhooks.{name}.secret_env"
    text = _require_variable(setting, variable).removeprefix("whsec_").rstrip("=")
    try:
        secret = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        secret = b""
    if len(secret) < _MIN_SECRET_BYTES:
        raise UsageError(
            f"{setting}: {variable} must hold {_MIN_SECRET_BYTES} or more bytes in base64; "
            "`openssl rand -base64 32` makes such a secret"
        )
    return secret
