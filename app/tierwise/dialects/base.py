"""`Dialect`: the interface of one wire format, towards both clients and upstreams."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from tierwise.core.commands import Call, Failure
from tierwise.core.errors import RequestError
from tierwise.core.request import DialectName, RawFields, Request, RequestExtension
from tierwise.core.response import ModelResponse
from tierwise.core.target import ParameterRestriction, UpstreamTarget
from tierwise.dialects import reported_errors, sse
from tierwise.dialects.body import parse_fields
from tierwise.dialects.chat import errors as openai_errors
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.stream_reader import DialectStreamReader
from tierwise.dialects.stream_writer import DialectStreamWriter


class StreamRelay(Protocol):
    """Relays one upstream stream to a client. Raises InvalidResponseError if it is malformed."""

    finished: bool  # the upstream has sent its last event
    logprobs: list[float]  # those received so far, in a draft

    def feed_event(self, data: bytes) -> bytes: ...
    def end_stream(self) -> bytes: ...
    def encode_error(self, error: RequestError) -> bytes: ...
    def build_response(self) -> ModelResponse: ...


class Dialect(ABC):
    """One wire format. The defaults are those of OpenAI's APIs."""

    name: DialectName
    path: str  # under `/v1` on the proxy, and under a model's `url` upstream
    count_path: str | None = None  # the token counting endpoint, if the API has one
    upstream_headers: Mapping[str, str] = frozendict()
    error_format = "openai"  # dialects with the same value can forward each other's error bodies
    # The API's own limits, for a request that is converted from another dialect.
    parameter_ranges: tuple[ParameterRestriction, ...] = ()

    def parse_request(self, body: bytes, headers: Mapping[bytes, bytes]) -> Request:
        """Parse a client's request body. Raises RequestError if it is invalid."""
        return self.build_request(*parse_fields(body), headers)

    @abstractmethod
    def build_request(
        self, fields: RawFields, extension: RequestExtension, headers: Mapping[bytes, bytes]
    ) -> Request:
        """Validate the top-level `fields` of a client's request."""

    @abstractmethod
    def patch_request(
        self, body: JsonObject, call: Call, target: UpstreamTarget, live: bool
    ) -> None:
        """Edit `body`, which is in this dialect, with what `call` and `target` require."""

    @abstractmethod
    def parse_response(self, data: bytes, issuer: str) -> ModelResponse:
        """Parse an upstream's response body. Raises InvalidResponseError if it is malformed."""

    @abstractmethod
    def encode_response(self, request: Request, response: ModelResponse) -> bytes:
        """Encode `response`, from any dialect, as the JSON body for the client's `request`."""

    def encode_events(self, request: Request, response: ModelResponse) -> bytes:
        """Encode the complete `response` as the event stream for the client's `request`."""
        raise TypeError(f"the {self.name} dialect has no event stream")

    def get_keep_alive(self, request: Request) -> bytes:
        """Return the event that keeps the stream of `request` open while it is idle."""
        return sse.KEEP_ALIVE

    def encode_error(self, error: RequestError) -> bytes:
        return openai_errors.encode_error(error)

    def encode_error_event(self, error: RequestError) -> bytes:
        return openai_errors.encode_error_event(error)

    def encode_failure(self, failure: Failure, error: RequestError) -> bytes:
        """Forward the upstream's error body if it has this format: clients match its text."""
        is_anthropic_body = failure.dialect == "messages"
        if failure.body and is_anthropic_body == (self.error_format == "anthropic"):
            return reported_errors.normalize_error_body(failure.body)
        return self.encode_error(error)


class GenerationDialect(Dialect):
    """A text generation API: it streams, and it converts from and to the others."""

    # Chat Completions fields that `convert_request` omits because their values differ between the
    # APIs. A model's `params` keeps them.
    unconverted_params: tuple[str, ...] = ()
    has_embeddings = True  # whether a server of this API may also serve `/embeddings`

    @abstractmethod
    def convert_request(self, request: Request, target: UpstreamTarget) -> JsonObject:
        """Convert `request` from another dialect. Raises UnsupportedFeatureError."""

    @abstractmethod
    def create_stream_writer(self, request: Request, issuer: str) -> DialectStreamWriter:
        """Create the encoder of the event stream for the client's `request`."""

    @abstractmethod
    def create_stream_reader(
        self, issuer: str, writer: DialectStreamWriter | None
    ) -> DialectStreamReader:
        """Create the parser of an upstream's event stream, which feeds `writer`."""

    def create_passthrough_relay(self, request: Request, issuer: str) -> StreamRelay:
        """Create a relay that forwards the upstream's events without re-encoding them."""
        return self.create_stream_reader(issuer, None)

    def create_draft_relay(self, request: Request, issuer: str) -> StreamRelay | None:
        """Create a pass-through relay that tags signatures with `issuer`, if there is one."""
        return None
