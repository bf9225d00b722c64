"""Forecasts the cost of a run before it makes a call."""

from collections.abc import Sequence
from statistics import fmean

from tierwise.comparison.classes import compute_response_class
from tierwise.config.schema import Config
from tierwise.core.response import Usage
from tierwise.lab.estimate.campaign import get_skip_cause
from tierwise.lab.estimate.spool import CallSpool, LoggedCall
from tierwise.lab.estimate.workloads import LoggedWorkload
from tierwise.routing.route import Route
from tierwise.upstream.prices import ModelPricing

_PRICED_CALLS = 30
_TYPICAL_EXAMPLES = 20  # for each workload, times 1 / tolerance
_JUDGE_PROMPT_TOKENS, _JUDGE_COMPLETION_TOKENS = 500, 60
_JUDGED_CLASS_SHARE = 0.1  # rules compare most class responses


def forecast_cost(
    config: Config, route: Route, spool: CallSpool, workloads: Sequence[LoggedWorkload]
) -> float:
    """Return the cost in USD with an empty cache, if each example has every draft and a verdict."""
    pricings = {name: ModelPricing(name, config.models[name]) for name in route.get_model_names()}
    drafted = {*(tier.model for tier in route.model_tiers), *route.reference_models}
    drafted.discard(route.last_model)

    def forecast_example(call: LoggedCall) -> float:
        usage = call.outcome.usage
        draft = Usage(usage.prompt, usage.completion)
        judge = Usage(
            usage.prompt + 2 * (usage.completion - usage.reasoning) + _JUDGE_PROMPT_TOKENS,
            _JUDGE_COMPLETION_TOKENS,
        )
        is_class = compute_response_class(call.request, call.outcome.response) is not None
        judge_usd = pricings[route.judge_model].compute_cost(judge)
        return sum(pricings[model].compute_cost(draft) for model in drafted) + judge_usd * (
            _JUDGED_CLASS_SHARE if is_class else 1
        )

    return sum(
        min(workload.request_count, _TYPICAL_EXAMPLES / route.tolerance)
        * fmean(
            forecast_example(spool.read_call(i)) for i in workload.sample_indexes[:_PRICED_CALLS]
        )
        for workload in workloads
        if get_skip_cause(workload, route.tolerance) is None
    )
