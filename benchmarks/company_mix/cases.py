"""Recorded responses, in a simulated order, as the cases of a route simulation."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from random import Random

from benchmarks.autopilot.cases import load_recorded_cases
from benchmarks.autopilot.route_simulation import RouteCase
from benchmarks.company_mix import judge
from benchmarks.company_mix.prompts import render_prompt
from benchmarks.company_mix.traffic import (
    RAG_TASKS,
    REFERENCE_TIER,
    TIERS,
    MixRequest,
    build_messages,
    compute_cost,
    count_tokens,
    generate_requests,
    load_rows,
)
from benchmarks.signals.bfcl import build_request
from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Outcome
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall, Usage

_TOOL_MODELS = {"small": "gpt-4o-mini-2024-07-18-FC", "large": "gpt-4o-2024-08-06-FC"}
# Each recorded model, with the tier whose prices it is given.
_CHAT_MODELS = {
    "small": ("FuseChat-Llama-3.1-8B-Instruct", "gemini-2.0-flash"),
    "middle": ("gpt-3.5-turbo-1106", "gpt-4o-mini"),
    "large": ("gpt4_1106_preview", REFERENCE_TIER),
}
_DECISIVE_WIN_PROBABILITY = 0.9  # a weaker preference counts as agreement


@cache
def _build_response(text: str) -> ModelResponse:
    return ModelResponse(text, usage=Usage(completion=count_tokens(text)))


def build_mix_case(item: MixRequest, verdicts: judge.Verdicts | None = None) -> RouteCase:
    row = item.row
    default_verdicts = judge.compare_qualities if row.task in RAG_TASKS else judge.report_conflict
    return RouteCase(
        row.task,
        Request.from_messages(item.messages),
        {t: Outcome(_build_response(row.answers[t]), cost_usd=item.compute_cost(t)) for t in TIERS},
        {tier: row.compute_loss(row.answers[tier]) for tier in TIERS},
        partial(judge.run_judge, row.faithfulness, verdicts or default_verdicts),
    )


def generate_mix_cases(count: int, seed: int, **options) -> Iterator[RouteCase]:
    return map(build_mix_case, generate_requests(count, seed, **options))


def generate_rag_cases(
    count: int, seed: int, prompt_set: int | None, verdicts: judge.Verdicts | None = None
) -> Iterator[RouteCase]:
    """Draw RAG rows with replacement. With no `prompt_set`, they have no system prompt."""
    rows, random = [row for row in load_rows() if row.task in RAG_TASKS], Random(f"rag {seed}")
    for row in random.choices(rows, k=count):
        messages = [{"role": "user", "content": row.prompt}]
        if prompt_set:
            instructions = render_prompt(prompt_set, row.task, random)
            messages = build_messages(instructions, row.prompt, "system")
        yield build_mix_case(MixRequest(row, messages), verdicts)


def draw_cases(cases: Sequence[RouteCase], count: int, seed: int) -> list[RouteCase]:
    return Random(f"draw {seed}").choices(cases, k=count)


def _build_graded_case(
    task: str, request: Request, outcomes: dict[str, Outcome], qualities: dict[str, int]
) -> RouteCase:
    by_key = {judge.get_response_key(outcomes[t].response): qualities[t] for t in outcomes}
    losses = {tier: max(min(qualities["large"] - q, 1), -1) for tier, q in qualities.items()}
    return RouteCase(
        task, request, outcomes, losses, partial(judge.run_judge, by_key, judge.compare_qualities)
    )


@cache
def load_tool_cases() -> list[RouteCase]:
    """The judge goes by the leaderboard's checker."""
    cases = []
    for row in load_recorded_rows("traces/tools-bfcl"):
        records = {tier: row["answers"][model] for tier, model in _TOOL_MODELS.items()}
        request = build_request(row | {"messages": [{"role": "user", "content": row["prompt"]}]})
        # Providers forbid dots in a function's name, so the recorded calls have underscores.
        names = {f["name"].replace(".", "_"): f["name"] for f in row["functions"]}
        outcomes = {
            tier: Outcome(_build_tool_response(record, names), cost_usd=record["cost_usd"])
            for tier, record in records.items()
        }
        qualities = {tier: int(record["correct"]) for tier, record in records.items()}
        cases.append(_build_graded_case("tools", request, outcomes, qualities))
    return cases


def _build_tool_response(record: dict, names: dict[str, str]) -> ModelResponse:
    calls = tuple(
        ToolCall(names.get(call["name"], call["name"]), call["arguments"])
        for call in record.get("tool_calls") or ()
    )
    if not calls:
        return _build_response(record["text"])
    usage = Usage(completion=record["completion_tokens"])
    return ModelResponse(tool_calls=calls, finish="tool_calls", usage=usage)


@cache
def load_chat_cases() -> list[RouteCase]:
    """The judge goes by AlpacaEval's model-labelled preferences, which are not defects."""
    cases = []
    for row in load_recorded_rows("traces/chat-alpaca"):
        outcomes, qualities = {}, {}
        for tier, (model, priced_tier) in _CHAT_MODELS.items():
            record = row["answers"][model]
            cost_usd = compute_cost(priced_tier, row["prompt"], record["text"])
            outcomes[tier] = Outcome(_build_response(record["text"]), cost_usd=cost_usd)
            win_probability = 0.5 if tier == "large" else record["win_prob"]
            qualities[tier] = (win_probability > _DECISIVE_WIN_PROBABILITY) - (
                win_probability < 1 - _DECISIVE_WIN_PROBABILITY
            )
        request = Request.from_messages([{"role": "user", "content": row["prompt"]}])
        cases.append(_build_graded_case("chat", request, outcomes, qualities))
    return cases


@cache
def load_mmlu_cases() -> list[RouteCase]:
    """Rules decide nearly all of these. The judge compares the recorded letters."""
    recorded = load_recorded_cases("mmlu-reasoning", "gpt-4o-mini:direct", "gpt-4o:direct")
    cases = []
    for case in recorded:
        losses = {"small": int(bool(case.disagreeing))}
        qualities = {
            judge.get_response_key(case.outcomes[tier].response): -losses.get(tier, 0)
            for tier in ("small", "large")
        }
        run_judge = partial(_run_mmlu_judge, qualities, case.outcomes["large"].cost_usd)
        cases.append(RouteCase("mmlu", case.request, case.outcomes, losses, run_judge))
    return cases


def _run_mmlu_judge(qualities: dict[str, int], cost_usd: float, call) -> Outcome:
    """The recorded costs are relative, so a judge call costs as much as the last tier's."""
    return Outcome(
        judge.run_judge(qualities, judge.compare_qualities, call).response, cost_usd=cost_usd
    )
