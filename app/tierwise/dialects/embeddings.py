"""OpenAI's embeddings, which pass through. Only the usage is parsed, for the ledger."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from tierwise.core.commands import Call
from tierwise.core.request import ChatView, RawFields, Request, RequestExtension
from tierwise.core.response import ModelResponse
from tierwise.core.target import UpstreamTarget
from tierwise.dialects.base import Dialect
from tierwise.dialects.body import STRING_DECODER, build_missing_error, require_field
from tierwise.dialects.chat.wire import ChatWireUsage
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.stream_reader import NO_USAGE, decode_response


class _Body(Struct):
    data: Raw
    model: str | None = None
    usage: ChatWireUsage | None = None


_BODY_DECODER = msgspec.json.Decoder(_Body)


class EmbeddingsDialect(Dialect):
    name = "embeddings"
    path = "/embeddings"

    def build_request(
        self, fields: RawFields, extension: RequestExtension, headers: Mapping[bytes, bytes]
    ) -> Request:
        model = require_field(fields, "model", STRING_DECODER)
        if "input" not in fields:
            raise build_missing_error("input")
        return Request(fields, model, self.name, extension=extension, view=ChatView([], {}))

    def patch_request(
        self, body: JsonObject, call: Call, target: UpstreamTarget, live: bool
    ) -> None:
        """Only `model` changes, and the caller has set it."""

    def parse_response(self, data: bytes, issuer: str) -> ModelResponse:
        parsed = decode_response(_BODY_DECODER, data, "a list of embeddings")
        usage = parsed.usage.to_usage() if parsed.usage else NO_USAGE
        return ModelResponse(usage=usage, model=parsed.model or "", body=data, dialect=self.name)

    def encode_response(self, request: Request, response: ModelResponse) -> bytes:
        assert response.body
        return response.body
