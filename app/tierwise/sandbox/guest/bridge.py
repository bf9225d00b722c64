"""Calls between the tests' process and the draft's, in both directions."""

import io
import json
import operator
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, NoReturn

from .values import ValueMarshaller
from .verdicts import EXITED, MAX_OUTPUT_SIZE, OUTPUT_LIMIT_EXCEEDED, GuestResult

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "getattr": getattr,
    "setattr": setattr,
    "instancecheck": lambda value_type, value: isinstance(value, value_type),
    **{f.__name__: f for f in (len, iter, next, reversed, bool, str, repr, hash, int, float, abs)},
    **{
        name: getattr(operator, name)
        for name in ("getitem", "setitem", "delitem", "contains", "neg", "mul", "truediv")
    },
}
# These would show the draft an expected value and let it return "equal" or "no difference", so
# they work only between two of its own objects.
_REMOTE_PAIR_OPERATIONS = {
    name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge", "add", "sub")
}


class RemoteObject:
    """A proxy for an object in the other process."""

    _bridge: RpcBridge
    _object_id: int

    def __init__(self, bridge: RpcBridge, object_id: int) -> None:
        vars(self).update(_bridge=bridge, _object_id=object_id)


def _create_proxy_method(name: str) -> Callable[..., Any]:
    def call_method(self: RemoteObject, /, *arguments: Any, **keywords: Any) -> Any:
        if name in _REMOTE_PAIR_OPERATIONS and type(arguments[0]) is not RemoteObject:
            return NotImplemented
        return self._bridge.call_remote(name, self, *arguments, **keywords)

    return call_method


for _name in (*_OPERATIONS, *_REMOTE_PAIR_OPERATIONS):
    setattr(RemoteObject, f"__{_name}__", _create_proxy_method(_name))


class CapturedOutput(io.StringIO):
    """Replaces standard output, and terminates the run above `MAX_OUTPUT_SIZE`."""

    def __init__(self, terminate: Callable[[GuestResult], NoReturn]) -> None:
        super().__init__()
        self._terminate = terminate
        self._character_count = 0

    def write(self, text: str) -> int:
        self._character_count += len(text)
        if self._character_count > MAX_OUTPUT_SIZE:
            self._terminate(OUTPUT_LIMIT_EXCEEDED)
        return super().write(text)

    def drain_buffer(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text


class RpcBridge:
    """One RPC endpoint. `operations` extends the set that the peer may call."""

    def __init__(
        self,
        pipes: tuple[BinaryIO, BinaryIO],
        operations: dict[str, Callable[..., Any]],
        terminate: Callable[[GuestResult], NoReturn],
        drain_output: Callable[[], str] = str,
    ) -> None:
        self._input, self._output = pipes
        self._operations = _OPERATIONS | _REMOTE_PAIR_OPERATIONS | operations
        self._terminate = terminate
        self._drain_output = drain_output
        self._local_objects: dict[int, object] = {}
        self._remote_objects: dict[int, object] = {}

    def call_remote(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        marshaller = ValueMarshaller(self)
        self.send_message(["request", operation, marshaller.pack_contents([keywords, *arguments])])
        sent_containers = list(marshaller.containers)
        response = self.serve_requests()
        try:
            _, changes, raised, packed, output = response
            for container, contents in zip(sent_containers, changes, strict=True):
                marshaller.fill_container(container, contents)
            value = marshaller.unpack_value(packed)
            sys.stdout.write(output)
            if not raised:
                return value
            value_type, *details = value
            error = _require_exception_class(value_type).__new__(value_type, *details)
        except Exception:
            self._terminate(("failed", "the code gave a value that cannot be read"))
        raise error

    def serve_requests(self) -> Any:
        """Handle the peer's requests until it sends a response, and return that."""
        while True:
            try:
                message = json.loads(self._input.readline())
                if message == ["output_limit"]:
                    self._terminate(OUTPUT_LIMIT_EXCEEDED)
                if message[0] != "request":
                    return message
                self._handle_request(*message[1:])
            except Exception:
                # If this raised, a test that expects an exception would pass on a draft's exit.
                self._terminate(EXITED)

    def send_message(self, message: list[Any]) -> None:
        try:
            self._output.write(json.dumps(message).encode() + b"\n")
            self._output.flush()
        except OSError:
            self._terminate(EXITED)

    def _handle_request(self, operation: str, packed: list[Any]) -> None:
        marshaller = ValueMarshaller(self)
        keywords, *arguments = map(marshaller.unpack_value, packed)
        received_containers = list(marshaller.containers)
        try:
            raised, value = False, self._operations[operation](*arguments, **keywords)
        except Exception as error:
            raised, value = True, [type(error), *error.args]
        changes = [marshaller.pack_contents(container) for container in received_containers]
        self.send_message(
            ["response", changes, raised, marshaller.pack_value(value), self._drain_output()]
        )

    def create_reference(self, value: object) -> list[Any]:
        if isinstance(value, RemoteObject):
            return ["receiver", value._object_id]
        for object_id, proxy_class in (
            self._remote_objects.items() if isinstance(value, type) else ()
        ):
            if proxy_class is value:
                return ["receiver", object_id]
        self._local_objects[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return ["error", id(value), value.__name__, ValueMarshaller(self).pack_value(base)]
        return ["sender", id(value)]

    def resolve_reference(self, reference: list[Any]) -> object:
        owner, object_id, *rest = reference
        if owner == "receiver":
            return self._local_objects[object_id]
        if object_id not in self._remote_objects:
            self._remote_objects[object_id] = (
                self._create_exception_proxy(*rest) if rest else RemoteObject(self, object_id)
            )
        return self._remote_objects[object_id]

    def _create_exception_proxy(self, name: str, packed_base: Any) -> type:
        """`except` needs a real class, so a remote exception class gets an empty local one."""
        return type(
            name, (_require_exception_class(ValueMarshaller(self).unpack_value(packed_base)),), {}
        )


def _require_exception_class(value_type: Any) -> type[Exception]:
    if isinstance(value_type, type) and issubclass(value_type, Exception):
        return value_type
    raise TypeError("not an error class")
