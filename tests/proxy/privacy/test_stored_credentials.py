"""Credentials in a row that an earlier version stored are redacted by every reader."""

import json

import msgspec
import pytest

from tests.dialects.wire import build_request
from tests.proxy.privacy.request_fields import HOSTED_WITH_CREDENTIALS, OTHER_CREDENTIALS, SECRET
from tierwise.comparison.transcript import build_judge_requests
from tierwise.core.commands import Failure, Outcome
from tierwise.core.credentials import has_credentials, redact_fields
from tierwise.core.decision import Attempt, Decision
from tierwise.core.ids import generate_id
from tierwise.core.response import ModelResponse
from tierwise.reporting.request_report import read_texts
from tierwise.store.engine.database import Database, encode_json
from tierwise.store.engine.tables import texts as texts_table
from tierwise.store.text import texts

with_credentials = pytest.mark.parametrize(
    ("api", "fields"), HOSTED_WITH_CREDENTIALS + OTHER_CREDENTIALS
)


def build_row(api, fields):
    """The `exchange` and `review` columns, with SECRET quoted by an upstream and by the judge."""
    failure = Failure("status", f"bad token {SECRET}", 400, SECRET.encode())
    draft = Attempt("small", "draft_failed", Outcome(failure=failure))
    decision = Decision(
        (draft, Attempt("large", "draft_failed", Outcome(ModelResponse("4")))), cheap=False
    )
    exchange = texts.encode_stored_request(build_request(api, **fields), "", decision)
    return exchange, texts.encode_review({}, {"large": ModelResponse("4")}, f"Both use {SECRET}.")


@with_credentials
def test_row_is_redacted_for_export(api, fields):
    row = build_row(api, fields)
    assert SECRET in encode_json(json.loads(row[0])["fields"])
    exchange, review = texts.redact_row(*row)
    assert SECRET not in exchange + review
    assert json.loads(exchange)["decision"]["attempts"][0]["outcome"]["failure"]["body"] is None
    assert texts.redact_row(exchange, review) == (exchange, review)


@with_credentials
def test_redacted_request_keeps_prompt_and_stays_unauditable(api, fields):
    replay = texts.decode_stored_request(build_row(api, fields)[0]).to_request()
    assert SECRET not in encode_json(replay.fields)
    assert (replay.question, replay.is_auditable) == ("Hi", False)


@with_credentials
def test_judge_request_omits_credentials(api, fields):
    [judge_request] = build_judge_requests("Compare.", build_request(api, **fields), {})
    assert SECRET not in encode_json(judge_request.fields)


@with_credentials
def test_request_texts_omit_credentials(tmp_path, api, fields):
    database = Database(f"sqlite:///{tmp_path}/tierwise.db")
    request_id, (exchange, review) = generate_id(1_700_000_000), build_row(api, fields)
    with database.begin_transaction() as connection:
        texts_table.create(connection)
        row = {"request_id": request_id, "exchange": exchange, "review": review}
        connection.execute(texts_table.insert(), row)
        result = read_texts(connection, request_id)
    assert SECRET not in encode_json(result)
    assert (result.question, result.references) == ("Hi", {"large": "4"})


def test_row_without_credentials_is_unchanged():
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png?size=2"}}
    schema = {"properties": {"headers": {"type": "string"}, "url": {"type": "string"}}}
    fields = {
        "messages": [{"role": "user", "content": [image]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "metadata": {"url": "https://example.com/page"},
    }
    row = build_row("chat", fields)
    assert texts.redact_row(*row) == row


def test_field_with_oversized_integer_is_treated_as_a_credential():
    fields = {"vendor_option": msgspec.Raw(b'{"api_key": "secret", "n": %b}' % (b"9" * 5000))}
    assert has_credentials(fields)
    assert bytes(redact_fields(fields)["vendor_option"]) == b'"[redacted]"'
