"""The report of one request: its attempts, calls, cost and audit result."""

import re
from collections.abc import Iterator
from http.client import responses as status_phrases

import sqlalchemy as sa
from msgspec import Struct

from tierwise.comparison.transcript import build_context, truncate_text
from tierwise.core.audit_records import AuditResult, Verdict
from tierwise.core.commands import FailureKind
from tierwise.core.formatting import format_percent, format_timestamp, format_usd
from tierwise.core.ids import is_id
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.reporting.judge_reason import replace_positions
from tierwise.store import audit_results, feedback, ledger
from tierwise.store.engine.database import Database, encode_json
from tierwise.store.ledger import AttemptRecord, CallRecord, LedgerEntry
from tierwise.store.text import texts

_MAX_QUESTION_LENGTH = 24_000
# An audit stores this for a comparison that gave no reason.
_RULE_REASON = re.compile(r"decided by: (\w+)")
_FAILURE_CAUSES: dict[str, str] = {
    FailureKind.TIMEOUT: "no response within `timeout_s`",
    FailureKind.CONNECTION: "the connection failed",
    FailureKind.MALFORMED: "the response was malformed or reported an error",
    FailureKind.CIRCUIT_OPEN: "not called, as its circuit breaker was open",
    FailureKind.UNSUPPORTED: "the model does not support this request",
    FailureKind.CANCELLED: "the call was cancelled",
    FailureKind.OVERDUE: "the draft exceeded its deadline",
}


class AuditSummary(Struct, frozen=True):
    # A verdict, `pending`, or `label` for an audit that only yields a training example.
    result: str
    by: str = ""
    reason: str = ""
    cost_usd: float = 0.0
    # Of the judged response, which under `mode: observe` is not the served one.
    tier: str | None = None
    score: float | None = None


class TranscriptMessage(Struct, frozen=True):
    role: str
    text: str


class RequestTexts(Struct, frozen=True):
    question: str
    conversation: list[TranscriptMessage]  # truncated as for the judge
    answers: dict[str, str]  # by model
    references: dict[str, str]
    reason: str  # for the verdict
    reasons: dict[str, str] = {}  # by tier, for a training example's worse and better drafts


class DraftVerdict(Struct, frozen=True):
    """A draft that was only made as a training example, and was worse or better."""

    tier: str
    verdict: Verdict
    reason: str  # empty once the text has expired


class RequestReport(Struct, frozen=True):
    request: LedgerEntry
    audit: AuditSummary | None
    texts: RequestTexts | None  # only for a sampled request, until its text expires
    feedback: bool | None  # whether the client reported the response as correct
    failures: list[str]  # the cause of each failed upstream attempt, in order
    drafts: list[DraftVerdict] = []


def read_request_report(database: Database, request_id: str) -> RequestReport | None:
    with database.open_connection() as connection:
        return build_request_report(connection, request_id)


def build_request_report(connection: sa.Connection, request_id: str) -> RequestReport | None:
    entry = ledger.find_entry(connection, request_id) if is_id(request_id) else None
    if entry is None:
        return None
    audit_result = audit_results.find_result(connection, request_id)
    request_texts = read_texts(connection, request_id)
    if audit_result is None or isinstance(audit_result, str):
        audit = AuditSummary(audit_result) if audit_result else None
    elif comparison := audit_result.judgement:
        reason = (request_texts and request_texts.reason) or comparison.reason
        audit = AuditSummary(
            comparison.verdict,
            comparison.by,
            replace_positions(reason) if comparison.by == "judge" else reason,
            audit_result.cost_usd,
            audit_result.tier,
            audit_result.score,
        )
    else:
        audit = AuditSummary(
            "label", reason=", ".join(audit_result.verdicts), cost_usd=audit_result.cost_usd
        )
    return RequestReport(
        entry,
        audit,
        request_texts,
        feedback.find_feedback(connection, request_id),
        [failure for call in entry.story.calls for failure in _describe_failures(call)],
        list(_iterate_draft_verdicts(audit_result, request_texts))
        if isinstance(audit_result, AuditResult)
        else [],
    )


def _iterate_draft_verdicts(
    audit_result: AuditResult, request_texts: RequestTexts | None
) -> Iterator[DraftVerdict]:
    if (example := audit_result.label) is None:
        return
    reasons = request_texts.reasons if request_texts else {}
    # An example from the previous release has no `tiers`.
    for tier, draft in zip(example.tiers, example.drafts, strict=False):
        if draft.verdict in (Verdict.DISAGREE, Verdict.BETTER) and tier != audit_result.tier:
            reason = reasons.get(tier, "")
            reason = replace_positions(reason) if audit_result.used_judge else reason
            if rule := _RULE_REASON.fullmatch(reason):
                reason = "" if rule[1] == "judge" else f"decided by the {rule[1]} rule"
            yield DraftVerdict(tier, draft.verdict, reason)


def _describe_failures(call: CallRecord) -> Iterator[str]:
    for code in call.retried:
        yield f"{call.model} ({call.purpose}) was retried after: {_describe_cause(code)}"
    if call.failure:
        yield f"{call.model} ({call.purpose}) failed: {_describe_cause(call.failure)}"


def _describe_cause(code: str) -> str:
    """`code` is an HTTP status or a `FailureKind`."""
    if code.isdigit():
        return f"HTTP {code} {status_phrases.get(int(code), '')}".rstrip()
    return _FAILURE_CAUSES.get(code, code)


def read_texts(connection: sa.Connection, request_id: str) -> RequestTexts | None:
    stored_request, review = texts.find_texts(connection, request_id) or (None, None)
    if stored_request is None:
        return None
    request, review = stored_request.to_request(), review or texts.AuditReview({}, {})
    attempts = stored_request.decision.attempts
    responses = {a.tier: a.response for a in attempts if a.response}
    judged_drafts = {tier: draft for tier, draft in review.drafts.items() if tier in review.reasons}
    return RequestTexts(
        request.question,
        _build_transcript(request),
        _format_responses(review.drafts | responses | judged_drafts),
        _format_responses(review.references),
        review.reason,
        review.reasons,
    )


def _build_transcript(request: Request) -> list[TranscriptMessage]:
    context = build_context(request, images=[])
    messages = [
        TranscriptMessage("note", item)
        if isinstance(item, str)
        else TranscriptMessage(item["role"], item["content"])
        for item in context.pop("conversation")
    ]
    roles = [message.role for message in messages]
    if "note" in roles:
        # A long tool loop can push the user's question into the omitted messages.
        index = roles.index("note")
        if "user" not in roles[index:] and any(m.role == "user" for m in request.messages[index:]):
            question = truncate_text(request.question, _MAX_QUESTION_LENGTH)
            messages.insert(index + 1, TranscriptMessage("user", question))
    return [
        TranscriptMessage(name, encode_json(value)) for name, value in context.items()
    ] + messages


def _format_responses(responses: dict[str, ModelResponse]) -> dict[str, str]:
    def get_parts(response: ModelResponse) -> list[str | None]:
        return [response.text, response.refusal, *(call.call_text for call in response.tool_calls)]

    return {
        model: "\n".join(filter(None, get_parts(response))) for model, response in responses.items()
    }


def format_request_report(report: RequestReport) -> Iterator[tuple[str, str]]:
    """Yield the heading and text of each line."""
    entry, audit = report.request, report.audit
    yield (
        "request",
        f"{entry.id} on {entry.route} by the {entry.api} API, {format_timestamp(entry.at)}",
    )
    if entry.workload:
        yield "workload", entry.workload
    by = f" by {entry.tier}" if entry.ending == "served" else ""
    yield "result", f"{entry.ending}{by} in {entry.latency_s:.2f} s"
    if cache_hit := entry.story.repeats:
        yield (
            "cache",
            f"the answer to {cache_hit.request_id}, which cost {format_usd(cache_hit.cost_usd)}",
        )
    for attempt in entry.story.attempts:
        is_last_tier = attempt is entry.story.attempts[-1] and not entry.cheap
        yield "attempt", _format_attempt(attempt, is_last_tier)
        yield from (("", f"- {reason}") for reason in attempt.reasons)
    yield from (("call", _format_call(call)) for call in entry.story.calls)
    yield from (("failure", failure) for failure in report.failures)
    yield (
        "cost",
        f"{format_usd(entry.cost_usd)}; the last tier alone: {format_usd(entry.top_tier_usd)}",
    )
    probability = format_percent(entry.audit_probability)
    sampling = f"{'drawn' if audit else 'not drawn'}, at a chance of {probability}"
    if audit:
        by = f" by {audit.by}" if audit.by else ""
        yield "audit", f"{audit.result}{by} ({sampling}), {format_usd(audit.cost_usd)}"
        if audit.reason:
            yield "", f"- {audit.reason}"
    else:
        yield "audit", sampling
    for draft in report.drafts:
        yield "draft", f"{draft.tier}: {draft.verdict}"
        if draft.reason:
            yield "", f"- {draft.reason}"
    if report.feedback is not None:
        yield (
            "feedback",
            f"its client says that it was {'correct' if report.feedback else 'wrong'}",
        )
    if request_texts := report.texts:
        yield "question", request_texts.question
        yield from (("answer", f"{model}: {text}") for model, text in request_texts.answers.items())
        yield from (
            ("reference", f"{model}: {text}") for model, text in request_texts.references.items()
        )


def _format_attempt(attempt: AttemptRecord, is_last_tier: bool) -> str:
    if is_last_tier:
        return f"{attempt.tier}: the last tier, asked for the reason {attempt.reason}"
    if attempt.score is None or attempt.threshold is None:
        return f"{attempt.tier}: {attempt.reason}"
    scored = f"score {attempt.score:.6g} against a threshold of {attempt.threshold:.6g}"
    return f"{attempt.tier}: {attempt.reason}, {scored}"


def _format_call(call: CallRecord) -> str:
    usage = call.usage
    tokens = f"{usage.prompt:,} tokens in ({usage.cached:,} cached) and {usage.completion:,} out"
    return (
        f"{call.model} ({call.purpose}): {tokens}{', estimated' * usage.estimated}, "
        f"{format_usd(call.cost_usd)}, {call.latency_s:.2f} s"
        f"{f', failed: {call.failure}' if call.failure else ''}"
    )
