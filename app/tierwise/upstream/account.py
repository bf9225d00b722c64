"""`AccountClient`: sends any HTTP request to a provider, with the proxy's own credentials."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence

import aiohttp
from yarl import URL

from tierwise.config.models import Model
from tierwise.config.passthrough import PASSTHROUGH_NAME
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.dialects.registry import get_dialect
from tierwise.upstream.credentials import create_credentials
from tierwise.upstream.egress import get_forward_proxy
from tierwise.upstream.http import CONNECT_TIMEOUT_S, merge_headers
from tierwise.upstream.secrets import Redactor, list_secrets, read_headers, read_key


def validate_accounts(config: Config) -> None:
    """Raise `UsageError` if a `passthrough` account lacks a variable or a library."""
    for model in (account.build_model() for account in config.passthrough):
        try:
            read_key(PASSTHROUGH_NAME, model)
            read_headers(PASSTHROUGH_NAME, model)
            create_credentials(PASSTHROUGH_NAME, model)
        except UsageError as error:
            raise UsageError(str(error).removeprefix("models.")) from None


class AccountClient:
    def __init__(self, name: str, model: Model, session: aiohttp.ClientSession) -> None:
        assert model.api != "command"
        self.model = model
        self._session = session
        self._base_url = URL(model.url)
        self._proxy = get_forward_proxy(self._base_url)
        self._default_headers = {"user-agent": "tierwise", "accept-encoding": "identity"}
        self._default_headers |= get_dialect(model.api).upstream_headers
        self._own_headers = read_headers(name, model)
        if key := read_key(name, model):
            header_name = (model.key_header or "authorization").lower()
            self._own_headers.setdefault(header_name, key if model.key_header else f"Bearer {key}")
        self._credentials = create_credentials(name, model)
        self._secrets = list_secrets(model)

    @property
    def signs_body(self) -> bool:
        """Whether a request's signature covers its body, which therefore cannot be streamed."""
        return self.model.auth_method == "aws"

    async def send_request(
        self,
        method: str,
        path: str,
        query: Sequence[tuple[str, str]] = (),
        client_headers: Mapping[str, str] = frozendict(),
        content: bytes = b"",
        remainder: AsyncIterator[bytes] | None = None,
    ) -> tuple[aiohttp.ClientResponse, Redactor]:
        """Send `content` and then `remainder`, once. Also return a redactor of the credentials.

        `timeout_s` bounds each wait for the provider, not the whole transfer.
        """
        base_url, prefix = self._base_url, self.model.preset.get("path_prefix", "")
        url = base_url.with_path(base_url.path.rstrip("/") + prefix + path, keep_query=True)
        url = url.extend_query([item for item in query if item[0] not in base_url.query])
        headers = merge_headers(self._default_headers, client_headers, self._own_headers)
        secrets = self._secrets
        if self._credentials:
            auth_headers = await self._credentials.build_headers(method, url, (content,))
            headers |= auth_headers
            secrets = [*secrets, *(value.rpartition(" ")[2] for value in auth_headers.values())]
        loop, timeout_s, is_pending = asyncio.get_running_loop(), self.model.timeout_s, True

        async def generate_body(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            yield content
            async for chunk in chunks:
                if is_pending and not timeout.expired():
                    timeout.reschedule(loop.time() + timeout_s)
                yield chunk

        try:
            async with asyncio.timeout(timeout_s) as timeout:
                response = await self._session.request(
                    method,
                    url,
                    data=generate_body(remainder) if remainder else content or None,
                    headers=headers,
                    timeout=aiohttp.ClientTimeout(
                        sock_connect=CONNECT_TIMEOUT_S, sock_read=timeout_s
                    ),
                    proxy=self._proxy,
                    allow_redirects=False,  # a redirect would send the key to another host
                )
        finally:
            is_pending = False
        if response.status == 401 and self._credentials:
            self._credentials.request_refresh()
        return response, Redactor(secrets)
