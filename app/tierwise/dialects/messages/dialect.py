"""The `Dialect` of Anthropic's Messages API."""

from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.core.target import ParameterRestriction
from tierwise.dialects.base import GenerationDialect
from tierwise.dialects.messages import errors, from_chat, stream
from tierwise.dialects.messages import request as request_codec
from tierwise.dialects.messages import response as response_codec
from tierwise.dialects.stream_reader import DialectStreamReader
from tierwise.dialects.stream_writer import DialectStreamWriter


class MessagesDialect(GenerationDialect):
    name = "messages"
    path = "/messages"
    count_path = "/messages/count_tokens"
    # Later versions reject `temperature`, which the clients of the other dialects send.
    upstream_headers = frozendict({"anthropic-version": "2023-06-01"})
    error_format = "anthropic"
    has_embeddings = False
    unconverted_params = ("service_tier", "metadata")
    # Anthropic's own Chat Completions endpoint also caps OpenAI's range of 0 to 2.
    parameter_ranges = (
        ParameterRestriction.model_construct(
            field="temperature", maximum=1, action="drop", substitute={"temperature": 1}
        ),
    )

    build_request = staticmethod(request_codec.parse_request)
    convert_request = staticmethod(from_chat.convert_request)
    patch_request = staticmethod(request_codec.patch_request)
    parse_response = staticmethod(response_codec.parse_response)
    encode_response = staticmethod(response_codec.encode_body)
    encode_events = staticmethod(response_codec.encode_events)

    def create_stream_writer(self, request: Request, issuer: str) -> DialectStreamWriter:
        return stream.MessagesStreamWriter(request, issuer)

    def create_stream_reader(
        self, issuer: str, writer: DialectStreamWriter | None
    ) -> DialectStreamReader:
        return stream.MessagesStreamReader(issuer, writer)

    def get_keep_alive(self, request: Request) -> bytes:
        return stream.PING_EVENT

    def encode_error(self, error: RequestError) -> bytes:
        return errors.encode_error(error)

    def encode_error_event(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error)
