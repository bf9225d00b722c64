"""Number parsing and AUROC of `evidence` on recorded responses to TAT-QA questions."""

import re
import statistics
import time
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tests.support.recorded import load_recorded_rows
from tierwise.comparison.numbers import find_numbers, parse_number
from tierwise.core.commands import Call, Outcome, run_flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.routing.prompting import build_tier_request
from tierwise.signals.evidence import Evidence
from tierwise.stats.ranking import compute_auroc

Row = dict[str, Any]
POWERS = {"": 0, "percent": -2, "thousand": 3, "million": 6, "billion": 9}
UNITS = {"%": "percent", "m": "million"}
UNIT_ABBREVIATIONS = {"thousand": ("k", "K"), "million": ("m", "M", " mn"), "billion": ("bn", "B")}
# Gold numbers are parsed independently of the parser under test.
GOLD_NUMBER_PATTERN = re.compile(r"[$€£]? ?(\(?-?)[$€£]?([0-9][0-9,]*\.?[0-9]*)\)? ?(%|[a-z]+)?\)?")


def get_gold_items(row: Row) -> list[str]:
    return [str(item) for item in (row["gold"] if isinstance(row["gold"], list) else [row["gold"]])]


def parse_plain_number(item: str, scale: str = "") -> tuple[Decimal, str] | None:
    match = GOLD_NUMBER_PATTERN.fullmatch(item.strip())
    if match is None or (scale := UNITS.get(match[3], match[3] or scale)) not in POWERS:
        return None
    return Decimal(match[2].replace(",", "")) * (-1 if match[1] else 1), scale


def extract_gold_numbers(rows: list[Row]) -> list[tuple[Decimal, str]]:
    parsed = (
        parse_plain_number(item, row["scale"]) for row in rows for item in get_gold_items(row)
    )
    return [number for number in parsed if number]


def generate_number_formats(number: Decimal, scale: str) -> Iterator[str]:
    """Yield `number` in each digit grouping, with each currency, unit and sign."""
    grouped = f"{abs(number):,f}"
    whole, point, decimals = f"{abs(number):f}".partition(".")
    indian = re.sub(r"(?<=[0-9])(?=(?:[0-9]{2})*[0-9]{3}$)", ",", whole) + point + decimals
    bodies = {f"{abs(number):f}", indian, *(grouped.replace(",", s) for s in ", \u202f'")}
    if 0 < len(decimals) < 3 and (len(whole) > 3 or scale in ("percent", "million", "billion")):
        bodies.add(grouped.translate(str.maketrans(",.", ".,")))
    for body in sorted(bodies):
        for currency in [""] if scale == "percent" else ["", "$", "US$", "€", "£", "USD ", "₹"]:
            units = ["%", " %", " percent", " per cent"] if scale == "percent" else [f" {scale}"]
            for unit in [*units, *(UNIT_ABBREVIATIONS.get(scale, ()) if currency else ())]:
                amount = f"{currency}{body}{unit}".strip()
                if number >= 0:
                    yield amount
                    continue
                yield from (f"-{amount}", f"−{amount}", f"({amount})")
                yield from (f"{currency}({body}){unit}", f"{currency}-{body}{unit}")


def find_parse_errors(rows: list[Row]) -> tuple[list[str], int]:
    """Return the formats that are misparsed, alone or in a sentence, and the number tested."""
    misparsed, format_count = [], 0
    for number, scale in set(extract_gold_numbers(rows)):
        value = Fraction(number) * Fraction(10) ** POWERS[scale]
        for text in generate_number_formats(number, scale):
            format_count += 1
            readings = [parse_number(text), *find_numbers(f"It was {text}, they said.")]
            if [parsed_number and parsed_number.value for parsed_number in readings] != [
                value,
                value,
            ]:
                misparsed.append(text)
    return misparsed, format_count


def is_correct(row: Row, text: str) -> bool:
    """Numbers must match at the fewer decimals; a span needs 55% of gold's words."""
    answer = re.split(r"(?i)answer(?: is)?:", text)[-1]
    written = re.findall(r"\(?-?[$€£]?[0-9][0-9,]*(?:\.[0-9]+)?", answer)
    response_numbers = [parsed[0] for parsed in map(parse_plain_number, written) if parsed]
    for item in get_gold_items(row):
        if gold := parse_plain_number(item):
            if not any(_is_equal_when_rounded(gold[0], number) for number in response_numbers):
                return False
        else:
            words, response_words = (set(re.findall(r"\w+", t.lower())) for t in (item, answer))
            if len(words & response_words) < 0.55 * len(words):
                return False
    return True


def _is_equal_when_rounded(a: Decimal, b: Decimal) -> bool:
    exponent = max(int(number.as_tuple().exponent) for number in (a, b))
    return abs(a - b) <= Decimal(10) ** exponent / 2


def build_request(row: Row, copies: int = 1) -> Request:
    table = "\n".join(" | ".join(cells) for cells in row["table"])
    context = "\n\n".join([*row["paragraphs"], table] * copies)
    messages = [{"role": "system", "content": context}, {"role": "user", "content": row["prompt"]}]
    return Request.from_messages(messages)


def score_response(request: Request, text: str) -> Score:
    flow = Evidence().assess_draft(Call("draft", request), request, ModelResponse(text))
    return run_flow(flow, lambda call: Outcome())[0]


def grade_responses(rows: list[Row]) -> list[tuple[float, bool]]:
    """Return each response's score and grade. An unknown score escalates, so it ranks as 0."""
    return [
        (
            score_response(build_request(row), answer["text"]).value or 0.0,
            is_correct(row, answer["text"]),
        )
        for row in rows
        for answer in row["answers"].values()
    ]


def print_report(name: str, results: list[tuple[float, bool]]) -> None:
    auroc = compute_auroc(*zip(*results, strict=True))
    served = [correct for score, correct in results if score >= 0.7]
    print(
        f"{name:11} {len(results):4} responses,"
        f" {statistics.mean(c for _, c in results):.1%} correct;"
        f" AUROC {auroc.value:.3f} ({auroc.low:.2f} to {auroc.high:.2f});"
        f" at 0.7 serves {len(served) / len(results):.1%}, {statistics.mean(served):.1%} correct"
    )


def print_context_overhead(rows: list[Row]) -> None:
    """What contextual escalation adds to the prompts of the drafts that escalate."""
    prompt_tokens, added_tokens = [], []
    for row in rows:
        for answer in row["answers"].values():
            request, draft = build_request(row), Outcome(ModelResponse(answer["text"]))
            attempt = run_flow(
                try_tier(Gate("draft", Evidence(), 0.7), request), lambda _, d=draft: d
            )
            if attempt.reason != "accepted":
                prompt_tokens.append(request.estimated_tokens)
                added_tokens.append(build_tier_request(request, None, attempt)[1])
    print(
        f"contextual escalation adds about {statistics.mean(added_tokens):.0f} tokens"
        f" to each of {len(added_tokens)} prompts of about {statistics.mean(prompt_tokens):.0f}"
    )


def main() -> None:
    rows = load_recorded_rows("extras/tatqa")
    misparsed, format_count = find_parse_errors(rows)
    print(
        f"{len(extract_gold_numbers(rows))} gold numbers, {format_count} formats, "
        f"{len(misparsed)} misparsed"
    )
    print_report("all", grade_responses(rows))
    print_report(
        "arithmetic", grade_responses([row for row in rows if row["answer_type"] == "arithmetic"])
    )
    print_report(
        "others", grade_responses([row for row in rows if row["answer_type"] != "arithmetic"])
    )
    print_context_overhead(rows)
    for copies in (1, 10, 50):
        cases = [(build_request(row, copies), row["answers"]["codex"]["text"]) for row in rows]
        size = statistics.mean(len(request.messages[0].text) for request, _ in cases)
        started_at = time.process_time()
        for case in cases:
            score_response(*case)
        seconds_per_case = (time.process_time() - started_at) / len(cases)
        print(f"contexts of {size:.0f} characters: {seconds_per_case * 1e3:.1f} ms each")


if __name__ == "__main__":
    main()
