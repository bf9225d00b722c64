"""A gate file's provenance, which keeps its training tasks out of later evaluations."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tierwise.config.gate_file import read_gate_file, write_gate_file
from tierwise.core.errors import UsageError
from tierwise.lab.tasks import EvaluationTask


class GateProvenance(msgspec.Struct, frozen=True):
    domain: str = ""
    labels: str = ""  # `gold` or `reference`
    tiers: tuple[str, ...] = ()
    seen: str = ""  # space-separated fingerprints of the training tasks


def join_fingerprints(tasks: Sequence[EvaluationTask]) -> str:
    return " ".join(sorted({task.fingerprint for task in tasks}))


def read_provenance(path: Path) -> GateProvenance:
    try:
        return msgspec.convert(read_gate_file(path).origin or {}, GateProvenance)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a gate file: {error}") from None


def save_gate(path: Path, provenance: GateProvenance, **content: dict[str, Any]) -> None:
    if path.exists():
        try:
            read_gate_file(path)
        except UsageError:
            raise UsageError(f"{path} exists, and is no gate file; name another with -o") from None
    try:
        write_gate_file(path, origin=msgspec.to_builtins(provenance), **content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def find_gate_files(config: Path) -> list[Path]:
    """Return the gate files that the signals of a valid `config` reference."""
    return [
        config.parent / name for name in _iter_file_references(yaml.safe_load(config.read_bytes()))
    ]


def _iter_file_references(value: object) -> Iterator[str]:
    pairs = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else pairs:
        if str(key).lower() == "file" and isinstance(item, str):
            yield item
        yield from _iter_file_references(item)
