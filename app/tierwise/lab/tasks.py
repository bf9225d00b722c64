"""Evaluation tasks: a request for every tier, with an optional gold response."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.request import Request, RequestExtension, encode_raw
from tierwise.dialects.chat import request as chat_request
from tierwise.dialects.registry import get_dialect
from tierwise.lab.logs import LogRecord, SkipCause
from tierwise.lab.logs.cells import check_cell, get_first_value
from tierwise.lab.logs.pairs import OUTPUT_COLUMNS
from tierwise.lab.logs.parameters import TASK_PARAMETERS, select_parameters
from tierwise.lab.logs.reader import ROW_ERRORS, LogReader, detect_format
from tierwise.lab.logs.records import SkippedRowError
from tierwise.lab.logs.requests import is_conversation

# Column names for each field, in order of precedence.
_COLUMN_ALIASES = {
    "id": ("id",),
    "prompt": ("prompt", "question", "input"),
    "system": ("system",),
    "gold": ("gold", "answer", "expected", "expected_output", "expectedoutput"),
    "group": ("group",),
    "document": ("document", "context_id"),
    "tests": ("tests",),
}
_CHAT_FIELDS = ("messages", "tools", "tool_choice", "response_format")
# These fields affect a response's delivery or storage, not its content.
_DELIVERY_FIELDS = frozenset(
    {"model", "stream", "stream_options", "n", "store", "metadata", "logprobs", "top_logprobs"}
    | {"background", "include", "truncation"}
)


class EvaluationTask(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    prompt: str = ""
    system: str | None = None
    gold: str | None = None
    group: str | None = None
    document: str | None = None  # tasks about one document stay on one side of a split
    tests: str | None = None
    chat: dict[str, Any] | None = None  # Chat Completions fields; `messages` replaces the prompt

    def to_chat_fields(self) -> dict[str, Any]:
        messages = [{"role": "user", "content": self.prompt}]
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system})
        return {"messages": messages, **(self.chat or {})}

    def to_request(self) -> Request:
        fields = {name: encode_raw(value) for name, value in self.to_chat_fields().items()}
        extension = RequestExtension(self.tests, self.group)
        if self.chat is None:
            return Request(fields, extension=extension)
        return chat_request.parse_request(fields | {"model": encode_raw("")}, extension, {})

    @property
    def fingerprint(self) -> str:
        """A content hash that does not depend on the task's id."""
        return compute_digest(self.document or self.to_chat_fields())[:12]


class LoadedRows[T: EvaluationTask](NamedTuple):
    rows: list[T]
    parse_errors: list[str]  # one for each excluded row


def compute_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:24]


def iterate_tasks(reader: LogReader) -> Iterator[EvaluationTask]:
    """Yield each distinct task in files of tasks or logs. `reader` counts the other rows."""
    hashes_by_id: dict[int, int] = {}
    for location, values in reader.read_rows():
        try:
            task = _parse_task(reader, location, values)
            task_hash = hash(msgspec.json.encode(task, order="deterministic"))
            if (first_hash := hashes_by_id.get(hash(task.id))) == task_hash:
                raise SkippedRowError(SkipCause.DUPLICATE, "it repeats an earlier task")
            if first_hash is not None:
                raise ValueError(f"another task above has the id {task.id!r}")
        except ROW_ERRORS as error:
            reader.skip_row(location, error)
        else:
            hashes_by_id[hash(task.id)] = task_hash
            yield task
    if not hashes_by_id:
        raise reader.build_empty_error()


def read_tasks(path: Path) -> LoadedRows[EvaluationTask]:
    reader = LogReader([path])
    return LoadedRows(normalize_group_names(list(iterate_tasks(reader))), reader.format_warnings())


def _parse_task(reader: LogReader, location: str, values: dict[str, Any]) -> EvaluationTask:
    if extract_entry := detect_format(values):
        # A logger's ids are not those of tasks, and would differ between exports of one log.
        return _convert_record(
            reader.parse_row(location, values, extract_entry), values | {"id": None}
        )
    if _is_request_body(values):
        record = reader.parse_row(location, values, None)
        # The final turn of a fine-tuning example is a gold answer; a logged response is not.
        is_example = values.keys().isdisjoint(OUTPUT_COLUMNS)
        if is_example and record.response and not record.response.tool_calls:
            gold = get_first_value(values, *_COLUMN_ALIASES["gold"])
            values = values | {"gold": record.response.text if gold is None else gold}
        return _convert_record(record, values)
    parameters = select_parameters(values, TASK_PARAMETERS - {"model", "system", "instructions"})
    if limit := parameters.pop("max_output_tokens", None):
        parameters["max_tokens"] = limit
    parameters.pop("tierwise", None)
    task = _build_task(values | parameters, parameters)
    if not task.prompt.strip() and "messages" not in (task.chat or {}):
        raise ValueError("it has no `prompt`")
    task.to_request()
    return task


def _is_request_body(values: dict[str, Any]) -> bool:
    if values.get("chat"):
        return False
    if "model" in values and "input" in values and ("instructions" in values or "tools" in values):
        return True
    prompt = get_first_value(values, *_COLUMN_ALIASES["prompt"])
    return bool(values.get("messages")) or is_conversation(prompt)


def _convert_record(record: LogRecord, values: dict[str, Any]) -> EvaluationTask:
    request = record.request
    columns = {"group": request.extension.group, "tests": request.extension.tests}
    for field in ("id", "gold", "group", "document", "tests"):
        columns |= {name: values[name] for name in _COLUMN_ALIASES[field] if name in values}
    return _build_task(columns, extract_chat_fields(_check_replayable(request)))


def _check_replayable(request: Request) -> Request:
    """Return `request` without its delivery fields, if Chat Completions can express it."""
    if request.constraints.features:
        fields = {k: v for k, v in request.fields.items() if k not in _DELIVERY_FIELDS - {"model"}}
        request = get_dialect(request.dialect).build_request(fields, request.extension, {})
    if features := request.constraints.effect or ", ".join(request.constraints.features):
        raise SkippedRowError(SkipCause.NOT_REPLAYABLE, f"`eval` cannot send {features}")
    return request


def extract_chat_fields(request: Request) -> dict[str, Any]:
    names = (name for name in request.chat_fields if name not in _DELIVERY_FIELDS)
    return {name: request.decode_field(name) for name in names}


def _build_task(values: dict[str, Any], chat: dict[str, Any]) -> EvaluationTask:
    if chat:
        stored_chat = msgspec.convert(values.get("chat") or {}, dict[str, Any])
        values = values | {"chat": stored_chat | chat}
    fields = parse_task_fields(values)
    for name, value in fields.items():
        check_cell(name, value)
    return EvaluationTask(**fields)


def get_group_spellings(counts: Counter[str]) -> dict[str, str]:
    """Merge groups that differ only in case or whitespace, under the commonest spelling."""
    canonical_names: dict[str, str] = {}
    return {
        group: canonical_names.setdefault(group.strip().casefold(), group.strip())
        for group, _ in counts.most_common()
    }


def rename_group[T: EvaluationTask](task: T, spellings: Mapping[str, str]) -> T:
    group = task.group and spellings[task.group]
    return task if group == task.group else replace(task, group=group)


def normalize_group_names[T: EvaluationTask](rows: Sequence[T]) -> list[T]:
    spellings = get_group_spellings(Counter(row.group for row in rows if row.group))
    return [rename_group(row, spellings) for row in rows]


def parse_task_fields(values: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, columns in _COLUMN_ALIASES.items():
        for column in columns:
            if (value := values.get(column)) is not None and value != "":
                fields[field] = value if isinstance(value, str) else _encode_json(value)
                break
    chat = msgspec.convert(values["chat"], dict[str, Any]) if values.get("chat") else {}
    if chat := chat | {name: values[name] for name in _CHAT_FIELDS if values.get(name)}:
        fields["chat"] = chat
    if "id" not in fields:
        fields["id"] = compute_digest(fields)[:16]
    return fields


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
