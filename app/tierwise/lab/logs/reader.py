"""Streams the rows of log files, detects each row's format, and counts the rows it skips."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from tierwise.core.errors import InvalidResponseError, RequestError, UsageError
from tierwise.core.files.table_files import (
    InvalidRow,
    format_location,
    normalize_column_name,
    read_table,
)
from tierwise.lab.logs import batches, langfuse, litellm, pairs
from tierwise.lab.logs.cells import check_cell, parse_timestamp
from tierwise.lab.logs.entries import parse_entry
from tierwise.lab.logs.records import JsonObject, LogEntry, LogRecord, SkipCause, SkippedRowError
from tierwise.lab.logs.requests import get_objects
from tierwise.lab.logs.responses import get_creation_time

type EntryExtractor = Callable[[JsonObject], LogEntry]

ROW_ERRORS = (ValueError, RequestError, InvalidResponseError, RecursionError)
_MAX_INVALID_EXAMPLES = 12  # any other cause has one
_TEXT_COLUMNS = frozenset((*pairs.PROMPT_COLUMNS, *pairs.OUTPUT_COLUMNS, "system"))
_HEADER_COLUMNS = "|".join(
    ("prompt", *pairs.PROMPT_COLUMNS, *pairs.REQUEST_COLUMNS, "proxy_server_request", "custom_id")
)
_LOG_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log")
_FORMATS: tuple[tuple[Callable[[JsonObject], bool], EntryExtractor], ...] = (
    (batches.is_batch_row, batches.extract_batch_row),
    (litellm.is_litellm_row, litellm.extract_litellm_row),
    (pairs.is_pair, pairs.extract_pair),
    (langfuse.is_langfuse_row, langfuse.extract_langfuse_row),
)


def detect_format(values: JsonObject) -> EntryExtractor | None:
    """Return None for a row whose columns are the request's own fields."""
    for matches_row, extract_entry in _FORMATS:
        if matches_row(values):
            return extract_entry
    return None


class LogReader:
    """Reads files, and directories of files, in constant memory. Each pass resets the counts."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.skipped_counts: Counter[SkipCause] = Counter()
        self._examples: list[str] = []
        self._invalid_time_count, self._invalid_time_example = 0, ""

    def read_records(self) -> Iterator[LogRecord]:
        """Yield every usable call. Raises UsageError if there is none, or a file is unreadable."""
        is_empty = True
        for location, values in self.read_rows():
            try:
                record = self.parse_row(location, values, detect_format(values))
            except ROW_ERRORS as error:
                self.skip_row(location, error)
            else:
                is_empty = False
                yield record
        if is_empty:
            raise self.build_empty_error()

    def read_rows(self) -> Iterator[tuple[str, JsonObject]]:
        """Yield the location and the fields of each row. Batch rows come last, joined."""
        self._reset_counts()
        with closing(batches.BatchJoin()) as batch_join:
            for path in _list_files(self._paths):
                for row in read_table(path, [_HEADER_COLUMNS]):
                    location = format_location(path, row)
                    if isinstance(row, InvalidRow):
                        self.skip_row(location, ValueError(row.reason))
                        continue
                    for item_location, values in _expand_page(location, row.values):
                        if batches.is_batch_row(values):
                            batch_join.add_row(item_location, values)
                        else:
                            yield item_location, values
            yield from batch_join.join_rows()

    def parse_row(
        self, location: str, values: JsonObject, extract_entry: EntryExtractor | None
    ) -> LogRecord:
        """Raises one of ROW_ERRORS."""
        for name in _TEXT_COLUMNS.intersection(values):
            check_cell(name, values[name])
        entry = (extract_entry or pairs.extract_bare_request)(values)
        request, response = parse_entry(entry)
        for time in filter(None, (entry.time, get_creation_time(entry.response))):
            try:
                return LogRecord(location, request, response, parse_timestamp(time))
            except ValueError:
                continue
        if entry.time:
            self._invalid_time_count += 1
            example = f"{location}: {str(entry.time)[:40]!r}"
            self._invalid_time_example = self._invalid_time_example or example
        return LogRecord(location, request, response, None)

    def skip_row(self, location: str, error: Exception) -> None:
        cause = error.cause if isinstance(error, SkippedRowError) else SkipCause.INVALID
        self.skipped_counts[cause] += 1
        if self.skipped_counts[cause] <= (
            _MAX_INVALID_EXAMPLES if cause is SkipCause.INVALID else 1
        ):
            self._examples.append(f"{location}: {error}")

    def format_warnings(self) -> list[str]:
        """Return the number of skipped rows by cause, then the first rows of each cause."""
        warnings = []
        if total := self.skipped_counts.total():
            counts = "; ".join(f"{cause}: {n:,}" for cause, n in self.skipped_counts.most_common())
            warnings += [f"skipped {total:,} row{'s' * (total > 1)} ({counts})", *self._examples]
        if self._invalid_time_count:
            warnings.append(
                f"{self._invalid_time_example} is not an ISO 8601 or Unix time; "
                f"rows read without their time: {self._invalid_time_count:,}"
            )
        return warnings

    def build_empty_error(self) -> UsageError:
        names = ", ".join(map(str, self._paths))
        return UsageError("\n".join([f"{names} has no usable row", *self.format_warnings()]))


def _list_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for file in sorted(path.rglob("[!.]*")):
            if file.is_file() and file.name.lower().removesuffix(".gz").endswith(_LOG_SUFFIXES):
                yield file


def _expand_page(location: str, values: JsonObject) -> list[tuple[str, JsonObject]]:
    """The list endpoints of Langfuse and LiteLLM, and a Langfuse trace, nest their rows."""
    items = get_objects(values.get("observations"))
    if not items and values.keys().isdisjoint((*pairs.PROMPT_COLUMNS, *pairs.REQUEST_COLUMNS)):
        items = get_objects(values.get("data"))
    return [
        (f"{location} (item {number})", {normalize_column_name(k): v for k, v in item.items()})
        for number, item in enumerate(items, 1)
    ] or [(location, values)]
