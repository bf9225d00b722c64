"""A simulated provider on a real socket, with OpenAI's and Anthropic's other endpoints."""

import asyncio
import hashlib
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web

DOWNLOAD_CHUNK, DOWNLOAD_CHUNK_COUNT = bytes(range(256)) * 4096, 100
TOKEN_USAGE = {"prompt_tokens": 1000, "completion_tokens": 500, "total_tokens": 1500}
_INPUT_OUTPUT_USAGE = {"input_tokens": 1000, "output_tokens": 500}


@dataclass
class RecordedRequest:
    method: str
    path: str  # its first segment names the account
    query: dict
    headers: dict
    body: dict = field(default_factory=dict)  # JSON, or a form with each file's SHA-256
    form_names: list = field(default_factory=list)
    is_cancelled: bool = False


def build_response_object(response_id, model="gpt-4.1"):
    content = [{"type": "output_text", "text": "4", "annotations": []}]
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": content}
    return {
        "id": response_id,
        "object": "response",
        "status": "completed",
        "model": model,
        "output": [message],
        "usage": _INPUT_OUTPUT_USAGE,
    }


class SimulatedProvider:
    def __init__(self):
        self.requests = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_server(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start_server(self):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle_request(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        recorded = RecordedRequest(request.method, request.path, dict(request.query), headers)
        self.requests.append(recorded)
        try:
            if request.content_type == "multipart/form-data":
                await _read_form(request, recorded)
            elif content := await request.read():
                recorded.body = json.loads(content)
            result = await self._build_result(request, recorded)
        except asyncio.CancelledError, ConnectionError:
            recorded.is_cancelled = True
            raise
        if isinstance(result, dict):
            headers = {"x-request-id": "req_1", "set-cookie": "a=b", "openai-organization": "org"}
            return web.json_response(result, headers=headers)
        return result

    async def _build_result(self, request, recorded):
        account, _, *segments = request.path.split("/")[1:]
        body, model = recorded.body, recorded.body.get("model")
        match segments:
            case ["models"]:
                return {"data": [{"id": f"{account}-listed"}]}
            case ["chat", "completions"] if request.method == "POST":
                return await _complete_chat(request, body)
            case ["completions"]:
                choice = {"index": 0, "text": "4", "finish_reason": "stop"}
                if body.get("stream"):
                    return await _send_events(request, [{"choices": [choice]}] * 3)
                return {"choices": [choice], "usage": TOKEN_USAGE}
            case ["embeddings"]:
                return {"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 8}}
            case ["messages"]:
                message = {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
                content = [{"type": "text", "text": "4"}]
                return message | {"model": model, "content": content, "usage": _INPUT_OUTPUT_USAGE}
            case ["messages", "count_tokens"] | ["responses", "input_tokens"]:
                return {"input_tokens": 7}
            case ["moderations"]:
                return {"results": [{"flagged": False}]}
            case ["images", _]:
                details = {"input_tokens_details": {"image_tokens": 400}}
                return {"data": [{"b64_json": "A" * 2**20}], "usage": _INPUT_OUTPUT_USAGE | details}
            case ["audio", "speech"]:
                return web.Response(body=b"\xff\x00audio", content_type="audio/mpeg")
            case ["audio", _]:
                return {"text": "hello", "usage": {"type": "duration", "seconds": 60}}
            case ["responses"] | ["responses", "compact"]:
                return build_response_object(f"resp_{account}", model)
            case ["responses", response_id, *_] if response_id == f"resp_{account}":
                response = build_response_object(response_id)
                if request.query.get("stream"):
                    event = {"type": "response.completed", "response": response}
                    return await _send_events(request, [event])
                return response
            case ["messages", "batches", _, "results"]:
                return web.Response(text='{"custom_id": "a", "result": {"type": "expired"}}\n')
            case ["messages", "batches", *_]:
                results_url = f"{self.url}/{account}/v1/messages/batches/batch_1/results"
                return {"id": "batch_1", "results_url": results_url}
            case ["files", "large" | "truncated" as name, "content"]:
                return await _send_file(request, is_truncated=name == "truncated")
            case ["files", status] if status.isdigit():
                error = {"message": f"Rejected {request.headers['authorization']}", "code": "own"}
                headers = {"retry-after": "7", "location": f"{self.url}/{account}/v1/files"}
                return web.json_response({"error": error}, status=int(status), headers=headers)
            case ["files" | "uploads" | "batches" | "conversations" as collection, *_]:
                return {"id": f"{collection}_1", "data": [], "usage": _INPUT_OUTPUT_USAGE}
        return web.json_response({"error": {"message": "Not found."}}, status=404)


async def _read_form(request, recorded):
    async for part in await request.multipart():
        recorded.form_names.append(part.name)
        if part.filename is None:
            recorded.body[part.name] = await part.text()
            continue
        digest = hashlib.sha256()
        while chunk := await part.read_chunk(2**18):
            digest.update(chunk)
        recorded.body[part.name] = digest.hexdigest()


async def _complete_chat(request, body):
    envelope = {"id": "chatcmpl-1", "model": body["model"]}
    choice, message = {"index": 0, "finish_reason": "stop"}, {"role": "assistant", "content": "4"}
    if not body.get("stream"):
        return envelope | {"choices": [choice | {"message": message}], "usage": TOKEN_USAGE}
    events = [envelope | {"choices": [choice | {"delta": message}]}]
    if body.get("stream_options", {}).get("include_usage"):
        events.append(envelope | {"choices": [], "usage": TOKEN_USAGE})
    return await _send_events(request, events)


async def _send_events(request, events):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for data in (*map(json.dumps, events), "[DONE]"):
        await response.write(f"data: {data}\n\n".encode())
    return response


async def _send_file(request, is_truncated):
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(1 if is_truncated else DOWNLOAD_CHUNK_COUNT):
        await response.write(DOWNLOAD_CHUNK)
    if is_truncated:
        request.transport.close()
    return response
