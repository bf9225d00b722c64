"""Marshals values between the draft and the tests.

Data is copied and rebuilt from a fixed list of types, so what the tests compare has Python's own
equality. Any other object is passed by reference.
"""

import builtins
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from importlib import import_module
from types import NoneType
from typing import Any, Protocol

_MUTABLE_TYPES: dict[str, Callable[[], Any]] = {
    "builtins.list": list,
    "builtins.set": set,
    "builtins.dict": dict,
    "builtins.bytearray": bytearray,
    "collections.deque": deque,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": dict,
}
# The constructor arguments of each type.
_IMMUTABLE_TYPES: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.int": lambda v: [hex(v), 16],  # Python limits the length of decimal integers
    "builtins.tuple": lambda v: [list(v)],
    "builtins.frozenset": lambda v: [list(v)],
    "builtins.bytes": lambda v: [v.decode("latin-1"), "latin-1"],
    "builtins.complex": lambda v: [v.real, v.imag],
    "builtins.range": lambda v: [v.start, v.stop, v.step],
    "builtins.slice": lambda v: [v.start, v.stop, v.step],
    "decimal.Decimal": lambda v: [str(v)],
    "fractions.Fraction": lambda v: [v.numerator, v.denominator],
    "datetime.date": lambda v: [v.year, v.month, v.day],
    "datetime.time": lambda v: [v.hour, v.minute, v.second, v.microsecond, v.tzinfo],
    "datetime.datetime": lambda v: [*v.timetuple()[:6], v.microsecond, v.tzinfo],
    "datetime.timedelta": lambda v: [v.days, v.seconds, v.microseconds],
    "datetime.timezone": lambda v: [v.utcoffset(None)],
}
_BUILTIN_TYPES = {
    value_type.__name__: value_type
    for value_type in vars(builtins).values()
    if value_type in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)
    or (isinstance(value_type, type) and issubclass(value_type, Exception))
}


class ReferenceTable(Protocol):
    def create_reference(self, value: object) -> list[Any]: ...
    def resolve_reference(self, reference: list[Any]) -> object: ...


class ValueMarshaller:
    """Copies the values of one call and its response.

    Both sides number containers in traversal order. That preserves identity and cycles, and
    lets the callee's mutation of an argument be applied to the caller's object.
    """

    def __init__(self, references: ReferenceTable) -> None:
        self._references = references
        self._container_indices: dict[int, int] = {}
        self.containers: list[Any] = []

    def pack_value(self, value: Any) -> Any:
        value_type = type(value)
        if value_type in (NoneType, bool, float, str) or (
            value_type is int and value.bit_length() < 64
        ):
            return value
        name = f"{value_type.__module__}.{value_type.__name__}"
        if id(value) in self._container_indices:
            return ["again", self._container_indices[id(value)]]
        if name in _MUTABLE_TYPES:
            self._register_container(value)
            return [name, self.pack_contents(value)]
        if name in _IMMUTABLE_TYPES:
            return [name, self.pack_contents(_IMMUTABLE_TYPES[name](value))]
        if isinstance(value, tuple) and (fields := getattr(value_type, "_fields", None)):
            return ["record", self.pack_contents([value_type.__name__, fields, *value])]
        if value_type is type and value in _BUILTIN_TYPES.values():
            return ["type", value.__name__]
        return ["reference", self._references.create_reference(value)]

    def pack_contents(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [self.pack_value(part) for pair in container.items() for part in pair]
        return [self.pack_value(item) for item in container]

    def unpack_value(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        name, body = packed
        if name in _MUTABLE_TYPES:
            container = _MUTABLE_TYPES[name]()
            self._register_container(container)
            self.fill_container(container, body)
            return container
        if name in _IMMUTABLE_TYPES:
            module, value_type = name.split(".")
            return getattr(import_module(module), value_type)(*map(self.unpack_value, body))
        if name == "record":
            value_type, fields, *items = map(self.unpack_value, body)
            return namedtuple(value_type, fields, rename=True)(*items)
        if name == "again":
            return self.containers[body]
        return _BUILTIN_TYPES[body] if name == "type" else self._references.resolve_reference(body)

    def fill_container(self, container: Any, contents: list[Any]) -> None:
        items = [self.unpack_value(item) for item in contents]
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(items[::2], items[1::2], strict=True)))
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    def _register_container(self, container: object) -> None:
        self._container_indices[id(container)] = len(self.containers)
        self.containers.append(container)
