"""`tierwise estimate` on a simulated log, with scripted models on a real socket."""

import json
import re
import shutil
from collections import Counter
from contextlib import closing
from random import Random
from string import ascii_lowercase
from types import SimpleNamespace

import pytest

from tests.support.programs import require_program
from tests.support.proxy import Proxy, run_tierwise, wait_until, write_config
from tests.support.scripted import (
    HIGH_LOGPROB,
    LOW_LOGPROB,
    ScriptedFailure,
    ScriptedResponse,
    ScriptedUpstream,
)
from tierwise.core.units import DAY_S
from tierwise.lab.estimate.period import derive_period
from tierwise.lab.estimate.spool import is_same_model
from tierwise.store import workloads
from tierwise.store.engine.database import Database

START_TIME = 1_790_000_000
USAGE = {"prompt_tokens": 1000, "completion_tokens": 50}
PRICES = {"tiny": 0.1, "small": 0.3, "large": 2.0}
MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"
# `tiny` is as good as `large` on the first, `small` on the second, and neither on the third.
PROMPTS = {
    "easy": f"{MARKUP} You summarize support tickets for the billing team in one sentence.",
    "medium": "Translate each product description into plain French, and keep the brand names.",
    "hard": "Review the contract clause below, and name the legal risk that it creates for us.",
}
GOOD_MODELS = {"easy": {"tiny", "small"}, "medium": {"small"}, "hard": set(), "new": set()}
WORDS = ["amber", "birch", "cedar", "delta", "ember", "flint", "grove", "heron", "inlet", "jetty"]


def build_messages(task, number):
    words = " ".join(Random(f"{task} {number}").choices(WORDS, k=6))
    return [
        {"role": "system", "content": PROMPTS.get(task, "Write a slogan for this new product.")},
        {"role": "user", "content": f"{words} {task} {number}"},
    ]


def format_text(question, quality):
    return f"The {quality} response to this request discusses {question}, at some length. " * 3


def build_row(task, number, model="large", **fields):
    messages = build_messages(task, number)
    message = {"role": "assistant", "content": format_text(messages[-1]["content"], "logged")}
    return {
        "request": {"model": model, "messages": messages, **fields},
        "response": {
            "object": "chat.completion",
            "model": model,
            "created": START_TIME + number * DAY_S // 20,
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": USAGE,
        },
    }


def respond(received):
    question = received.question
    if question.startswith("{"):
        case = json.loads(question)
        first, second = (
            bool(
                re.fullmatch(r"(The (logged|good) response to [\w ]+, at some length\. ?){3}", text)
            )
            for text in (case["answer_1"]["text"], case["answer_2"]["text"])
        )
        better = None if first == second else "answer_1" if first else "answer_2"
        verdict = {"reason": "x", "verdict": "disagree" if better else "agree", "better": better}
        return ScriptedResponse(json.dumps(verdict), logprob=None, usage=USAGE)
    is_good = received.model == "large" or received.model in GOOD_MODELS[question.split()[-2]]
    text = format_text(question, "good" if is_good else "wrong")
    return ScriptedResponse(text, logprob=None, usage=USAGE)


def prepare_directory(directory, upstream, rows, **route):
    upstream.reset()
    for model in PRICES:
        upstream.set_script(model, respond)
    models = {name: upstream.build_model(name, price) for name, price in PRICES.items()}
    routes = {"auto": {"tiers": list(PRICES), "tolerance": 0.1, **route}}
    write_config(directory, {"models": models, "routes": routes})
    (directory / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_estimate(directory, *options):
    return run_tierwise("estimate", "log.jsonl", *options, cwd=directory)


def compute_bill(received):
    return sum(PRICES[request.model] * (1000 + 4 * 50) / 1e6 for request in received)


def build_log():
    rows = [build_row(task, number) for task in PROMPTS for number in range(301)]
    return [*rows, *(build_row("easy", number, "tiny") for number in range(7))]


@pytest.fixture(scope="module")
def completed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("estimate")
    with ScriptedUpstream() as upstream:
        prepare_directory(directory, upstream, build_log(), audit={"noise_rate": 1})
        result = run_estimate(directory, "--json", "-o", "report.html")
        assert result.returncode == 0, result.stderr
        output = json.loads(result.stdout)
        by_task = {
            task: next(w for w in output["workloads"] if prompt[-30:] in w["name"])
            for task, prompt in PROMPTS.items()
        }
        yield SimpleNamespace(
            directory=directory,
            upstream=upstream,
            result=result,
            output=output,
            by_task=by_task,
            received=list(upstream.received),
            has_database=(directory / "tierwise.db").exists(),
        )


def test_estimate_selects_cheapest_adequate_tier_for_each_workload(completed):
    assert list(completed.output) == ["saving", "monthly_usd", "workloads"]
    assert len(completed.output["workloads"]) == 3
    easy, medium, hard = completed.by_task.values()
    assert list(easy) == ["id", "name", "requests", "tiers", "regression", "saving"]
    assert [w["tiers"] for w in (easy, medium, hard)] == [["tiny"], ["small"], ["large"]]
    assert [w["requests"] for w in (easy, medium, hard)] == [301] * 3
    assert easy["regression"]["estimate"] == 0 < easy["regression"]["high"]
    assert (hard["regression"], hard["saving"]) == (None, 0)
    # Drafts cost 5% and 15% of the last tier, and audits 5%.
    assert (easy["saving"], medium["saving"]) == pytest.approx((0.9, 0.8))
    assert completed.output["saving"] == pytest.approx(1.7 / 3)
    # The log covers 15 days.
    assert completed.output["monthly_usd"] == pytest.approx(2 * 1.7 * 301 * 0.0024)


def test_estimate_never_requests_a_logged_response(completed):
    last_tier_calls = [r for r in completed.received if r.model == "large"]
    assert last_tier_calls
    assert all("answer_1" in json.loads(call.question) for call in last_tier_calls)


def test_estimate_samples_randomly_and_stops_once_decided(completed):
    drafts = [r.question.split()[-2:] for r in completed.received if r.model == "tiny"]
    numbers = [int(number) for task, number in drafts if task == "easy"]
    assert 30 <= len(numbers) <= 80
    assert max(numbers) > 250
    assert Counter(r.model for r in completed.received if " easy " in r.question)["small"] <= 10


def test_estimate_states_cost_and_excluded_models(completed):
    assert re.search(r"903 calls in 3 workloads.*roughly \$", completed.result.stderr)
    assert "did not answer them: 7 (tiny: 7)" in completed.result.stderr
    assert not completed.has_database


def test_second_run_makes_no_call_and_escapes_control_characters(completed):
    completed.upstream.received.clear()
    result = run_estimate(completed.directory, "--max-usd", 0, "--concurrency", 3)
    assert (result.returncode, completed.upstream.received) == (0, [])
    assert "would save 56.7%" in result.stdout
    assert "large serves it, because" in result.stdout
    assert "\x1b" not in result.stdout


def test_html_report_shows_prompts_as_text(completed):
    executable = require_program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, urls = playwright.chromium.launch(executable_path=executable).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto((completed.directory / "report.html").as_uri())
        assert "<img src=x onerror=alert(1)>" in page.inner_text("main")
        assert page.locator("img").count() == 0
    assert len(urls) == 1


def test_applied_certificates_serve_only_their_workloads_from_first_request(completed, tmp_path):
    for name in ("log.jsonl", "tierwise.yaml", "estimate.cache"):
        shutil.copy(completed.directory / name, tmp_path)
    result = run_estimate(tmp_path, "--apply", "--max-usd", 0)
    assert "Certificates stored: 2" in result.stderr, result.stderr
    with Proxy(tmp_path, None) as proxy:
        responses = {task: proxy.post(messages=build_messages(task, 9999)) for task in GOOD_MODELS}
        served = {task: response.json()["model"] for task, response in responses.items()}
        assert served == {"easy": "tiny", "medium": "small", "hard": "large", "new": "large"}
        for task, workload in completed.by_task.items():
            assert responses[task].headers["x-tierwise-workload"] == workload["id"]
        repeated = run_estimate(tmp_path, "--apply", "--max-usd", 0)
        assert "Certificates stored: 0" in repeated.stderr
        status = proxy.wait_for_audits(4)
        assert status["workloads"][completed.by_task["easy"]["id"]]["state"] == "ok"
        assert proxy.post(messages=build_messages("easy", 9998)).json()["model"] == "tiny"


def build_customer_row(number, word_count):
    """The length of the customer's name determines the template's slot, and therefore its id."""
    row, rng = build_row("easy", number), Random(number)
    name = " ".join("".join(rng.choices(ascii_lowercase, k=6)) for _ in range(word_count))
    row["request"]["messages"][0]["content"] = (
        f"You summarize the support tickets of the customer {name} for the billing team. "
        "Write one sentence, and do not quote the ticket."
    )
    return row


def test_apply_does_not_take_requests_from_bypassed_workload_with_another_id(upstream, tmp_path):
    def apply_log(word_count, row_count):
        rows = [build_customer_row(number, word_count) for number in range(row_count)]
        prepare_directory(tmp_path, upstream, rows, tiers=["tiny", "large"])
        result = run_estimate(tmp_path, "--json", "--apply")
        assert result.returncode == 0, result.stderr
        (workload,) = json.loads(result.stdout)["workloads"]
        return workload, result.stderr

    live, _ = apply_log(word_count=6, row_count=120)
    assert run_tierwise("workloads", "bypass", live["id"], cwd=tmp_path).returncode == 0
    logged, stderr = apply_log(word_count=2, row_count=301)
    assert logged["id"] != live["id"]
    assert logged["tiers"] == ["tiny"]
    with (
        closing(Database(f"sqlite:///{tmp_path}/tierwise.db")) as database,
        database.open_connection() as connection,
    ):
        templates = workloads.read_record(connection, "auto").managed.templates
    assert [template.id for template in templates] == [live["id"]]
    assert f"its requests belong to {live['id']}" in stderr
    assert "Certificates stored: 0" in stderr


def respond_with_confidence(received):
    """One draft in four is wrong, and has a low logprob."""
    is_wrong = int(received.question.split()[-1]) % 4 == 0
    text = format_text(received.question, "wrong" if is_wrong else "good")
    return ScriptedResponse(text, LOW_LOGPROB if is_wrong else HIGH_LOGPROB, usage=USAGE)


def convert_to_messages_row(row):
    system, user = row["request"]["messages"]
    text = row["response"]["choices"][0]["message"]["content"]
    return {
        "request": {"system": system["content"], "messages": [user], "max_tokens": 500},
        "response": {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 1000, "output_tokens": 50},
        },
    }


def test_gated_certificate_from_messages_log_reaches_running_proxy(upstream, tmp_path):
    rows = [convert_to_messages_row(build_row("hard", number)) for number in range(400)]
    prepare_directory(tmp_path, upstream, rows, tiers=["tiny", "large"])
    upstream.set_script("tiny", respond_with_confidence)
    with Proxy(tmp_path, None) as proxy:
        result = run_estimate(tmp_path, "--json", "--apply")
        assert result.returncode == 0, result.stderr
        assert "the log counts as one month" in result.stderr
        (workload,) = json.loads(result.stdout)["workloads"]
        assert workload["tiers"] == ["tiny", "large"]
        assert workload["saving"] == pytest.approx(0.75 - 0.05 - 0.05, abs=0.1)
        proxy.wait_for_status(lambda status: workload["id"] in status["workloads"])
        wait_until(lambda: proxy.post(messages=build_messages("hard", 1)).json()["model"] == "tiny")
        assert proxy.post(messages=build_messages("hard", 4)).json()["model"] == "large"


def build_class_row(number):
    row = build_row("easy", number)
    topic, label = (("invoice", "billing"), ("parcel", "shipping"))[number % 2]
    row["request"]["messages"][-1]["content"] += f" about my {topic}"
    row["response"]["choices"][0]["message"]["content"] = label
    return row


def test_decider_trained_on_the_log_serves_without_a_model_call(upstream, tmp_path):
    rows = list(map(build_class_row, range(900)))
    prepare_directory(tmp_path, upstream, rows, tiers=["decider", "large"])
    result = run_estimate(tmp_path, "--json", "--apply")
    assert result.returncode == 0, result.stderr
    (workload,) = json.loads(result.stdout)["workloads"]
    assert workload["tiers"] == ["decider", "large"]
    assert workload["saving"] > 0.5
    upstream.set_script("large", ScriptedResponse("from large"))
    with Proxy(tmp_path, None) as proxy:
        response = proxy.post(messages=build_class_row(901)["request"]["messages"])
        assert response.json()["choices"][0]["message"]["content"] == "shipping"


def test_spend_cap_is_hard_and_resumed_run_pays_only_the_rest(completed, upstream, tmp_path):
    prepare_directory(tmp_path, upstream, build_log())
    capped = run_estimate(tmp_path, "--max-usd", 0.1, "--apply")
    assert capped.returncode == 4, capped.stderr
    assert 0.05 < compute_bill(upstream.received) <= 0.1
    assert "Incomplete" in capped.stdout
    assert not (tmp_path / "tierwise.db").exists()
    resumed = run_estimate(tmp_path, "--json")
    assert json.loads(resumed.stdout) == completed.output
    assert len(upstream.received) == len(completed.received)


def test_failing_judge_stops_the_run_without_a_verdict(upstream, tmp_path):
    prepare_directory(tmp_path, upstream, build_log())
    upstream.set_script("large", ScriptedFailure(401, "bad key"))
    result = run_estimate(tmp_path)
    assert result.returncode == 1
    assert re.search("Failed calls to large.*Run it again", result.stderr)
    assert "was worse" not in result.stdout
    assert len(upstream.get_requests("tiny")) <= 20


def test_log_of_another_model_is_refused_unless_declared(upstream, tmp_path):
    prepare_directory(tmp_path, upstream, [build_row("easy", n, "prod-eu") for n in range(20)])
    refused = run_estimate(tmp_path)
    assert refused.returncode == 2
    assert "--log-model prod-eu" in refused.stderr
    declared = run_estimate(tmp_path, "--log-model", "prod-eu")
    assert declared.returncode == 0
    assert "needs at least 30 distinct requests" in declared.stdout
    assert upstream.received == []


def test_requests_with_credentials_are_not_replayed(upstream, tmp_path):
    tools = [{"type": "mcp", "server_label": "crm", "authorization": "secret-token"}]
    prepare_directory(tmp_path, upstream, [build_row("easy", n, tools=tools) for n in range(60)])
    result = run_estimate(tmp_path, "--json")
    assert json.loads(result.stdout)["saving"] == 0
    assert upstream.received == []


def test_dry_run_accepts_tiers_without_configuration_or_keys(tmp_path):
    rows = [build_row("easy", number, "gpt-4.1-2025-04-14") for number in range(100)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tiers = ("--tier", "openai/gpt-4o-mini", "--tier", "openai/gpt-4.1")
    result = run_estimate(tmp_path, *tiers, "--dry-run")
    assert result.returncode == 0, result.stderr
    assert "100 calls in 1 workload" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("gpt-4.1-2025-04-14", "openai/GPT-4.1", True),
        ("claude-opus-4-1", "claude-opus-4-1-20250805", True),
        ("gemini-2.0-flash-001", "gemini-2.0-flash", True),
        ("gpt-4.1-mini", "gpt-4.1", False),
        ("claude-opus-4-1", "claude-opus-4", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
    ],
)
def test_model_names_match_their_snapshots_only(first, second, expected):
    assert is_same_model(first, second) == is_same_model(second, first) == expected


WEEK = [START_TIME + index * 7 * DAY_S / 999 for index in range(1000)]


@pytest.mark.parametrize(
    ("timestamps", "days", "expected"),
    [
        (WEEK, None, 7),
        ([1.0, *WEEK], None, 7),
        (WEEK, 2, 2),
        ([], None, 30),
        (WEEK[:1] * 1000, None, 30),
    ],
    ids=["span", "outlier", "given", "missing", "constant"],
)
def test_period_follows_option_then_timestamps(timestamps, days, expected):
    assert derive_period(timestamps, 1000, days).days == pytest.approx(expected, rel=0.03)
