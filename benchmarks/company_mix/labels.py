"""A simulated classification task, whose cheap tiers have exact error rates."""

from collections.abc import Iterator, Mapping
from functools import partial
from random import Random

from benchmarks.autopilot.route_simulation import RouteCase
from benchmarks.company_mix import judge
from tierwise.core.commands import Outcome
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage

_INSTRUCTIONS = "You sort the tickets of a shop's {} desk. Reply with billing, shipping or fraud."
_OTHER_LABEL = {"billing": "shipping", "shipping": "billing"}
_RELATIVE_COSTS = {"small": 0.05, "middle": 0.2, "large": 1.0}
_BASELINE_USD = 0.001


def generate_label_cases(
    count: int,
    seed: int,
    error_rates: Mapping[str, float],
    *,
    rare_share: float = 0.0,
    distinct_count: int = 10**9,
    task: str = "support",
) -> Iterator[RouteCase]:
    """`error_rates` is by cheap tier. Only `large` gives `fraud`, to `rare_share` of requests."""
    random = Random(f"labels {seed}")
    run_judge = partial(judge.run_judge, {}, judge.report_conflict)
    for _ in range(count):
        common_label = random.choice(("billing", "shipping"))
        labels = {
            tier: _OTHER_LABEL[common_label] if random.random() < rate else common_label
            for tier, rate in error_rates.items()
        }
        labels["large"] = "fraud" if random.random() < rare_share else common_label
        messages = [
            {"role": "system", "content": _INSTRUCTIONS.format(task)},
            {"role": "user", "content": f"Ticket {random.randrange(distinct_count)}"},
        ]
        outcomes = {
            tier: Outcome(
                ModelResponse(label, usage=Usage(completion=1)),
                cost_usd=_RELATIVE_COSTS[tier] * _BASELINE_USD,
            )
            for tier, label in labels.items()
        }
        losses = {tier: int(label != labels["large"]) for tier, label in labels.items()}
        yield RouteCase(task, Request.from_messages(messages), outcomes, losses, run_judge)
