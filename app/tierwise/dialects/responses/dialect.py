"""The `Dialect` of OpenAI's Responses API."""

from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.dialects.base import GenerationDialect
from tierwise.dialects.responses import errors, from_chat, stream
from tierwise.dialects.responses import request as request_codec
from tierwise.dialects.responses import response as response_codec
from tierwise.dialects.stream_reader import DialectStreamReader
from tierwise.dialects.stream_writer import DialectStreamWriter


class ResponsesDialect(GenerationDialect):
    name = "responses"
    path = "/responses"
    count_path = "/responses/input_tokens"

    build_request = staticmethod(request_codec.parse_request)
    convert_request = staticmethod(from_chat.convert_request)
    patch_request = staticmethod(request_codec.patch_request)
    parse_response = staticmethod(response_codec.parse_response)
    encode_response = staticmethod(response_codec.encode_body)
    encode_events = staticmethod(response_codec.encode_events)

    def create_stream_writer(self, request: Request, issuer: str) -> DialectStreamWriter:
        return stream.ResponsesStreamWriter(request, issuer)

    def create_stream_reader(
        self, issuer: str, writer: DialectStreamWriter | None
    ) -> DialectStreamReader:
        return stream.ResponsesStreamReader(issuer, writer)

    def get_keep_alive(self, request: Request) -> bytes:
        return stream.get_keep_alive(request)

    def encode_error_event(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error)
