"""Authentication of clients and administrators."""

import os
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from hmac import compare_digest
from urllib.parse import urlsplit

from tierwise.config.load import get_database_url
from tierwise.config.schema import Config
from tierwise.core.client import ApiClient
from tierwise.core.errors import RequestError, UsageError
from tierwise.core.hosts import is_loopback
from tierwise.quotas.keyring import Keyring
from tierwise.store.engine.database import Database
from tierwise.store.keys import hash_secret

Headers = Mapping[bytes, bytes]


def require_client_key(host: str, config: Config) -> None:
    """Raise `UsageError` if no client key exists. Call it for a non-loopback `host`."""
    if _read_environment_key("TIERWISE_API_KEY"):
        return
    with closing(Database(get_database_url(config))) as database:
        keyring = Keyring(database)
        keyring.load_keys()
    if not keyring.clients:
        raise UsageError(
            f"refusing to listen on {host} with no client key, since anyone who reached it could "
            "spend your money; set TIERWISE_API_KEY, run `tierwise keys create NAME`, "
            "or use --host 127.0.0.1"
        )


class Authenticator:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._client_key = _read_environment_key("TIERWISE_API_KEY")
        self._admin_key = _read_environment_key("TIERWISE_ADMIN_KEY")
        self._default_client = ApiClient(id=hash_secret(self._client_key))

    @property
    def _is_auth_disabled(self) -> bool:
        """Whether the keyring has loaded and no client key is configured."""
        return not self._client_key and self._keyring.is_loaded and not self._keyring.requires_key

    def authenticate_client(self, headers: Headers) -> ApiClient:
        if self._is_auth_disabled:
            _require_local_request(headers)
            return self._default_client
        for key in extract_api_keys(headers):
            if compare_digest(key, self._client_key):
                return self._default_client
            if client := self._keyring.find_client(key):
                return client
        if not self._keyring.is_loaded:
            message = "The keys cannot be read from the database yet."
            raise RequestError(message, status=503, headers={"retry-after": "1"})
        raise _build_unauthorized_error("Missing, wrong or revoked API key.")

    def authenticate_admin(self, headers: Headers) -> None:
        if self._admin_key:
            if not any(compare_digest(key, self._admin_key) for key in extract_api_keys(headers)):
                raise _build_unauthorized_error("Missing or wrong admin key.")
        elif not self._is_auth_disabled:
            raise _build_unauthorized_error(
                "Admin endpoints are disabled: TIERWISE_ADMIN_KEY is not set. "
                "Set it and restart the server."
            )
        else:
            _require_local_request(headers)


def _read_environment_key(name: str) -> bytes:
    return os.environ.get(name, "").strip().encode()


def extract_api_keys(headers: Headers) -> list[bytes]:
    """OpenAI's clients send a bearer token, Anthropic's `x-api-key`, and Azure's `api-key`."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token.strip() if scheme.lower() == b"bearer" else None
    return [key for key in (bearer, headers.get(b"x-api-key"), headers.get(b"api-key")) if key]


def _require_local_request(headers: Headers) -> None:
    """Check `Host` and `Origin`, against DNS rebinding and cross-origin requests to loopback."""
    host, origin = headers.get(b"host", b""), headers.get(b"origin")
    if not _is_loopback_host(host):
        raise _build_forbidden_error(
            "With no API key set, the Host header must name this machine's loopback."
        )
    if origin is not None and origin != b"http://" + host:
        raise _build_forbidden_error("With no API key set, requests from web pages are refused.")


@lru_cache(maxsize=16)
def _is_loopback_host(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode('ascii')}").hostname or "")
    except ValueError:
        return False


def _build_unauthorized_error(message: str) -> RequestError:
    headers = {"www-authenticate": "Bearer"}
    return RequestError(message, status=401, code="invalid_api_key", headers=headers)


def _build_forbidden_error(message: str) -> RequestError:
    return RequestError(message, status=403, code="forbidden_origin")
