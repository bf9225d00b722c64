"""A Chat Completions server on a real socket, whose models return scripted responses."""

import asyncio
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web

HIGH_LOGPROB, LOW_LOGPROB = -0.01, -3.0


@dataclass
class ReceivedRequest:
    """One request, as the upstream received it."""

    body: dict
    request: web.Request
    cancelled: bool = False

    @property
    def model(self):
        return self.body.get("model")

    @property
    def question(self):
        return self.body["messages"][-1]["content"]


@dataclass
class ScriptedResponse:
    """A valid response. Supports streaming, and logprobs unless `logprob` is None."""

    text: str | None = "4"
    logprob: float | None = HIGH_LOGPROB
    calls: tuple = ()  # of (name, arguments)
    finish: str | None = None
    usage: dict | None = None
    message: dict = field(default_factory=dict)  # more fields for the message
    extra: dict = field(default_factory=dict)  # and for the body
    delay_s: float = 0.0

    async def __call__(self, received):
        await asyncio.sleep(self.delay_s)
        if received.body.get("stream"):
            return await ScriptedStream(*self.generate_chunks(received), "[DONE]")(received)
        return web.json_response(self.build_body(received))

    def build_body(self, received):
        message = {"role": "assistant", "content": self.text, **self.message}
        if self.calls:
            message["tool_calls"] = self._build_tool_calls()
        choice = {
            "message": message,
            "finish_reason": self._get_finish_reason(),
            **self._build_logprobs(received),
        }
        choices = [{"index": index, **choice} for index in range(received.body.get("n", 1))]
        return {
            **self._build_envelope(received, "chat.completion"),
            "choices": choices,
            "usage": self._build_usage(),
        }

    def generate_chunks(self, received):
        deltas = [{"role": "assistant", **self.message}]
        deltas += [{"content": word} for word in self._split_words()]
        deltas += [
            {"tool_calls": [{"index": i, **call}]}
            for i, call in enumerate(self._build_tool_calls())
        ]
        envelope = self._build_envelope(received, "chat.completion.chunk")
        for index in range(received.body.get("n", 1)):
            yield from (
                envelope | build_chunk(delta, index=index, model=received.model) for delta in deltas
            )
            yield envelope | build_chunk(
                {}, self._get_finish_reason(), index=index, model=received.model
            )
        if received.body.get("stream_options", {}).get("include_usage"):
            yield {**envelope, "choices": [], "usage": self._build_usage()}

    def _build_envelope(self, received, kind):
        return {
            "id": "chatcmpl-1",
            "object": kind,
            "created": 1,
            "model": received.model,
            **self.extra,
        }

    def _split_words(self):
        first, *rest = (self.text or "").split(" ")
        return [first, *(f" {word}" for word in rest)] if self.text else []

    def _get_finish_reason(self):
        return self.finish or ("tool_calls" if self.calls else "stop")

    def _build_tool_calls(self):
        return [
            {
                "id": f"call_{n}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for n, (name, arguments) in enumerate(self.calls)
        ]

    def _build_logprobs(self, received):
        if self.logprob is None or not received.body.get("logprobs"):
            return {}
        token = {"logprob": self.logprob, "bytes": None, "top_logprobs": []}
        return {"logprobs": {"content": [{"token": word, **token} for word in self._split_words()]}}

    def _build_usage(self):
        usage = self.usage or {
            "prompt_tokens": 100,
            "completion_tokens": len(self._split_words()) or 1,
        }
        return {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"], **usage}


def build_chunk(delta, finish=None, index=0, model="large"):
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    envelope = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": model}
    return {**envelope, "choices": [choice]}


class ScriptedStream:
    """A stream. Dicts and strings are events, bytes are sent raw, and numbers are delays."""

    def __init__(self, *items):
        self.items = items

    async def __call__(self, received):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(received.request)
        for item in self.items:
            if isinstance(item, int | float):
                await asyncio.sleep(item)
            elif isinstance(item, bytes):
                await response.write(item)
            else:
                data = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
                await response.write(f"data: {data}\n\n".encode())
        return response


@dataclass
class ScriptedFailure:
    status: int = 500
    message: str = "scripted failure"
    headers: dict = field(default_factory=dict)

    async def __call__(self, received):
        error = {"message": self.message, "type": "scripted", "param": None, "code": None}
        return web.json_response({"error": error}, status=self.status, headers=self.headers)


class ScriptedUpstream:
    """Use as a context manager. It takes a POST to any path, and picks the script by model."""

    def __init__(self):
        self.received = []
        self._scripts = {}

    def set_script(self, model, *steps):
        """Steps are used in turn, and the last repeats.

        Each is called with a `ReceivedRequest`, and returns a response or a step; it may be async.
        """
        self._scripts[model] = list(steps)

    def reset(self):
        self.received.clear()
        self._scripts.clear()

    def get_requests(self, model):
        return [received for received in self.received if received.model == model]

    def build_model(self, name, price=1.0, **settings):
        """An entry for the configuration's `models`."""
        prices = {"input": price, "output": 4 * price, "cached_input": price / 10}
        return {"url": self.url, "model": name, "price": prices, **settings}

    async def _handle_request(self, request):
        received = ReceivedRequest(await request.json(), request)
        self.received.append(received)
        steps = self._scripts.get(received.model) or [ScriptedResponse()]
        result = steps.pop(0) if len(steps) > 1 else steps[0]
        try:
            while not isinstance(result, web.StreamResponse):
                result = await result if asyncio.iscoroutine(result) else result(received)
        except asyncio.CancelledError, ConnectionResetError:
            received.cancelled = True
            raise
        return result

    def __enter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(
            web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        )
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
