"""The endpoint that counts the input tokens of a Messages request."""

from msgspec.json import encode
from starlette.types import Scope

from tierwise.api.auth import Headers
from tierwise.api.inference import InferenceHandler
from tierwise.api.responder import ResponseSender
from tierwise.core.client import ApiClient
from tierwise.core.commands import Failure
from tierwise.core.request import Request
from tierwise.dialects import registry
from tierwise.runtime.runtime_config import RuntimeConfig

# Approximately Anthropic's maximum token count for one image, after downscaling.
_TOKENS_PER_ATTACHMENT = 1600


class TokenCountHandler(InferenceHandler):
    def _parse_request(self, body: bytes, headers: Headers) -> Request:
        return registry.parse_count_request(body, headers)

    async def _serve_request(
        self,
        runtime_config: RuntimeConfig,
        client: ApiClient,
        request: Request,
        scope: Scope,
        sender: ResponseSender,
    ) -> None:
        model, count = await self._service.pipeline.count_tokens(runtime_config, client, request)
        if isinstance(count, Failure):
            await sender.send_failure(model, count)
            return
        if count is None:
            sender.response_headers.append((b"x-tierwise-estimated", b"true"))
            count = _estimate_input_tokens(request)
        await sender.send_body(200, encode({"input_tokens": count}))


def _estimate_input_tokens(request: Request) -> int:
    contents = [m.content for m in request.messages if isinstance(m.content, list)]
    attachments = sum(part.text is None for content in contents for part in content)
    return request.estimated_tokens + attachments * _TOKENS_PER_ATTACHMENT
