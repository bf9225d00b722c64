"""Pages of disagreements, with their text truncated for the dashboard."""

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from tierwise.comparison.transcript import truncate_text
from tierwise.core.audit_records import Verdict
from tierwise.reporting.request_report import RequestReport, RequestTexts, build_request_report
from tierwise.store import verdicts
from tierwise.store.audit_results import DRAFT_DISAGREEMENT

_PAGE_SIZE = 10
_MAX_CHARACTERS = 24_000
# Responses up to this length are sent whole, so that the page can mark every difference.
_MAX_COMPARED_CHARACTERS = 500_000


class DisagreementPage(Struct, frozen=True):
    cases: list[RequestReport]
    older: int | None  # the `before` of the next page


def read_disagreements(
    connection: sa.Connection,
    route: str,
    before: int | None,
    workload: str | None = None,
) -> DisagreementPage:
    """Include the worse drafts of training examples, which were not served."""
    rows = sorted(
        (
            row
            for verdict in (Verdict.DISAGREE, DRAFT_DISAGREEMENT)
            for row in verdicts.read_page(
                connection, route, verdict, _PAGE_SIZE + 1, before=before, workload=workload
            )
        ),
        reverse=True,
    )
    # A campaign's audits can outlive their requests.
    reports = [
        report
        for row in rows[:_PAGE_SIZE]
        if (report := read_truncated_report(connection, row.request_id))
    ]
    return DisagreementPage(
        reports, rows[_PAGE_SIZE - 1].seq if len(rows) > _PAGE_SIZE and reports else None
    )


def read_truncated_report(connection: sa.Connection, request_id: str) -> RequestReport | None:
    report = build_request_report(connection, request_id)
    return (
        replace(report, texts=_truncate_texts(report.texts)) if report and report.texts else report
    )


def _truncate_texts(texts: RequestTexts) -> RequestTexts:
    def truncate_values(by_model: dict[str, str], others: dict[str, str]) -> dict[str, str]:
        other = next(iter(others.values()), None)
        return {
            model: text
            if len(text) <= _MAX_COMPARED_CHARACTERS
            else truncate_text(text, _MAX_CHARACTERS, other)
            for model, text in by_model.items()
        }

    return replace(
        texts,
        question=truncate_text(texts.question, _MAX_CHARACTERS),
        answers=truncate_values(texts.answers, texts.references),
        references=truncate_values(texts.references, texts.answers),
    )
