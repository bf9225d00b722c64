"""Limits that bound a process's memory."""

import asyncio
import json
import random
import sys
import tracemalloc

import pytest

from benchmarks.memory import IMAGE_BYTES, measure_peak_rss
from tests.support.audit_rows import build_audited_request
from tierwise.core.errors import RequestError
from tierwise.dialects import body
from tierwise.proxy import recorder
from tierwise.telemetry.metrics import ProcessMetrics


def generate_value(rng, depth):
    kind = rng.choice(("text", "number", "array", "object")[: 4 if depth else 2])
    if kind == "text":
        return "".join(rng.choices('[]{},:"\\é', k=rng.randrange(6)))
    if kind == "number":
        return rng.random()
    values = [generate_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    return values if kind == "array" else {f'{i},"[': value for i, value in enumerate(values)}


def count_items(value):
    if not isinstance(value, list | dict):
        return 0
    children = list(value.values()) if isinstance(value, dict) else value
    return max(1, len(children)) + sum(map(count_items, children))


def test_item_limit_is_exact_at_any_depth(monkeypatch):
    rng = random.Random(1)
    for _ in range(300):
        value = {"padding": [0] * 70, "field": generate_value(rng, 5)}
        encoded = json.dumps(value).encode()
        monkeypatch.setattr(body, "MAX_ITEMS", count_items(value))
        assert body.parse_fields(encoded)[0].keys() == value.keys()
        monkeypatch.setattr(body, "MAX_ITEMS", count_items(value) - 1)
        with pytest.raises(RequestError, match="JSON items"):
            body.parse_fields(encoded)


@pytest.mark.parametrize("item", [b"{},", b"0,", b'"[[",', b"[[[[]]]],", b"[", b'"[]"'])
def test_excess_items_are_rejected_before_allocation(item):
    encoded = b'{"input":[%b0]}' % (item * (8 * 2**20 // len(item)))
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="JSON items"):
            body.parse_fields(encoded)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(encoded)
    finally:
        tracemalloc.stop()


def test_delimiters_in_strings_and_large_embeddings_batch_are_accepted():
    for value in ('{"a": [1, 2]}, ' * 200_000, [[1000] * 150] * 2000):
        assert "input" in body.parse_fields(json.dumps({"input": value}).encode())[0]


@pytest.mark.parametrize("text", ["語" * 400, "x" * 299 + "😀"], ids=["cjk", "emoji"])
def test_recorder_limits_text_in_bytes(monkeypatch, text):
    monkeypatch.setattr(recorder, "MAX_TEXT_BYTES", 1000)
    buffer = recorder.LedgerRecorder(None, ProcessMetrics())
    rows = [build_audited_request(), build_audited_request()]
    for entry, sampled in rows:
        sampled.exchange = text
        buffer.add_entry(entry, sampled)
    assert [sampled.exchange for _, sampled in rows] == [text, None]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_twelve_translated_images_fit_memory_limit(tmp_path):
    measurement = measure_peak_rss(tmp_path, "chat", "messages", True, IMAGE_BYTES)
    peak_mib, statuses = asyncio.run(measurement)
    assert peak_mib < 900
    assert statuses.keys() <= {200, 503} and statuses[200] == 6
