"""A persistent cache of paid responses, which also lets an interrupted run resume."""

import sqlite3
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tierwise.core.commands import Outcome
from tierwise.core.errors import UsageError

_decode_outcome = msgspec.json.Decoder(Outcome).decode


class OutcomeCache:
    def __init__(self, path: Path) -> None:
        try:
            path.touch(mode=0o600)
            self._connection = sqlite3.connect(path, isolation_level=None, timeout=30)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")
            self._connection.execute("CREATE TABLE IF NOT EXISTS calls (key PRIMARY KEY, outcome)")
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot use {path} as a cache: {error}") from None

    def read_outcome(self, key: str) -> Outcome | None:
        row = self._connection.execute("SELECT outcome FROM calls WHERE key = ?", [key]).fetchone()
        return _decode_outcome(row[0]) if row else None

    def write_outcome(self, key: str, outcome: Outcome) -> None:
        assert outcome.response
        encoded = msgspec.json.encode(
            replace(outcome, response=replace(outcome.response, body=None))
        )
        self._connection.execute("INSERT OR REPLACE INTO calls VALUES (?, ?)", [key, encoded])

    def close(self) -> None:
        self._connection.close()
