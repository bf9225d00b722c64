"""Joins the inputs and outputs of OpenAI's and Anthropic's batch APIs by `custom_id`."""

import sqlite3
from collections.abc import Iterator
from functools import cached_property

from msgspec.json import decode, encode

from tierwise.lab.logs.cells import decode_object, get_first_value
from tierwise.lab.logs.pairs import check_status, unwrap_response
from tierwise.lab.logs.records import JsonObject, LogEntry, SkipCause, SkippedRowError

_INPUT_FIELDS = frozenset({"body", "params"})
_OUTPUT_FIELDS = frozenset({"response", "result", "error"})
_JOIN_QUERY = """
    SELECT location, fields, is_input,
        (SELECT fields FROM batch WHERE custom_id = this.custom_id AND NOT is_input),
        (SELECT sum(is_input) > 1 OR sum(NOT is_input) > 1 FROM batch
            WHERE custom_id = this.custom_id)
    FROM batch AS this
    WHERE is_input OR NOT EXISTS (SELECT 1 FROM batch WHERE custom_id = this.custom_id AND is_input)
    ORDER BY rowid
"""


def is_batch_row(values: JsonObject) -> bool:
    if "custom_id" not in values or "request" in values:
        return False
    return not _INPUT_FIELDS.isdisjoint(values) or (
        "messages" not in values
        and "prompt" not in values
        and not _OUTPUT_FIELDS.isdisjoint(values)
    )


class BatchJoin:
    """Outputs come in any order, so rows are held in a temporary file until all are read."""

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect("")
        connection.execute("CREATE TABLE batch (custom_id, is_input, location, fields)")
        connection.execute("CREATE INDEX batch_id ON batch (custom_id, is_input)")
        return connection

    def add_row(self, location: str, values: JsonObject) -> None:
        is_input = not _INPUT_FIELDS.isdisjoint(values)
        row = str(values["custom_id"]), is_input, location, encode(values)
        self._connection.execute("INSERT INTO batch VALUES (?, ?, ?, ?)", row)

    def join_rows(self) -> Iterator[tuple[str, JsonObject]]:
        """Yield each input with its output, in input order, and each output with no input."""
        for location, fields, is_input, output, is_repeated in self._connection.execute(
            _JOIN_QUERY
        ):
            values = decode(fields)
            if is_input and output:
                values |= decode(output) | {"is_ambiguous": is_repeated}
            yield location, values

    def close(self) -> None:
        self._connection.close()


def extract_batch_row(values: JsonObject) -> LogEntry:
    """Extract a row of `BatchJoin.join_rows`."""
    custom_id = str(values["custom_id"])[:80]
    if _INPUT_FIELDS.isdisjoint(values):
        raise ValueError(f"no batch input has `custom_id` {custom_id!r}; pass the input file too")
    if values.get("is_ambiguous"):
        raise ValueError(f"`custom_id` {custom_id!r} is not unique; pass one batch at a time")
    check_status(values)
    result = decode_object(values.get("result"), "result")
    if result and result.get("type") != "succeeded":
        raise SkippedRowError(SkipCause.FAILED, f"its result is {str(result.get('type'))[:40]}")
    return LogEntry(
        decode_object(get_first_value(values, "body", "params"), "body"),
        result.get("message") or unwrap_response(values.get("response")),
        endpoint="/messages" if "params" in values else str(values.get("url") or ""),
        allows_prefill=True,
    )
