"""Each target takes a variant and input bytes. Any exception that it lets escape is a fault."""

import json
import re
import tempfile
from contextlib import suppress
from itertools import chain
from pathlib import Path
from random import Random

import yaml

from tests.comparison.pairs import (
    CHOICE_QUESTION,
    NUMERIC_QUESTION,
    build_request,
    get_rule_verdict,
)
from tests.dialects import wire
from tests.dialects.conversations import CONVERSATIONS
from tests.dialects.test_fuzz import REASONING_MESSAGES, REQUEST_BODY, VENDOR_RESPONSE
from tests.dialects.vendors import APIS, PAIRS, encode_event
from tests.lab.log_samples import CALLS, ROW_BUILDERS, build_batch_rows, write_log
from tierwise.auditing.audit import AuditSample, run_audit
from tierwise.comparison.compare import extract_answer_key
from tierwise.comparison.judge import query_judge
from tierwise.comparison.numbers import find_numbers, format_canonical
from tierwise.config.load import ConfigSource
from tierwise.core.audit_records import AuditSelection, PlanVersion
from tierwise.core.commands import Call, Failure, Outcome, run_flow
from tierwise.core.errors import InvalidResponseError, RequestError, UsageError
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.dialects import registry, sse
from tierwise.lab.logs.reader import LogReader
from tierwise.lab.tasks import read_tasks
from tierwise.lab.traces import read_traces
from tierwise.routing.cascade import run_cascade
from tierwise.routing.plan import Plan, build_policy
from tierwise.routing.route import Route
from tierwise.store.text import texts
from tierwise.upstream.usage import resolve_usage
from tierwise.workloads.discovery import discover_templates
from tierwise.workloads.fingerprint import compute_fingerprint
from tierwise.workloads.matcher import Matcher

TEMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="tierwise-fuzz-")
SIGNALS = ["logprob", "verbal", "vote", "monitor", "evidence", "stencil", "execution"]
TIERS = [{"model": "m", "signal": signal, "threshold": 0.5} for signal in SIGNALS]
TIERS += [{"model": "m", "template": {"system": "Be brief."}} | TIERS[0], "m"]
ROUTES = [Route(tiers=[tier, {"model": "last", "contextual": True}]) for tier in TIERS]
RESPONSES = [
    ModelResponse("It is 4.", logprobs=(-0.01,)),
    ModelResponse('{"city": "Oslo"}', logprobs=(-3.0,)),
    ModelResponse(tool_calls=(ToolCall("weather", '{"city": "Oslo"}'),), finish="tool_calls"),
]
COMPARISONS = ["auto"] * 4 + ["numeric", "choice", "contains", {"extractor": "last_number"}]
COMPARISONS += [{"extractor": "json_field", "field": "a.0"}]
SEPARATOR = "\n~\n"


def _run_request_lifecycle(request, route, api, response):
    """Gate, serve, store and audit `request`."""

    def perform_call(call):
        try:
            registry.encode_upstream_body(call, wire.build_target(api), live=False)
        except RequestError as error:
            return Outcome(failure=Failure("unsupported", str(error), 400))
        resolve_usage(call.request, response)
        return Outcome(
            response if call.model == "m" else RESPONSES[2 if response.tool_calls else 0]
        )

    plan = Plan("")
    decision = run_flow(run_cascade(build_policy(route, plan), request), perform_call)
    if served := decision.served.outcome.response:
        with suppress(RequestError, InvalidResponseError):
            registry.get_dialect(request.dialect).encode_response(request, served)
            registry.get_dialect(request.dialect).encode_events(request, served)
        stored = texts.decode_stored_request(texts.encode_stored_request(request, "", decision))
        sampling = AuditSelection(1.0, label=True), PlanVersion(learning=True)
        result = run_flow(
            run_audit(route, plan, AuditSample(stored.to_request(), stored.decision, *sampling), 0),
            perform_call,
        )
        texts.encode_review(result.drafts, result.references, "")


def fuzz_requests(variant, data):
    try:
        request = registry.get_dialect(APIS[variant % 3]).parse_request(data, {})
    except RequestError:
        return
    with suppress(RequestError):
        _run_request_lifecycle(
            request, ROUTES[variant // 27 % 9], APIS[variant // 3 % 3], RESPONSES[variant // 9 % 3]
        )


def fuzz_responses(variant, data):
    for client in APIS:
        request, api = wire.build_request(client, **CONVERSATIONS[client]), APIS[variant % 3]
        try:
            response = registry.parse_response(Call("m", request), wire.build_target(api), data)
        except InvalidResponseError:
            return
        with suppress(RequestError, InvalidResponseError):
            registry.get_dialect(request.dialect).encode_response(request, response)
            registry.get_dialect(request.dialect).encode_events(request, response)
    _run_request_lifecycle(
        wire.build_request("chat", **CONVERSATIONS["chat"]),
        ROUTES[variant // 3 % len(ROUTES)],
        api,
        response,
    )


def fuzz_streams(variant, data):
    size, splitter = 7 + variant // 9, sse.EventSplitter()
    chunks = [data[offset : offset + size**2] for offset in range(0, len(data), size**2)]
    events = sse.EventSplitter().feed_chunk(data)
    assert [event for chunk in chunks for event in splitter.feed_chunk(chunk)] == events
    client, api = PAIRS[variant % 9]
    request = wire.build_request(client, **CONVERSATIONS[client])
    for purpose in ("answer", "draft"):
        relay = registry.create_relay(Call("m", request, purpose), wire.build_target(api))
        try:
            for event in events:
                relay.feed_event(event)
            relay.end_stream()
        except InvalidResponseError:
            assert relay.encode_error(RequestError("It broke.", status=502))
        resolve_usage(request, relay.build_response())


def fuzz_comparisons(variant, data):
    question, a, b, *_ = [*data.decode(errors="replace").split(SEPARATOR), "", ""]
    get_rule_verdict(question, a, b, COMPARISONS[variant % len(COMPARISONS)])
    extract_answer_key(build_request(question), ModelResponse(a))


def fuzz_numbers(variant, data):
    for number in find_numbers(data.decode(errors="replace")):
        format_canonical(number.value)


def fuzz_verdicts(variant, data):
    """Use `data` as the response of a judge, of a signal's checker, and as a draft."""
    response = ModelResponse(data.decode(errors="replace"), logprobs=(-0.1,))
    result = run_flow(
        query_judge("m", build_request("Why?"), *RESPONSES[:2]), lambda call: Outcome(response)
    )
    assert result.verdict != "agree" or b"verdict" in data or b"\\" in data
    _run_request_lifecycle(
        build_request(NUMERIC_QUESTION, model="auto"),
        ROUTES[variant % len(ROUTES)],
        "chat",
        response,
    )


def fuzz_configurations(variant, data):
    (file := Path(TEMP_DIRECTORY.name, "tierwise.yaml")).write_bytes(data)
    with suppress(UsageError):
        config = ConfigSource(file).load_config()
        for route in config.routes.values():
            build_policy(route, Plan(config.compute_binding(route)))


def fuzz_tables(variant, data):
    (file := Path(TEMP_DIRECTORY.name, "table.txt")).write_bytes(data)
    with suppress(UsageError):
        read_tasks(file)
    with suppress(UsageError):
        for trace in read_traces(file).rows:
            assert trace.fingerprint and [
                recorded.to_response(trace) for recorded in trace.answers.values()
            ]


def fuzz_logs(variant, data):
    (file := Path(TEMP_DIRECTORY.name, "log.txt")).write_bytes(data)
    with suppress(UsageError):
        for record in LogReader([file]).read_records():
            assert compute_fingerprint(record.request)
    with suppress(UsageError):
        read_tasks(file)


def fuzz_discovery(variant, data):
    """`data` is a prompt with a slot at each `$`. Both ways to assign it must agree."""
    rng, template = Random(len(data)), data.decode(errors="replace")
    question = [{"role": "user", "content": "Hello"}] * (variant % 2)
    requests = []
    for _ in range(30):
        text = re.sub(r"\$", lambda _: "".join(rng.choices("abcde1 ", k=6)), template)
        message = {"role": "system" if question else "user", "content": text}
        requests.append(Request.from_messages([message, *question]))
    fingerprints = list(map(compute_fingerprint, requests))
    matcher = Matcher(discover_templates(fingerprints))
    for request, fingerprint in zip(requests, fingerprints, strict=True):
        assert matcher.assign_request(request) == matcher.assign_fingerprint(fingerprint)


def _build_log_seeds():
    logs = [[build_row(*call) for call in CALLS] for build_row in ROW_BUILDERS]
    logs.append([*chain(*build_batch_rows())])
    paths = [Path(TEMP_DIRECTORY.name, f"seed.{suffix}") for suffix in ("jsonl", "json", "csv")]
    # A batch's input and output rows have different columns, so it has no CSV form.
    return [
        write_log(path, rows).read_text()
        for rows in logs
        for path in (paths[:2] if rows is logs[-1] else paths)
    ]


def _build_request_seeds(api):
    valid_body = json.loads(json.dumps({"model": "auto", **CONVERSATIONS[api]}))
    reasoning_body = json.loads(json.dumps(valid_body))
    reasoning_body["input" if api == "responses" else "messages"].insert(1, REASONING_MESSAGES[api])
    plain = {"model": "auto", **wire.QUESTIONS[api], "tierwise": {"tests": "assert f(2) == 4"}}
    return [json.dumps(body) for body in (valid_body, reasoning_body, plain)]


def _load_config_seeds():
    docs = "".join(page.read_text() for page in Path("docs").glob("*.md"))
    blocks = [block.partition("```")[0] for block in docs.split("```yaml\n")[1:]]
    return [*blocks, *(json.dumps(yaml.safe_load(block)) for block in blocks)]


_TRACE = {"id": 1, "prompt": "Hi", "chat": CONVERSATIONS["chat"], "gold": "4"}
_TRACE["answers"] = {"m": {"text": "4", "correct": True, "mean_logprob": -0.1, "cost_usd": 0.1}}
_TEXTS = ["So 1,200.50 apples, or 3/4 of $2 million.", "\\boxed{\\frac{1}{2^3}}", "Answer: B"]
_TEXTS += ["On 3 May 2024.", '{"a": [1e3, "x"]}', "12 * 3 = 36\n#### -8%\nConfidence: 90%"]
_TEXTS += ['{"reason": "Same.", "verdict": "agree"}', "```python\ndef f(x):\n  return x\n```"]

# By target, each variant's valid inputs.
_PROMPT_TEMPLATES = [
    "You are the assistant of $. Today is $.\nClassify the ticket as one of: bug, billing.",
    'Summarize the document below in two sentences.\n\nDocument: "$ $ $ $ $ $"\nSummary:',
    "请将下面的评论分类为正面或负面。用户：$。只回答一个词。",
]
SEEDS = {
    fuzz_requests: [_build_request_seeds(api) for api in APIS] * 81,
    fuzz_responses: [[json.dumps(VENDOR_RESPONSE.build_body(api, REQUEST_BODY))] for api in APIS]
    * 9,
    fuzz_streams: [
        [
            b"".join(
                encode_event(a, e) for e in VENDOR_RESPONSE.build_events(a, REQUEST_BODY)
            ).decode()
        ]
        for _, a in PAIRS
    ],
    fuzz_comparisons: [
        [
            SEPARATOR.join((q, t, t + "1"))
            for q in (NUMERIC_QUESTION, CHOICE_QUESTION)
            for t in _TEXTS
        ]
    ]
    * 9,
    fuzz_numbers: [_TEXTS],
    fuzz_verdicts: [_TEXTS] * 9,
    fuzz_configurations: [_load_config_seeds()],
    fuzz_tables: [[json.dumps(_TRACE), 'Title\n\nid;prompt;gold\n1;"Two, ""and"" two";4\n']],
    fuzz_logs: [_build_log_seeds()],
    fuzz_discovery: [_PROMPT_TEMPLATES] * 2,
}
