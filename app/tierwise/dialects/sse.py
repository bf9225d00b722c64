"""Server-sent events, split as bytes so that no character is truncated or read as a line break."""

from msgspec.json import encode

from tierwise.core.errors import InvalidResponseError

MAX_EVENT_BYTES = 16 * 2**20
KEEP_ALIVE = b": keep-alive\n\n"


def encode_event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def encode_named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def encode_typed_event(name: str, **fields: object) -> bytes:
    """Encode an event whose `type` is `name`. Line breaks in raw JSON are only whitespace."""
    return encode_named_event(name, encode({"type": name, **fields}).translate(None, b"\r\n"))


def _split_simple_events(chunk: bytes) -> list[bytes]:
    """Split a chunk that has only complete events of one `data` line. Others give no events."""
    if not (chunk.startswith(b"data: ") and chunk.endswith(b"\n\n")) or b"\r" in chunk:
        return []
    events = chunk[6:-2].split(b"\n\ndata: ")
    return [] if b"\n" in b"".join(events) else [*filter(None, map(bytes.strip, events))]


class EventSplitter:
    """Turns chunks of a stream into the data of each complete event."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._after_carriage_return = False

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        if not (self._partial_line or self._data) and (events := _split_simple_events(chunk)):
            return events
        lines = chunk.splitlines()
        partial_line = lines.pop() if lines and chunk[-1] not in b"\r\n" else b""
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._partial_line += partial_line

        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
                self._data_bytes += len(line)
            elif not line and self._data:
                # The data is JSON, where a space equals a line break and needs no framing.
                if data := b" ".join(self._data).strip():
                    events.append(data)
                self._data, self._data_bytes = [], 0
        if self._data_bytes + len(self._partial_line) > MAX_EVENT_BYTES:
            raise InvalidResponseError(f"a stream event is larger than {MAX_EVENT_BYTES} bytes")
        return events
