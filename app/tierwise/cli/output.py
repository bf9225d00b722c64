"""Output helpers that several commands share."""

lazy import msgspec


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())
