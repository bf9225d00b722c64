import copy
import csv
import json
import random
import tracemalloc

import pytest

from tests.lab import log_samples as samples
from tests.lab.log_samples import CALLS, MODEL, PARAMETERS, TIME, build_messages, write_log
from tierwise.core.errors import UsageError
from tierwise.core.response import Usage
from tierwise.lab.logs import LogReader, SkipCause
from tierwise.lab.tasks import read_tasks

EXPECTED_CHATS = [{"messages": build_messages(question), **PARAMETERS} for question, _ in CALLS]
EXPECTED_RECORDS = [
    (MODEL, [samples.SYSTEM, question], 0.2, 50, text, MODEL, Usage(12, 3), TIME)
    for question, text in CALLS
]
PAIR = samples.build_chat_pair("Hi", "Hello")
OBSERVATION = samples.build_langfuse_observation("Hi", "Hello")
SPEND_LOG = samples.build_litellm_spend_log("Hi", "Hello")
USER_MESSAGE = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def summarize_records(*paths):
    reader = LogReader(paths)
    summaries = [
        (
            record.request.model,
            [message.text for message in record.request.messages],
            record.request.decode_field("temperature"),
            record.request.max_tokens,
            record.response.text,
            record.response.model,
            record.response.usage,
            record.timestamp,
        )
        for record in reader.read_records()
    ]
    assert reader.format_warnings() == []
    return summaries


@pytest.fixture
def read_record(tmp_path):
    def parse_row(row):
        (record,) = LogReader([write_log(tmp_path / "log.jsonl", [row])]).read_records()
        return record

    return parse_row


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("build_row", samples.ROW_BUILDERS)
def test_formats_yield_equal_records_and_tasks(tmp_path, build_row, suffix):
    path = write_log(tmp_path / f"log.{suffix}", [build_row(*call) for call in CALLS])
    assert summarize_records(path) == EXPECTED_RECORDS
    assert [(t.chat, t.gold) for t in read_tasks(path).rows] == [(c, None) for c in EXPECTED_CHATS]


@pytest.mark.parametrize("encode_cell", [json.dumps, str], ids=["json", "python"])
def test_csv_cells_may_be_json_or_python_literals(tmp_path, encode_cell):
    rows = [samples.build_langfuse_observation(*call) for call in CALLS]
    with (path := tmp_path / "log.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(encode_cell, row.values()) for row in rows)])
    assert summarize_records(path) == EXPECTED_RECORDS


def test_api_page_is_expanded(tmp_path):
    page = {"data": [samples.build_langfuse_observation(*call) for call in CALLS], "meta": {}}
    assert summarize_records(write_log(tmp_path / "page.json", page)) == EXPECTED_RECORDS


def test_batch_files_are_joined_in_any_order(tmp_path):
    inputs, outputs = samples.build_batch_rows()
    paths = write_log(tmp_path / "in.jsonl", inputs), write_log(tmp_path / "out.jsonl", outputs)
    for arguments in (paths, paths[::-1], [tmp_path]):
        assert summarize_records(*arguments) == EXPECTED_RECORDS
    assert [record.response for record in LogReader(paths[:1]).read_records()] == [None, None]
    with pytest.raises(UsageError, match="pass the input file too"):
        summarize_records(paths[1])
    with pytest.raises(UsageError, match="'request-0' is not unique"):
        summarize_records(*paths, paths[0])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_final_assistant_turn_is_response_and_gold(tmp_path, suffix):
    rows = [
        {"messages": [*build_messages(q), {"role": "assistant", "content": text, "weight": 1}]}
        | PARAMETERS
        for q, text in CALLS
    ]
    path = write_log(tmp_path / f"examples.{suffix}", rows)
    assert [row[1:5] for row in summarize_records(path)] == [row[1:5] for row in EXPECTED_RECORDS]
    tasks = read_tasks(path).rows
    assert [task.chat for task in tasks] == EXPECTED_CHATS
    assert [task.gold for task in tasks] == [text for _, text in CALLS]


@pytest.mark.parametrize(("final_text", "message_count"), [("Hello", 1), ("Greeting:", 2)])
def test_final_turn_is_kept_only_as_prefill(read_record, final_text, message_count):
    messages = [USER_MESSAGE, {"role": "assistant", "content": final_text}]
    record = read_record(PAIR | {"request": {"messages": messages}})
    assert (len(record.request.messages), record.response.text) == (message_count, "Hello")


def test_preference_example_uses_preferred_output(read_record):
    outputs = {
        f"{prefix}preferred_output": [{"role": "assistant", "content": text}]
        for prefix, text in (("non_", "No"), ("", "Yes"))
    }
    record = read_record({"input": {"messages": [USER_MESSAGE], "tools": [TOOL]}, **outputs})
    assert (record.request.decode_field("tools"), record.response.text) == ([TOOL], "Yes")


def test_pair_keeps_unknown_parameters(read_record):
    record = read_record(PAIR | {"request": PAIR["request"] | {"guided_regex": "a+", "n": 2.0}})
    assert record.request.choices == 2
    assert record.request.decode_field("guided_regex") == "a+"


@pytest.mark.parametrize(
    ("prompt", "output"),
    [
        (
            {"messages": [USER_MESSAGE], "tools": [TOOL]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]},
        ),
        (
            [USER_MESSAGE, {"role": "tool", "content": TOOL}],
            {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "args": {}}]},
        ),
        (
            {"input": "Hi", "tools": [{"type": "function", "strict": False, **TOOL["function"]}]},
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
        ),
    ],
    ids=["chat", "langchain", "responses"],
)
@pytest.mark.parametrize("encode_cell", [copy.copy, json.dumps])
def test_langfuse_tools_and_tool_calls_are_read(read_record, prompt, output, encode_cell):
    record = read_record(
        OBSERVATION | {"input": encode_cell(prompt), "output": encode_cell(output)}
    )
    assert [message.text for message in record.request.messages] == ["Hi"]
    assert [tool["function"]["name"] for tool in record.request.decode_field("tools")] == ["add"]
    assert [call.call_text for call in record.response.tool_calls] == ["add({})"]


def test_langfuse_usage_types_are_summed_and_defaults_removed(read_record):
    details = {"input": 2, "input_cached_tokens": 10, "output": 1, "output_reasoning_tokens": 2}
    parameters = OBSERVATION["modelParameters"] | {"temperature": 1, "max_tokens": float("inf")}
    changes = {"usageDetails": details, "modelParameters": parameters, "output": {"a": 1}}
    record = read_record(OBSERVATION | changes)
    assert record.response.usage == Usage(12, 3, cached=10, reasoning=2)
    assert (set(record.request.fields), record.response.text) == ({"model", "messages"}, '{"a":1}')


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"response": {"error": {"message": "overloaded"}}}, SkipCause.FAILED),
        (PAIR | {"response": {"status_code": 502, "body": "<html>"}}, SkipCause.FAILED),
        (PAIR | {"response": json.dumps(PAIR["response"])[:-9]}, SkipCause.INVALID),
        (PAIR | {"response": {"candidates": []}}, SkipCause.INVALID),
        (PAIR | {"response": [{"choices": [{"delta": {"content": "He"}}]}]}, SkipCause.INVALID),
        (PAIR | {"url": "/v1/embeddings"}, SkipCause.NOT_GENERATION),
        (OBSERVATION | {"type": "SPAN"}, SkipCause.NOT_GENERATION),
        (OBSERVATION | {"output": "#NAME?"}, SkipCause.INVALID),
        (OBSERVATION | {"level": "ERROR"}, SkipCause.FAILED),
        (OBSERVATION | {"input": json.dumps([USER_MESSAGE])[:-3]}, SkipCause.INVALID),
        (OBSERVATION | {"input": [{"role": "user", "parts": []}]}, SkipCause.INVALID),
        (OBSERVATION | {"input": "@@@langfuseMedia:id=1@@@"}, SkipCause.INCOMPLETE),
        (SPEND_LOG | {"status": "failure"}, SkipCause.FAILED),
        (SPEND_LOG | {"call_type": "aembedding"}, SkipCause.NOT_GENERATION),
        (SPEND_LOG | {"cache_hit": "True"}, SkipCause.CACHE_HIT),
        (SPEND_LOG | {"proxy_server_request": "{}"}, SkipCause.INCOMPLETE),
        (samples.build_litellm_payload("redacted-by-litellm", "a"), SkipCause.INCOMPLETE),
        (
            samples.build_litellm_spend_log("a... (litellm_truncated skipped 9 chars. ", "a"),
            SkipCause.INCOMPLETE,
        ),
    ],
)
def test_unusable_row_is_counted_and_located(tmp_path, row, cause):
    reader = LogReader([write_log(tmp_path / "log.jsonl", [PAIR, row, PAIR])])
    assert len(list(reader.read_records())) == 2
    summary, example = reader.format_warnings()
    assert summary == f"skipped 1 row ({cause}: 1)" and "log.jsonl:2: " in example


def test_ambiguous_time_is_reported_and_record_kept(tmp_path):
    reader = LogReader([write_log(tmp_path / "a.csv", [OBSERVATION | {"startTime": "01/02/26"}])])
    assert [record.timestamp for record in reader.read_records()] == [None]
    assert "a.csv:2: '01/02/26' is not an ISO 8601" in reader.format_warnings()[0]


def test_task_with_hosted_tool_is_not_replayed(tmp_path):
    request = {"model": MODEL, "input": "Hi", "tools": [{"type": "web_search"}]}
    tasks, warnings = read_tasks(write_log(tmp_path / "a.jsonl", [PAIR, {"request": request}]))
    assert (len(tasks), warnings[0]) == (1, "skipped 1 row (not replayable: 1)")


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#NAME?", "#WERT!", "#¡REF!", "Err:502"])
@pytest.mark.parametrize("column", ["prompt", "gold", "group"])
def test_spreadsheet_error_excludes_task(tmp_path, column, error):
    row = {"prompt": "Which color?", "gold": "#FFF", "group": "#1"}
    tasks, warnings = read_tasks(write_log(tmp_path / "t.csv", [row, row | {column: error}]))
    assert [task.gold for task in tasks] == ["#FFF"]
    assert warnings[1].endswith(f"t.csv:3: `{column}` is the spreadsheet error {error}")


@pytest.mark.parametrize("prompt", ['[{"name": "Al", "role": "user"}]', '{"role": "admin"} Valid?'])
def test_json_prompt_without_messages_stays_text(tmp_path, prompt):
    (task,) = read_tasks(write_log(tmp_path / "t.csv", [{"input": prompt, "gold": "a"}])).rows
    assert (task.prompt, task.chat) == (prompt, None)


def test_task_parameter_columns_are_typed(tmp_path):
    row = {"Prompt": "Hi", "Temperature": "0,5", "Max tokens": "50.0", "n": "7", "stop": '["a"]'}
    tasks, warnings = read_tasks(write_log(tmp_path / "t.csv", [row, row | {"Temperature": "hot"}]))
    assert [task.chat for task in tasks] == [{"temperature": 0.5, "max_tokens": 50, "stop": ["a"]}]
    assert "t.csv:3: `temperature` is 'hot'" in warnings[1]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_memory_is_independent_of_file_size(tmp_path, suffix):
    rows = [samples.build_chat_pair("word " * 20_000, "a")] * 200
    reader = LogReader([write_log(tmp_path / f"log.{suffix}", rows)])
    tracemalloc.start()
    try:
        assert sum(1 for _ in reader.read_records()) == 200
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(
            [None, 1, 1e300, True, "", "a", "\ud800", [], {}, [1], [[]], [{}], {"a": 1}]
        )
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    mutated = value.copy()
    mutated[key] = mutate_value(value[key], rng)
    return mutated


def test_every_mutated_row_is_read_or_counted(tmp_path):
    rng = random.Random(0)
    inputs, _ = samples.build_batch_rows()
    seeds = [*inputs, *(build_row("Hi", "Hello") for build_row in samples.ROW_BUILDERS)]
    seeds.append(
        {"messages": [USER_MESSAGE, {"role": "assistant", "content": "a"}], "tools": [TOOL]}
    )
    rows = [mutate_value(mutate_value(rng.choice(seeds), rng), rng) for _ in range(4000)]
    reader = LogReader([path := write_log(tmp_path / "log.jsonl", [PAIR, *rows])])
    assert len(list(reader.read_records())) + reader.skipped_counts.total() == len(rows) + 1
    assert read_tasks(path).rows


@pytest.mark.parametrize("template", ['[{"prompt": "a"}, %s]', '{"prompt": "a"}\n%s\n'])
def test_row_with_oversized_integer_is_skipped(tmp_path, template):
    (path := tmp_path / "log.json").write_text(template % f'{{"prompt": {"9" * 5000}}}')
    loaded = read_tasks(path)
    assert [task.prompt for task in loaded.rows] == ["a"]
    assert "skipped 1 row" in loaded.parse_errors[0]
