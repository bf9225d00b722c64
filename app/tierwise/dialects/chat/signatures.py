"""Signed reasoning in a chat: Gemini's on each tool call, and OpenRouter's `reasoning_details`."""

from typing import Any

from tierwise.dialects import provenance
from tierwise.dialects.chat import wire


class SignatureCollector:
    """Collects the signatures of one message, which is complete or streamed in fragments."""

    def __init__(self) -> None:
        self._details: list[dict[str, Any]] = []
        self._texts: list[tuple[str, list[str]]] = []
        self._calls: dict[str, Any] = {}

    def add_call(self, index: int, call: wire.ChatWireToolCall) -> None:
        if call.extra_content:
            self._calls[str(index)] = call.extra_content

    def add_details(self, message: wire.ChatWireMessage, is_fragment: bool) -> None:
        details = message.reasoning_details
        for detail in details if isinstance(details, list) else ():
            if not isinstance(detail, dict):
                continue
            name = "summary" if "summary" in detail else "text"
            is_continuation = is_fragment and "data" not in detail and self._details
            if not (
                is_continuation and _get_detail_key(self._details[-1]) == _get_detail_key(detail)
            ):
                self._details.append({})
                self._texts.append((name, []))
            self._details[-1] |= {key: value for key, value in detail.items() if value is not None}
            if isinstance(detail.get(name), str):
                self._texts[-1][1].append(detail[name])

    def encode_signature(self, issuer: str) -> str:
        if not (self._details or self._calls):
            return ""
        details = [
            detail | {name: "".join(texts)} if texts else detail
            for detail, (name, texts) in zip(self._details, self._texts, strict=True)
        ]
        return provenance.encode_signature(
            issuer, {"type": "reasoning", "details": details, "calls": self._calls}
        )


def _get_detail_key(detail: dict[str, Any]) -> tuple[object, object]:
    return detail.get("type"), detail.get("index")


def encode_message_signature(message: wire.ChatWireMessage, issuer: str) -> str:
    signatures = SignatureCollector()
    signatures.add_details(message, is_fragment=False)
    for index, call in enumerate(message.calls):
        signatures.add_call(index, call)
    return signatures.encode_signature(issuer) or (
        provenance.encode_signature(issuer) if message.reasoning_text else ""
    )


def restore_reasoning(message: dict[str, Any], signature: str, issuer: str) -> None:
    for reasoning in provenance.decode_signature(signature, issuer):
        message.pop("reasoning_content", None)
        if reasoning.get("details"):
            message["reasoning_details"] = reasoning["details"]
        call_signatures = reasoning.get("calls")
        for index, call in enumerate(message.get("tool_calls") or ()):
            if isinstance(call_signatures, dict) and str(index) in call_signatures:
                call["extra_content"] = call_signatures[str(index)]


def remove_reasoning(message: dict[str, Any]) -> None:
    for name in ("reasoning_content", "reasoning"):
        message.pop(name, None)
    remove_signatures(message)


def remove_signatures(message: dict[str, Any]) -> bool:
    """Remove the signed fields of a message or a delta, and return whether it had any."""
    removed = [call.pop("extra_content", None) for call in message.get("tool_calls") or ()]
    return any([message.pop("reasoning_details", None), *removed])
