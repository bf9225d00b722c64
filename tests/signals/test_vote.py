from random import Random
from statistics import fmean

import pytest

from benchmarks.signals.vote import RULES, run_vote
from tests.signals.drafts import build_request, run_gate
from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Failure, ParallelCalls
from tierwise.core.response import ModelResponse, ToolCall, VoteTally
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.base import read_signal
from tierwise.signals.vote import Vote
from tierwise.signals.vote.stopping import StoppingRule, compute_lead_probability

PROSE = "There is much to be said on either side, and wiser heads than mine have disagreed on it."


def test_first_three_samples_are_drawn_in_parallel():
    first = next(try_tier(Gate("small", Vote(), 0.5), build_request()))
    assert isinstance(first, ParallelCalls)
    assert len(first.calls) == 3


def test_equivalent_samples_cluster_and_original_is_served():
    attempt, calls = run_gate("vote", "41", "It is 42.", "Answer: 42", "\\boxed{42}", "42.0")
    assert (attempt.reason, attempt.score.value, len(calls)) == ("accepted", 0.8, 5)
    assert attempt.outcome.response.text == "It is 42."
    assert attempt.score.reasons == ("5 samples voted 4 to 1",)


def test_undecided_vote_escalates_at_any_threshold():
    attempt, calls = run_gate("vote", *["1", "2"] * 8, threshold=0)
    assert (attempt.reason, len(calls)) == ("check_failed", 16)
    assert attempt.score.reasons == ("16 samples voted 8 to 8", "the vote is undecided")


def test_invalid_samples_consume_budget_without_voting():
    broken = Failure("timeout", "slow"), ModelResponse("42", finish="length")
    attempt, calls = run_gate("vote", *broken, "42", "42", "42")
    assert (attempt.score.value, len(calls)) == (0.6, 5)
    assert attempt.score.reasons[1] == "2 of them had no answer to compare"


def test_prose_and_outages_stop_vote_early():
    down = Failure("connection", "refused")
    for responses, reason in (
        ([PROSE] * 3, "no_score"),
        ([down] * 3, "draft_failed"),
        (["1", "1", "2", down, down], "check_failed"),
    ):
        attempt, calls = run_gate("vote", *responses, threshold=0)
        assert (attempt.reason, len(calls)) == (reason, len(responses))


def test_classes_tool_calls_and_extracted_parts_can_vote():
    assert run_gate("vote", "Billing.", "billing", "Billing")[0].score.value == 1
    spellings = ('{"a": 1, "b": 2}', '{"b":2,"a":1}', '{"a": 9}', '{"a":1,"b":2}', '{"a":1, "b":2}')
    calls = [
        ModelResponse(tool_calls=(ToolCall("add", text),), finish="tool_calls")
        for text in spellings
    ]
    with_tools = build_request(tools=[{"type": "function", "function": {"name": "add"}}])
    assert run_gate("vote", *calls, request=with_tools)[0].score.value == 0.8
    by_line = {"type": "vote", "compare": {"extractor": "final_line"}}
    assert run_gate(by_line, *(f"{n}. {PROSE}\nurgent" for n in range(3)))[0].score.value == 1


def test_vote_overrides_deterministic_sampling_settings():
    def get_sent_fields(signal, **fields):
        request = run_gate(signal, *["42"] * 3, request=build_request(**fields))[1][0].request
        return {
            name: request.decode_field(name) for name in request.chat_fields if name != "messages"
        }

    assert get_sent_fields("vote", temperature=0, seed=1, top_k=1, top_p=0.01) == {
        "temperature": 0.7
    }
    assert get_sent_fields("vote", temperature=1.2, top_p=0.95) == {
        "temperature": 1.2,
        "top_p": 0.95,
    }
    assert get_sent_fields("vote") == {}
    assert get_sent_fields({"type": "vote", "temperature": 1}) == {"temperature": 1}


def test_multi_choice_request_skips_vote():
    request = build_request(n=2)
    request.choices = 2
    attempt, calls = run_gate(
        "vote", ModelResponse("42", others=(ModelResponse("42"),)), request=request
    )
    assert (attempt.reason, len(calls)) == ("no_score", 1)


def test_normal_rule_matches_published_values():
    found = [compute_lead_probability(*votes) for votes in ((3, 0), (2, 1), (3, 1), (4, 1))]
    assert found == pytest.approx([1, 0.730, 0.876, 0.953], abs=5e-4)


@pytest.mark.parametrize("rule", ["lead", "normal"])
def test_batches_draw_no_more_than_sequential_sampling(rule):
    stopping, random = StoppingRule(rule=rule), Random(0)
    for _ in range(300):
        pool = random.choices("abc", (5, 3, 2), k=16)
        tallies = [
            VoteTally(tuple(sorted(map(pool[:n].count, set(pool[:n])), reverse=True)), n)
            for n in range(17)
        ]
        drawn = 0
        while expected := stopping.get_next_batch_size(tallies[drawn]):
            drawn += expected
        assert drawn == next((t.drawn for t in tallies if stopping.is_decided(t)), 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_samples": 2}, "raise `max_samples` to 3"), ({"compare": "judge"}, "by rule alone")],
)
def test_invalid_settings_report_cause(options, message):
    with pytest.raises(ValueError, match=message):
        read_signal({"type": "vote", **options})


def test_lead_rule_matches_ten_samples_with_half_on_recorded_dates():
    rows = load_recorded_rows("extras/samples-dates")
    lead, ten = (
        [run_vote(RULES[rule], row["prompt"], row["samples"]) for row in rows]
        for rule in ("lead", "fixed")
    )
    assert fmean(vote.samples for vote in lead) <= 5.2
    assert fmean(vote.correct for vote in lead) >= fmean(vote.correct for vote in ten) - 0.01
