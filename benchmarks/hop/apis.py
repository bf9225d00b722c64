"""Request fields and response parsers for each client API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw, Struct

from benchmarks.hop import BenchmarkError
from benchmarks.hop.workloads import Workload


@dataclass(frozen=True)
class ClientApi:
    path: str
    build_fields: Callable[[str, Workload], dict[str, Any]]
    parse_body: Callable[[bytes], str]
    parse_stream: Callable[[list[bytes]], str]

    def extract_text(self, body: bytes, stream: bool) -> str:
        try:
            if stream:
                lines = body.splitlines()
                return self.parse_stream([x[5:].strip() for x in lines if x.startswith(b"data:")])
            return self.parse_body(body)
        except (msgspec.DecodeError, LookupError) as error:
            raise BenchmarkError(f"invalid response ({error}): {body[-200:]!r}") from None


def _check_terminator(actual: object, expected: object) -> None:
    if actual != expected:
        raise BenchmarkError(f"the response ended with {actual!r:.200}, not {expected!r}")


class _Content(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Content | None = None
    delta: _Content | None = None
    finish_reason: str | None = None


class _Completion(Struct):
    choices: list[_Choice]


class _Event(Struct):
    type: str
    delta: Raw = Raw(b"null")


_decode_completion = msgspec.json.Decoder(_Completion).decode
_decode_event = msgspec.json.Decoder(_Event).decode


def _build_chat_fields(prompt: str, workload: Workload) -> dict[str, Any]:
    logprobs = {"logprobs": True} if workload.logprobs else {}
    return {"messages": [{"role": "user", "content": prompt}], **logprobs}


def _parse_chat_text(completions: list[bytes]) -> str:
    choices = [choice for data in completions for choice in _decode_completion(data).choices]
    _check_terminator(
        [choice.finish_reason for choice in choices if choice.finish_reason], ["stop"]
    )
    parts = (choice.message or choice.delta for choice in choices)
    return "".join(part.content for part in parts if part and part.content)


def _parse_chat_stream(events: list[bytes]) -> str:
    _check_terminator(events[-1], b"[DONE]")
    return _parse_chat_text(events[:-1])


def _extract_deltas(data: list[bytes], event_type: str, final_type: str) -> list[Any]:
    events = [_decode_event(event) for event in data]
    _check_terminator(events[-1].type, final_type)
    return [msgspec.json.decode(event.delta) for event in events if event.type == event_type]


def _parse_response_text(body: bytes) -> str:
    response = msgspec.json.decode(body)
    _check_terminator(response["status"], "completed")
    return "".join(part["text"] for item in response["output"] for part in item["content"])


def _parse_response_stream(events: list[bytes]) -> str:
    return "".join(_extract_deltas(events, "response.output_text.delta", "response.completed"))


def _build_message_fields(prompt: str, workload: Workload) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 2 * workload.tokens}


def _parse_message_text(body: bytes) -> str:
    message = msgspec.json.decode(body)
    _check_terminator(message["stop_reason"], "end_turn")
    return "".join(block["text"] for block in message["content"])


def _parse_message_stream(events: list[bytes]) -> str:
    return "".join(
        d["text"] for d in _extract_deltas(events, "content_block_delta", "message_stop")
    )


APIS = {
    "chat": ClientApi(
        "/v1/chat/completions",
        _build_chat_fields,
        lambda b: _parse_chat_text([b]),
        _parse_chat_stream,
    ),
    "responses": ClientApi(
        "/v1/responses", lambda p, _: {"input": p}, _parse_response_text, _parse_response_stream
    ),
    "messages": ClientApi(
        "/v1/messages", _build_message_fields, _parse_message_text, _parse_message_stream
    ),
}
