"""`HttpTransport`: sends requests to a model's server with aiohttp."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from tierwise.config.models import Model
from tierwise.core.commands import CallPurpose, Failure, FailureKind
from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.request import Request
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import registry
from tierwise.upstream.credentials import CredentialError, create_credentials
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.egress import get_forward_proxy
from tierwise.upstream.failover.retry import parse_retry_after, parse_should_retry
from tierwise.upstream.live_stream import LiveStream
from tierwise.upstream.request_builder import PreparedRequest
from tierwise.upstream.secrets import Redactor, read_headers, read_key
from tierwise.upstream.transport import (
    ESCALATING_PURPOSES,
    MAX_RESPONSE_BYTES,
    TIMEOUT_FAILURE,
    OpenedStream,
    SendResult,
    get_draft_timeout_s,
)

CONNECT_TIMEOUT_S = 5.0
_MODEL_LIST_TIMEOUT_S = 10.0
_MAX_MESSAGE_CHARACTERS = 500
# Up to this size, a copy costs less than the system calls that write each chunk separately.
_MAX_JOINED_BYTES = 2**19
_TOKEN_HEADER_NAMES = ("authorization", "x-amz-security-token")

# Every exception that an upstream failure can raise.
UPSTREAM_ERRORS = (
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    TimeoutError,
    InvalidResponseError,
    CredentialError,
)


class _ModelEntry(msgspec.Struct):
    id: str = ""
    shutdown_date: str | None = None  # OpenAI
    retires_at: str | None = None  # Anthropic, in RFC 3339


class _ModelList(msgspec.Struct):
    data: list[_ModelEntry] = []


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Idle connections are closed before most servers close them.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        # A cookie set on one client's request must not be sent with another's.
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class _ChunkedPayload(aiohttp.BytesPayload):
    """Writes `chunks` under one Content-Length. A copy of the prompt lasts only for its write."""

    def __init__(self, chunks: registry.BodyChunks) -> None:
        super().__init__(chunks[0])
        self._chunks = chunks
        self._byte_count = sum(map(len, chunks))

    @property
    def size(self) -> int:
        return self._byte_count

    async def write_with_length(self, writer: AbstractStreamWriter, _: int | None) -> None:
        if self._byte_count <= _MAX_JOINED_BYTES:
            await writer.write(b"".join(self._chunks))
            return
        for chunk in self._chunks:
            await writer.write(chunk)


class _HttpResponse:
    error_types: tuple[type[Exception], ...] = UPSTREAM_ERRORS

    def __init__(self, response: aiohttp.ClientResponse, redact: Redactor) -> None:
        self._response = response
        self._redact = redact
        self.read_chunk: Callable[[], Awaitable[bytes]] = response.content.readany

    @property
    def is_json(self) -> bool:
        return self._response.headers.get("content-type", "").startswith("application/json")

    async def read_body(self) -> bytes:
        content = self._response.content
        if self._response.closed and content.total_bytes <= MAX_RESPONSE_BYTES:
            return content.read_nowait()  # the body is complete, and the connection is released
        chunks, size = [], 0
        try:
            while chunk := await self.read_chunk():
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_RESPONSE_BYTES:
                    raise InvalidResponseError(
                        f"its response is larger than {MAX_RESPONSE_BYTES} bytes"
                    )
        finally:
            self.close()
        return b"".join(chunks)

    async def drain_body(self) -> None:
        """Wait briefly for the end of the body, without which the connection is not reused."""
        if not self._response.content.is_eof():
            with suppress(*UPSTREAM_ERRORS):
                async with asyncio.timeout(0.25):
                    await self.read_body()

    def close(self) -> None:
        """An unfinished body closes the connection, which cancels the generation."""
        self._response.release()

    def build_failure(self, error: BaseException) -> Failure:
        return _build_failure(error, self._redact)


class HttpTransport:
    def __init__(
        self, name: str, model: Model, session: aiohttp.ClientSession, redact: Redactor
    ) -> None:
        assert model.api != "command"
        self._model_id = model.model
        self._dialect = registry.get_dialect(model.api)
        self._base_url = URL(model.url)
        self._proxy = get_forward_proxy(self._base_url)
        self._urls: dict[str, URL] = {}
        self._headers = {"content-type": "application/json", "user-agent": "tierwise"}
        self._headers |= self._dialect.upstream_headers
        if key := read_key(name, model):
            self._headers |= (
                {model.key_header: key} if model.key_header else {"authorization": f"Bearer {key}"}
            )
        self._configured_headers = read_headers(name, model)
        self._headers |= self._configured_headers
        self._credentials = create_credentials(name, model)
        self._preset = model.preset
        self._stream_paths: Mapping[str, str] = self._preset.get("stream_paths", {})
        self._session = session
        self._redact = redact
        timeouts_s = {
            purpose: get_draft_timeout_s(model)
            if purpose in ESCALATING_PURPOSES
            else model.timeout_s
            for purpose in CallPurpose
        }
        self._response_timeouts = {p: _build_timeout(total=s) for p, s in timeouts_s.items()}
        self._stream_timeouts = {p: _build_timeout(sock_read=s) for p, s in timeouts_s.items()}

    async def send_request(self, request: PreparedRequest, record: DispatchRecord) -> SendResult:
        call, target = request.call, request.target
        timeout = (self._stream_timeouts if request.live else self._response_timeouts)[call.purpose]
        path = registry.get_upstream_dialect(call.request, target).path
        if request.live and self._stream_paths:
            path = self._stream_paths.get(path, path)
        headers = _get_forwarded_headers(call.request, target)
        if call.is_fallback:
            # Parsed as a draft, its signatures and ids are tagged with their issuer. Untagged
            # ones would be sent to the last tier in the next turn.
            call = msgspec.structs.replace(call, purpose=CallPurpose.DRAFT)
        try:
            response = await self._post_body(path, request.body, headers, timeout, record)
            if isinstance(response, Failure):
                return response
            if not request.live or response.is_json:
                return registry.parse_response(call, target, await response.read_body())
        except UPSTREAM_ERRORS as error:
            return _build_failure(error, self._redact)
        relay = registry.create_relay(call, target)
        return await _read_first_chunk(LiveStream(response, relay, timeout.sock_read or math.inf))

    async def count_tokens(self, request: Request, target: UpstreamTarget) -> int | Failure | None:
        path = registry.get_dialect(target.api).count_path
        if path is None:
            return None
        try:
            content = registry.encode_count_body(request, target)
            if fields := self._preset.get("body_fields"):
                content = b"%b,%b" % (content[:-1], msgspec.json.encode(fields)[1:])
            headers = _get_forwarded_headers(request, target)
            timeout = self._response_timeouts[CallPurpose.DRAFT]
            response = await self._post_body(path, (content,), headers, timeout, DispatchRecord())
            if isinstance(response, Failure):
                return response if response.status == 400 else None
            return registry.parse_token_count(await response.read_body())
        except (RequestError, *UPSTREAM_ERRORS):
            return None

    async def fetch_shutdown_date(self) -> str | None:
        try:
            model_list = await self._fetch_json("/models", _ModelList)
            entry = next((entry for entry in model_list.data if entry.id == self._model_id), None)
            # The list omits aliases, and may have further pages.
            entry = entry or await self._fetch_json(f"/models/{self._model_id}", _ModelEntry)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, *UPSTREAM_ERRORS):
            return None
        return (entry.shutdown_date or entry.retires_at or "").partition("T")[0] or None

    async def _post_body(
        self,
        path: str,
        body: registry.BodyChunks,
        headers: Mapping[str, str],
        timeouts: aiohttp.ClientTimeout,
        record: DispatchRecord,
    ) -> _HttpResponse | Failure:
        """Any status but 200 is a Failure."""
        if (url := self._urls.get(path)) is None:
            url = self._urls[path] = self._build_url(path)
        headers = (
            merge_headers(self._headers, headers, self._configured_headers)
            if headers
            else self._headers
        )
        if self._credentials:
            auth_headers = await self._credentials.build_headers("POST", url, body)
            headers = {**headers, **auth_headers}
        raw_response = await self._session.post(
            url,
            data=_ChunkedPayload(body),
            headers=headers,
            timeout=timeouts,
            proxy=self._proxy,
            allow_redirects=False,  # a redirect would send the prompt to another host
        )
        response, status = _HttpResponse(raw_response, self._redact), raw_response.status
        record.raw_headers = raw_response.raw_headers
        if status == 200:
            return response
        text = self._redact((await response.read_body()).decode(errors="replace"))
        if self._credentials:
            # An authentication error can quote the token.
            tokens = (auth_headers.get(name, "") for name in _TOKEN_HEADER_NAMES)
            text = Redactor(token.rpartition(" ")[2] for token in tokens)(text)
            if status == 401:
                self._credentials.request_refresh()
        message = registry.parse_error_message(text.encode())
        return Failure(
            FailureKind.STATUS,
            f"it answered {status}: {message or text}"[:_MAX_MESSAGE_CHARACTERS],
            status,
            None if message is None else text.encode(),
            self._dialect.name,
            parse_retry_after(raw_response.headers),
            parse_should_retry(raw_response.headers),
        )

    async def _fetch_json[T](self, path: str, body_type: type[T]) -> T:
        """An empty body, or any status but 200, is decoded as an empty object."""
        url, headers = self._build_url(path), self._headers
        if self._credentials:
            headers = {**headers, **await self._credentials.build_headers("GET", url, ())}
        response = await self._session.get(
            url,
            headers=headers,
            timeout=_build_timeout(total=_MODEL_LIST_TIMEOUT_S),
            proxy=self._proxy,
            allow_redirects=False,  # a redirect would send the key to another host
        )
        body = await _HttpResponse(response, self._redact).read_body()
        has_body = response.status == 200 and body
        return msgspec.json.decode(body if has_body else b"{}", type=body_type)

    def _build_url(self, path: str) -> URL:
        path = self._preset.get("path_prefix", "") + self._preset.get("paths", {}).get(path, path)
        path = path.replace("{model}", self._model_id)
        return self._base_url.with_path(self._base_url.path.rstrip("/") + path, keep_query=True)


def merge_headers(
    defaults: Mapping[str, str], client_headers: Mapping[str, str], configured: Mapping[str, str]
) -> dict[str, str]:
    """Configured headers override the client's, except that lists of beta features combine."""
    merged = {**defaults, **client_headers}
    for name, value in configured.items():
        is_list = name.endswith("-beta") and name in client_headers
        merged[name] = f"{value},{client_headers[name]}" if is_list else value
    return merged


def is_response_timeout(error: BaseException) -> bool:
    return isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError)


def _get_forwarded_headers(request: Request, target: UpstreamTarget) -> Mapping[str, str]:
    return request.headers if request.dialect == target.api else {}


async def _read_first_chunk(stream: LiveStream) -> OpenedStream | Failure:
    first_chunk = b""
    try:
        first_chunk = await stream.read_chunk()
    finally:
        if not first_chunk:
            stream.close()
    return stream.failure if stream.failure and not first_chunk else (stream, first_chunk)


def _build_failure(error: BaseException, redact: Redactor) -> Failure:
    if isinstance(error, InvalidResponseError):
        return Failure(
            FailureKind.MALFORMED,
            redact(str(error))[:_MAX_MESSAGE_CHARACTERS],
            error.status,
            should_retry=False if error.is_permanent else None,
            code=error.code and redact(error.code),
        )
    if isinstance(error, CredentialError):
        return Failure(FailureKind.CONNECTION, str(error))
    if is_response_timeout(error):
        return TIMEOUT_FAILURE
    # aiohttp's message contains the upstream's address, which must not reach clients.
    return Failure(FailureKind.CONNECTION, f"the connection failed ({type(error).__name__})")


def _build_timeout(
    total: float | None = None, sock_read: float | None = None
) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=total, sock_connect=CONNECT_TIMEOUT_S, sock_read=sock_read)
