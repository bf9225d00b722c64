"""Encodes the sequence-numbered events of a Responses stream, item by item."""

from msgspec import Raw
from msgspec.json import encode

from tierwise.dialects import sse
from tierwise.dialects.conversion import JsonObject

# For each streamed item or part type: the prefix of its event names, and its field.
_STREAMED_PARTS = {
    "output_text": ("response.output_text", "text"),
    "refusal": ("response.refusal", "refusal"),
    "summary_text": ("response.reasoning_summary_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
# For each item with parts: its field, the prefix of their event names, and their index field.
_MULTIPART_ITEMS = {
    "message": ("content", "response.content_part", "content_index"),
    "reasoning": ("summary", "response.reasoning_summary_part", "summary_index"),
}
_PLACEHOLDERS = {"delta": Raw(b"\0b"), "sequence_number": Raw(b"\0d")}


class ResponsesEventEncoder:
    def __init__(self) -> None:
        self.sequence = 0
        self._index = -1
        self._template = b""

    def encode_start(self, response: JsonObject) -> bytes:
        initial_fields = {"status": "in_progress", "usage": None, "incomplete_details": None}
        initial_response = Raw(encode({**response, **initial_fields, "output": []}))
        created = self._encode_event("response.created", response=initial_response)
        return created + self._encode_event("response.in_progress", response=initial_response)

    def encode_end(self, response: JsonObject) -> bytes:
        return self._encode_event(
            f"response.{response.get('status') or 'completed'}", response=response
        )

    def encode_item(self, item: JsonObject) -> bytes:
        """Encode all events of the complete `item`."""
        output = [self.open_item(item)]
        for index, part in enumerate(get_parts(item)):
            output.append(self.open_part(item, part, index))
            if part["type"] in _STREAMED_PARTS:
                output.append(self.encode_delta(part.get(_STREAMED_PARTS[part["type"]][1], "")))
            output.append(self.close_part(item, part, index))
        return b"".join([*output, self.close_item(item)])

    def open_item(self, item: JsonObject) -> bytes:
        self._index += 1
        empty_item = (
            item | {_MULTIPART_ITEMS[item["type"]][0]: []}
            if item["type"] in _MULTIPART_ITEMS
            else _clear_streamed_field(item)
        )
        if "status" in item:
            empty_item = empty_item | {"status": "in_progress"}
        return self._encode_event(
            "response.output_item.added", output_index=self._index, item=empty_item
        )

    def open_part(self, item: JsonObject, part: JsonObject, index: int) -> bytes:
        location = self._get_location(item, index)
        if part["type"] in _STREAMED_PARTS:
            name = f"{_STREAMED_PARTS[part['type']][0]}.delta"
            template = sse.encode_typed_event(
                name, **location, **_build_logprobs_field(part, []), **_PLACEHOLDERS
            )
            # Encoded JSON has no zero byte, so one can mark the placeholders while `%` is escaped.
            self._template = template.replace(b"%", b"%%").replace(b"\0", b"%")
        if part is item:
            return b""
        return self._encode_event(
            f"{_MULTIPART_ITEMS[item['type']][1]}.added",
            **location,
            part=_clear_streamed_field(part),
        )

    def encode_delta(self, text: str) -> bytes:
        self.sequence += 1
        return self._template % (encode(text), self.sequence - 1)

    def close_part(self, item: JsonObject, part: JsonObject, index: int) -> bytes:
        location, done_event = self._get_location(item, index), b""
        if part["type"] in _STREAMED_PARTS:
            prefix, name = _STREAMED_PARTS[part["type"]]
            final_fields = {name: part.get(name, "")} | _build_logprobs_field(
                part, part.get("logprobs") or []
            )
            done_event = self._encode_event(f"{prefix}.done", **location, **final_fields)
        if part is item:
            return done_event
        return done_event + self._encode_event(
            f"{_MULTIPART_ITEMS[item['type']][1]}.done", **location, part=part
        )

    def close_item(self, item: JsonObject) -> bytes:
        return self._encode_event("response.output_item.done", output_index=self._index, item=item)

    def _get_location(self, item: JsonObject, index: int) -> JsonObject:
        location = {"item_id": item.get("id"), "output_index": self._index}
        return (
            location | {_MULTIPART_ITEMS[item["type"]][2]: index}
            if item["type"] in _MULTIPART_ITEMS
            else location
        )

    def _encode_event(self, name: str, /, **fields: object) -> bytes:
        self.sequence += 1
        return sse.encode_typed_event(name, **fields, sequence_number=self.sequence - 1)


def get_parts(item: JsonObject) -> list[JsonObject]:
    """Return the parts of `item`, or the item itself if it has none."""
    return (
        (item.get(_MULTIPART_ITEMS[item["type"]][0]) or [])
        if item["type"] in _MULTIPART_ITEMS
        else [item]
    )


def _clear_streamed_field(part: JsonObject) -> JsonObject:
    return (
        part | {_STREAMED_PARTS[part["type"]][1]: ""} if part["type"] in _STREAMED_PARTS else part
    )


def _build_logprobs_field(part: JsonObject, logprobs: object) -> JsonObject:
    return {"logprobs": logprobs} if part["type"] == "output_text" else {}
