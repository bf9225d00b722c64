"""Cloud credentials that expire: AWS SigV4, Google access tokens and Microsoft Entra tokens.

The vendors' libraries block, so they run in a thread. A request waits for them only when there
is no valid credential; otherwise the refresh runs in the background.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

from yarl import URL
lazy import botocore.auth
lazy import botocore.awsrequest
lazy import botocore.session
lazy from azure.identity import DefaultAzureCredential
lazy from google.auth import default as load_google_credentials
lazy from google.auth.transport.requests import Request as GoogleHttpClient

from tierwise.config.models import Model
from tierwise.core import log
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.dialects.registry import BodyChunks

REFRESH_MARGIN_S = 180.0
_EXPIRY_MARGIN_S = 5.0
_FETCH_TIMEOUT_S = 30.0
_RETRY_INTERVAL_S = 5.0
# botocore renews its credentials ten minutes before they expire, when they are read.
_DEFAULT_LIFETIME_S = 300.0
_MAX_INLINE_HASH_BYTES = 2**20

# By `auth` method: the extra that provides it, and the modules that it imports.
_REQUIREMENTS = {
    "aws": ("bedrock", ("botocore",)),
    "google": ("vertex", ("google.auth", "requests")),
    "entra": ("azure", ("azure.identity",)),
}


class CredentialError(TierwiseError):
    """The message omits the library's text, which may name hosts and accounts. That is logged."""


class Credentials(Protocol):
    async def build_headers(self, method: str, url: URL, body: BodyChunks) -> Mapping[str, str]:
        """Return the headers that authenticate one request. Raises `CredentialError`."""

    def request_refresh(self) -> None:
        """Start a refresh with the next request, because the upstream returned 401."""


class RefreshingValue[T]:
    """Caches the result of `fetch`, which returns a value and its expiry as a Unix time."""

    def __init__(self, name: str, fetch: Callable[[], tuple[T, float]]) -> None:
        self._name = name
        self._fetch = fetch
        self._value: T | None = None
        self._expires_at = self._refresh_at = self._fetched_at = 0.0
        self._error_name = "expired"
        self._task: asyncio.Task[None] | None = None

    async def get_value(self) -> T:
        if self._task is None and time.time() >= self._refresh_at:
            self._task = asyncio.create_task(self._refresh_value())
        if self._task and time.time() >= self._expires_at:
            await asyncio.wait([self._task])  # a cancelled caller leaves the shared task running
        if self._value is None or time.time() >= self._expires_at:
            raise CredentialError(
                f"its cloud credentials could not be obtained ({self._error_name}); "
                "the log event `credential_refresh_failed` has the cause"
            )
        return self._value

    def request_refresh(self) -> None:
        self._refresh_at = min(self._refresh_at, self._fetched_at + _RETRY_INTERVAL_S)

    async def _refresh_value(self) -> None:
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_S):
                self._value, expires_at = await asyncio.to_thread(self._fetch)
        except Exception as error:  # the libraries' exceptions have no common base class
            self._error_name = type(error).__name__
            self._refresh_at = time.time() + _RETRY_INTERVAL_S
            log.warning("credential_refresh_failed", model=self._name, error=repr(error)[:1000])
        else:
            now = time.time()
            lifetime_s = expires_at - now
            self._expires_at = expires_at - min(_EXPIRY_MARGIN_S, lifetime_s / 4)
            self._refresh_at = now + max(lifetime_s - REFRESH_MARGIN_S, lifetime_s / 2)
        finally:
            self._fetched_at, self._task = time.time(), None


class _BearerCredentials(RefreshingValue[Mapping[str, str]]):
    async def build_headers(self, method: str, url: URL, body: BodyChunks) -> Mapping[str, str]:
        return await self.get_value()


class _SigV4Credentials(RefreshingValue[Any]):
    def __init__(self, name: str, service: str, region: str) -> None:
        get_session = cache(lambda: botocore.session.Session())

        def fetch_signer() -> tuple[Any, float]:
            credentials = get_session().get_credentials()
            if credentials is None:
                raise LookupError("the default AWS credential chain found no credentials")
            signer = botocore.auth.SigV4Auth(credentials.get_frozen_credentials(), service, region)
            return signer, time.time() + _DEFAULT_LIFETIME_S

        super().__init__(name, fetch_signer)

    async def build_headers(self, method: str, url: URL, body: BodyChunks) -> Mapping[str, str]:
        signer = await self.get_value()
        is_large = sum(map(len, body)) > _MAX_INLINE_HASH_BYTES
        digest = await asyncio.to_thread(_hash_body, body) if is_large else _hash_body(body)
        headers = {"x-amz-content-sha256": digest}
        request = botocore.awsrequest.AWSRequest(method, str(url), headers)
        signer.add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


def _hash_body(body: BodyChunks) -> str:
    digest = hashlib.sha256()
    for chunk in body:
        digest.update(chunk)
    return digest.hexdigest()


def _create_google_credentials(name: str, scope: str) -> Credentials:
    load_credentials = cache(lambda: load_google_credentials(scopes=[scope])[0])

    def fetch_headers() -> tuple[Mapping[str, str], float]:
        credentials: Any = load_credentials()
        credentials.refresh(GoogleHttpClient())
        headers: dict[str, str] = {}
        credentials.apply(headers)  # also sets the quota project
        if credentials.expiry is None:
            return headers, time.time() + _DEFAULT_LIFETIME_S
        return headers, credentials.expiry.replace(tzinfo=UTC).timestamp()

    return _BearerCredentials(name, fetch_headers)


def _create_entra_credentials(name: str, scope: str) -> Credentials:
    load_credential = cache(lambda: DefaultAzureCredential())

    def fetch_headers() -> tuple[Mapping[str, str], float]:
        token = load_credential().get_token(scope)
        return {"authorization": f"Bearer {token.token}"}, token.expires_on

    return _BearerCredentials(name, fetch_headers)


def create_credentials(name: str, model: Model) -> Credentials | None:
    """Return None for a model with a static key or no key. No credential is fetched yet."""
    method = model.auth_method
    if method == "key":
        return None
    extra, module_names = _REQUIREMENTS[method]
    if not all(map(_is_installed, module_names)):
        alternative = f", or set {model.key_env}" if model.key_env and not model.auth else ""
        raise UsageError(
            f"models.{name}: `auth: {method}` needs a library that is not installed; "
            f"install `tierwise[{extra}]`{alternative}"
        )
    scope = model.preset["auth_scope"]
    if method == "google":
        return _create_google_credentials(name, scope)
    if method == "entra":
        return _create_entra_credentials(name, scope)
    if model.region is None:
        raise UsageError(f"models.{name}.region: a SigV4 signature needs one, such as us-east-1")
    return _SigV4Credentials(name, scope, model.region)


def _is_installed(module_name: str) -> bool:
    try:
        return find_spec(module_name) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False
