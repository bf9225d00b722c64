import gzip
import json

import pytest

from tierwise.core.errors import UsageError
from tierwise.core.files.table_files import (
    InvalidRow,
    TableRow,
    parse_boolean,
    parse_table,
    read_table,
)
from tierwise.lab.traces import read_traces

CANONICAL_CSV = 'prompt,gold\n"One, two\nthree",a\nCafé?,b\n'
EXPECTED_VALUES = [{"prompt": "One, two\nthree", "gold": "a"}, {"prompt": "Café?", "gold": "b"}]


def parse_rows(text):
    return list(parse_table(text.encode(), "tasks.csv", ["prompt|question"]))


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV,
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        'sep=;\n"Prompt";" GOLD "\n"One, two\nthree";a\nCafé?;b',
        'Our tasks, May\n\t\nprompt\tgold\t\n"One, two\nthree"\ta\t\n\t\t\n\nCafé?\tb\t\n',
        'prompt, gold\n"One, two\nthree", a\nprompt, gold\nCafé? , b\n',
        'prompt,gold,Task id\n"One, two\nthree",a,\n\ufeff"GOLD",task-ID,prompt,\nb,,Café?\n',
        '[{"prompt":"One, two\\nthree","gold":"a"},{"prompt":"Café?","gold":"b"}]',
        '{\n "prompt": "One, two\\nthree",\n "gold": "a"\n}\n{\n"prompt":"Café?","gold":"b"}',
        '\ufeff{"Prompt": "One, two\\nthree", "gold": "a"}\r\n\r\n{"prompt":"Café?","GOLD":"b"}',
    ],
)
def test_parser_accepts_equivalent_table_formats(text):
    assert [row.values for row in parse_rows(text)] == EXPECTED_VALUES


def test_reader_decompresses_gzip_and_reports_truncation(tmp_path):
    path = tmp_path / "tasks.csv.gz"
    path.write_bytes(gzip.compress(CANONICAL_CSV.encode()))
    assert [row.values for row in read_table(path, ["prompt"])] == EXPECTED_VALUES
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UsageError, match=r"cannot read .*tasks\.csv\.gz"):
        list(read_table(path, ["prompt"]))


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_independent_of_chunk_boundaries(monkeypatch, indent):
    rows = [{"prompt": 'é😀"]}' * n, "gold": [True, None, -1.5e-7 * n]} for n in range(40)]
    for length in range(2, 40):
        monkeypatch.setattr("tierwise.core.files.table_files._SNIFF_LENGTH", length)
        monkeypatch.setattr("tierwise.core.files.json_text._CHUNK_LENGTH", length)
        assert [row.values for row in parse_rows(json.dumps(rows, indent=indent))] == rows


@pytest.mark.parametrize("removed_length", [1, 2, 4])
def test_parser_reports_truncated_json_array(removed_length):
    first, *_, last = parse_rows('[{"prompt":"a"},\n{"prompt":"b"}]'[:-removed_length])
    assert first == TableRow(1, {"prompt": "a"}, 1)
    assert (last.line, "truncated" in last.reason) == (2, True)


def test_single_column_table_preserves_commas():
    assert parse_rows('Question\nOne, two; three\n"Four, five"\n') == [
        TableRow(2, {"question": "One, two; three"}, number=2),
        TableRow(3, {"question": "Four, five"}, number=3),
    ]


@pytest.mark.parametrize(
    ("text", "invalid_line"),
    [
        ('prompt,gold\na,1\n"open,2\nb,3\n"c",4\n', 3),
        ("prompt,gold\na,1\ntoo,many,cells\nb,3\nc,4\n", 3),
        ('{"prompt":"a"}\n{"prompt":\n{"prompt":"b"}\n{"prompt":"c"}\n', 2),
        ('{"prompt":"a"}\n{"prompt":"b"}\n{"x":' + "[" * 100_000 + '\n{"prompt":"c"}\n', 3),
    ],
    ids=["quote", "cells", "json", "nesting"],
)
def test_parser_reports_invalid_row_and_keeps_others(text, invalid_line):
    result = parse_rows(text)
    assert [row.line for row in result if isinstance(row, InvalidRow)] == [invalid_line]
    assert [row.values["prompt"] for row in result if isinstance(row, TableRow)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8"),
        (CANONICAL_CSV.encode("cp1252"), "not UTF-8"),
        (b"text,gold\na,b\n", "no header that names `prompt`"),
        (b'[\n {"prompt": "a"},\n {"prompt" "b"},\n {"prompt": "c"}\n]', "csv:3: invalid JSON"),
        (b"prompt,Prompt\na,b\n", "tasks.csv:1: two columns"),
    ],
)
def test_parser_reports_cause_of_unreadable_table(content, message):
    with pytest.raises(UsageError, match=message):
        list(parse_table(content, "tasks.csv", ["prompt"]))


def test_parse_boolean_accepts_only_boolean_values():
    assert [parse_boolean(cell) for cell in (True, " TRUE", "y", 0, "No")] == [True] * 3 + [
        False
    ] * 2
    with pytest.raises(ValueError, match="neither yes nor no"):
        parse_boolean("maybe")


def test_reader_skips_trace_with_invalid_messages(tmp_path):
    trace = '{"messages": [{"role": %s, "content": "Hi"}], "answers": {"m": {"text": "4"}}}\n'
    (file := tmp_path / "traces.jsonl").write_text(trace % '"user"' + trace % "[]")
    traces, (parse_error,) = read_traces(file)
    assert len(traces) == 1 and ":2: Invalid 'messages'" in parse_error
