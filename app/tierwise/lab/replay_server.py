"""Serves a file of traces as a Chat Completions upstream with the recorded models."""

import time
from collections import Counter
from collections.abc import Sequence

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from tierwise.core.errors import RequestError
from tierwise.core.ids import generate_id
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.dialects import registry
from tierwise.dialects.chat.response import render_message, render_usage
from tierwise.lab.tasks import compute_digest
from tierwise.lab.traces import Trace

_MAX_BODY_BYTES = 2**25


def _hash_conversation(request: Request) -> str:
    return compute_digest([(message.role, message.text) for message in request.messages])


class RecordedUpstream:
    """Matches a request by its whole conversation, or else by its last user message."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.models = list(dict.fromkeys(model for trace in traces for model in trace.answers))
        self._traces: dict[str, Trace] = {}
        self._request_counts: Counter[tuple[str, str]] = Counter()
        for trace in traces:
            request = trace.to_request()
            self._traces[_hash_conversation(request)] = trace
            self._traces.setdefault(compute_digest(request.question), trace)

    def replay_response(self, request: Request) -> ModelResponse:
        """Return the recorded samples in round-robin order."""
        if request.model not in self.models:
            message = f"The traces have no such model, only {', '.join(self.models)}."
            raise RequestError(message, status=404, code="model_not_found", param="model")
        traces = self._traces
        trace = traces.get(_hash_conversation(request)) or traces.get(
            compute_digest(request.question)
        )
        recorded = trace.answers.get(request.model) if trace else None
        if trace is None or recorded is None:
            raise RequestError("No answer to this request was recorded.", status=404)
        samples, key = (recorded, *recorded.samples), (trace.id, request.model)
        self._request_counts[key] += 1
        response = samples[(self._request_counts[key] - 1) % len(samples)].to_response(
            trace, request.model
        )
        return replace(response, body=_encode_body(response))


def _encode_body(response: ModelResponse) -> bytes:
    # Traces keep each token's logprob, and not its text.
    tokens = [
        {"token": "", "logprob": logprob, "top_logprobs": []} for logprob in response.logprobs or ()
    ]
    choice = {"index": 0, "message": render_message(response), "finish_reason": response.finish}
    choices = [choice | {"logprobs": {"content": tokens} if tokens else None}]
    envelope = {
        "id": generate_id(time.time()),
        "object": "chat.completion",
        "created": int(time.time()),
    }
    body = envelope | {
        "model": response.model,
        "choices": choices,
        "usage": render_usage(response.usage),
    }
    return msgspec.json.encode(body)


def create_application(upstream: RecordedUpstream) -> web.Application:
    async def handle_completion(http_request: web.Request) -> web.Response:
        try:
            request = registry.get_dialect("chat").parse_request(await http_request.read(), {})
            response = upstream.replay_response(request)
        except RequestError as error:
            body = registry.get_dialect("chat").encode_error(error)
            return web.Response(body=body, status=error.status, content_type="application/json")
        if request.stream:
            events = registry.get_dialect(request.dialect).encode_events(request, response)
            return web.Response(body=events, content_type="text/event-stream")
        return web.Response(
            body=registry.get_dialect(request.dialect).encode_response(request, response),
            content_type="application/json",
        )

    async def list_models(_: web.Request) -> web.Response:
        entries = [{"id": model, "object": "model"} for model in upstream.models]
        return web.json_response({"object": "list", "data": entries})

    @web.middleware
    async def require_local_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Prevents a web page from reading the responses through DNS rebinding.
        if request.url.host not in ("127.0.0.1", "localhost"):
            raise web.HTTPForbidden
        return await handler(request)

    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[require_local_host])
    app.add_routes(
        [web.post("/v1/chat/completions", handle_completion), web.get("/v1/models", list_models)]
    )
    return app
