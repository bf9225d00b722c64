"""One scripted response in each of the three dialects, written without the code under test."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

from tests.support.scripted import HIGH_LOGPROB, ScriptedStream, build_chunk

APIS = ("chat", "responses", "messages")
PAIRS = [(client, upstream) for client in APIS for upstream in APIS]


def detect_api(seen):
    return {"completions": "chat"}.get(last := seen.request.path.rpartition("/")[2], last)


def encode_event(api, event):
    name = "" if api == "chat" else f"event: {event['type']}\n"
    data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
    return f"{name}data: {data}\n\n".encode()


def split_in_half(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


@dataclass
class VendorResponse:
    """A step for `ScriptedUpstream`, in the dialect of the request.

    It bills 1,000 prompt tokens, 900 of them cached, and five completion tokens.
    """

    text: str = "It is 東京🙂"
    logprob: float = HIGH_LOGPROB
    calls: tuple = ()  # of (name, arguments)
    truncated: bool = False
    thinking: str = ""
    # In a chat, as Gemini and OpenRouter do. The other dialects always sign.
    include_signature: bool = False
    stream_failure: str | None = None  # after its text, the stream `closes` or sends an `error`
    id_suffix: str = ""  # ends a response's id
    first_token_s: float = 0.0
    token_interval_s: float = 0.0  # between words

    async def __call__(self, seen):
        api, request_body = detect_api(seen), seen.body
        if not request_body.get("stream"):
            await asyncio.sleep(self.first_token_s + self.token_interval_s * len(self.words))
            return web.json_response(self.build_body(api, request_body))
        items = [self.first_token_s] if self.first_token_s else []
        for event in self.build_events(api, request_body):
            items.append(encode_event(api, event))
            if self.token_interval_s and _has_text(event):
                items.append(self.token_interval_s)
        return await ScriptedStream(*items)(seen)

    @property
    def words(self):
        first, *rest = self.text.split(" ")
        return [first, *(f" {word}" for word in rest)] if self.text else []

    def build_body(self, api, request_body):
        return getattr(self, f"_build_{api}_body")(request_body)

    def build_events(self, api, request_body):
        events = list(getattr(self, f"_generate_{api}_events")(request_body))
        if not self.stream_failure:
            return events
        events = events[: max(n for n, event in enumerate(events) if _has_text(event)) + 1]
        return [*events, _ERRORS[api]] if self.stream_failure == "error" else events

    def _build_logprobs(self, words):
        token = {"logprob": self.logprob, "bytes": [], "top_logprobs": []}
        return [{"token": word, **token} for word in words]

    def _build_chat_body(self, request_body):
        message = {"role": "assistant", "content": self.text or None}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.calls:
            message["tool_calls"] = [
                {"id": f"call_{n}", "type": "function", "function": {"name": f, "arguments": a}}
                for n, (f, a) in enumerate(self.calls)
            ]
        if self.include_signature:
            signature = f"signed-by-{request_body['model']}"
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": signature}}
            message["reasoning_details"] = [
                {"type": "reasoning.text", "index": 0, "text": self.thinking}
            ]
        finish = "length" if self.truncated else "tool_calls" if self.calls else "stop"
        choice = {"index": 0, "message": message, "finish_reason": finish}
        if request_body.get("logprobs"):
            choice["logprobs"] = {"content": self._build_logprobs(self.words or ["call"])}
        usage = {"prompt_tokens": 1000, "completion_tokens": 5, "total_tokens": 1005}
        usage["prompt_tokens_details"] = {"cached_tokens": 900}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1}
        return {**head, "model": request_body["model"], "choices": [choice], "usage": usage}

    def _generate_chat_events(self, request_body):
        body, model = self._build_chat_body(request_body), request_body["model"]
        yield build_chunk({"role": "assistant", "content": ""}, model=model)
        if self.thinking:
            yield build_chunk({"reasoning_content": self.thinking}, model=model)
        for half in split_in_half(self.thinking) if self.include_signature else ():
            details = [{"type": "reasoning.text", "index": 0, "text": half}]
            yield build_chunk({"reasoning_details": details}, model=model)
        for word in self.words:
            event = build_chunk({"content": word}, model=model)
            if request_body.get("logprobs"):
                event["choices"][0]["logprobs"] = {"content": self._build_logprobs([word])}
            yield event
        # The calls' fragments are interleaved, as only this dialect allows.
        for half in (0, 1):
            for n, (name, arguments) in enumerate(self.calls):
                call = {"index": n, "function": {"arguments": split_in_half(arguments)[half]}}
                if not half:
                    call = body["choices"][0]["message"]["tool_calls"][n] | call
                    call["function"]["name"] = name
                yield build_chunk({"tool_calls": [call]}, model=model)
        yield build_chunk({}, body["choices"][0]["finish_reason"], model=model)
        yield build_chunk({}, model=model) | {"choices": [], "usage": body["usage"]}
        yield "[DONE]"

    def _build_messages_body(self, request_body):
        content = []
        if self.thinking:
            signature = f"signed-by-{request_body['model']}"
            content.append({"type": "thinking", "thinking": self.thinking, "signature": signature})
        if self.text:
            content.append({"type": "text", "text": self.text})
        for n, (name, arguments) in enumerate(self.calls):
            call = {"type": "tool_use", "id": f"call_{n}", "name": name}
            content.append({**call, "input": json.loads(arguments)})
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request_body["model"],
            "content": content,
            "stop_reason": "max_tokens"
            if self.truncated
            else "tool_use"
            if self.calls
            else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 5},
        }

    def _generate_messages_events(self, request_body):
        body = self._build_messages_body(request_body)
        initial_fields = {
            "content": [],
            "stop_reason": None,
            "usage": body["usage"] | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": body | initial_fields}
        yield {"type": "ping"}
        for index, block in enumerate(body["content"]):
            if block["type"] == "text":
                empty, deltas = (
                    {"text": ""},
                    [{"type": "text_delta", "text": w} for w in self.words],
                )
            elif block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [
                    {"type": "thinking_delta", "thinking": h} for h in split_in_half(self.thinking)
                ]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            else:
                empty, arguments = {"input": {}}, ["", *split_in_half(json.dumps(block["input"]))]
                deltas = [{"type": "input_json_delta", "partial_json": half} for half in arguments]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        final_delta = {"stop_reason": body["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": final_delta, "usage": {"output_tokens": 5}}
        yield {"type": "message_stop"}

    def _build_responses_body(self, request_body):
        output, done = [], {"status": "completed"}
        if self.thinking:
            summary = [{"type": "summary_text", "text": self.thinking}]
            signed = {"encrypted_content": f"signed-by-{request_body['model']}"}
            output.append({"type": "reasoning", "id": "rs_1", "summary": summary, **signed})
        if self.text:
            includes_logprobs = "message.output_text.logprobs" in request_body.get("include", ())
            part = {"type": "output_text", "text": self.text, "annotations": []}
            part["logprobs"] = self._build_logprobs(self.words) if includes_logprobs else []
            message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
            output.append(message | done)
        for n, (name, arguments) in enumerate(self.calls):
            call = {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", **done}
            output.append({**call, "name": name, "arguments": arguments})
        usage = {"input_tokens": 1000, "output_tokens": 5, "total_tokens": 1005}
        usage["input_tokens_details"] = {"cached_tokens": 900, "cache_write_tokens": 0}
        return {
            "id": f"resp_{request_body['model']}{self.id_suffix}",
            "object": "response",
            "created_at": 1,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "model": request_body["model"],
            "store": request_body.get("store", True),
            "status": "incomplete" if self.truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self.truncated else None,
            "output": output,
            "usage": usage | {"output_tokens_details": {"reasoning_tokens": 0}},
        }

    def _generate_responses_events(self, request_body):
        body = self._build_responses_body(request_body)
        initial_fields = body | {"status": "in_progress", "output": [], "usage": None}
        events = [("created", {"response": initial_fields})]
        for index, item in enumerate(body["output"]):
            location = {"output_index": index, "item_id": item["id"]}
            empty = {"function_call": {"arguments": ""}, "message": {"content": []}}
            added = item | empty.get(item["type"], {})
            events.append(("output_item.added", {"output_index": index, "item": added}))
            events += [
                (name, location | extra_fields)
                for name, extra_fields in self._generate_item_events(item)
            ]
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append((body["status"], {"response": body}))
        for number, (name, fields) in enumerate(events):
            yield {"type": f"response.{name}", "sequence_number": number, **fields}

    def _generate_item_events(self, item):
        if item["type"] == "function_call":
            yield from (
                ("function_call_arguments.delta", {"delta": h})
                for h in split_in_half(item["arguments"])
            )
        elif item["type"] == "message":
            part, location = item["content"][0], {"content_index": 0}
            yield "content_part.added", location | {"part": part | {"text": "", "logprobs": []}}
            for n, word in enumerate(self.words):
                tokens = part["logprobs"][n : n + 1]
                yield "output_text.delta", location | {"delta": word, "logprobs": tokens}
            yield "output_text.done", location | {"text": self.text, "logprobs": []}
            yield "content_part.done", location | {"part": part}


def _has_text(event):
    if isinstance(event, str):
        return False
    delta = event["choices"][0]["delta"] if event.get("choices") else event.get("delta")
    if isinstance(delta, dict):
        return bool(delta.get("content") or delta.get("text"))
    return event.get("type") == "response.output_text.delta"


_SERVER_ERROR = {"code": "server_error", "message": "the vendor broke"}
_ERRORS = {
    "chat": {"error": _SERVER_ERROR},
    "responses": {
        "type": "response.failed",
        "response": {"status": "failed", "error": _SERVER_ERROR},
    },
    "messages": {"type": "error", "error": {"type": "overloaded_error", **_SERVER_ERROR}},
}
