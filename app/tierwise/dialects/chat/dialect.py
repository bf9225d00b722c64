"""The `Dialect` of OpenAI's Chat Completions API."""

from tierwise.core.request import Request
from tierwise.dialects.base import GenerationDialect, StreamRelay
from tierwise.dialects.chat import request as request_codec
from tierwise.dialects.chat import response as response_codec
from tierwise.dialects.chat import stream
from tierwise.dialects.stream_reader import DialectStreamReader
from tierwise.dialects.stream_writer import DialectStreamWriter


class ChatDialect(GenerationDialect):
    name = "chat"
    path = "/chat/completions"

    build_request = staticmethod(request_codec.parse_request)
    convert_request = staticmethod(request_codec.convert_request)
    patch_request = staticmethod(request_codec.patch_request)
    parse_response = staticmethod(response_codec.parse_response)
    encode_response = staticmethod(response_codec.encode_body)
    encode_events = staticmethod(response_codec.encode_events)

    def create_stream_writer(self, request: Request, issuer: str) -> DialectStreamWriter:
        return stream.ChatStreamWriter(request, issuer)

    def create_stream_reader(
        self, issuer: str, writer: DialectStreamWriter | None
    ) -> DialectStreamReader:
        return stream.ChatStreamReader(issuer, writer)

    def create_passthrough_relay(self, request: Request, issuer: str) -> StreamRelay:
        return stream.ChatStreamRelay(request)

    def create_draft_relay(self, request: Request, issuer: str) -> StreamRelay:
        return stream.ChatDraftRelay(request, issuer)
