"""A fitted signal or a certificate, saved as JSON."""

from pathlib import Path
from typing import Any

import msgspec

from tierwise.core.errors import UsageError

FORMAT_VERSION = 1


class GateFile(msgspec.Struct, omit_defaults=True):
    format: int
    signal: dict[str, Any] | None = None
    certificate: dict[str, Any] | None = None
    preflight: dict[str, Any] | None = None  # served only as part of a certificate
    origin: dict[str, Any] | None = None  # the inputs from which the lab produced it


def read_gate_file(path: Path) -> GateFile:
    try:
        gate = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=GateFile)
    except OSError as error:
        raise UsageError(f"cannot read the gate file {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a gate file: {error}") from None
    if gate.format != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {gate.format}, and this version reads {FORMAT_VERSION}; "
            "upgrade tierwise"
        )
    return gate


def write_gate_file(path: Path, **content: dict[str, Any]) -> None:
    path.write_bytes(
        msgspec.json.format(msgspec.json.encode(GateFile(FORMAT_VERSION, **content))) + b"\n"
    )
