"""The running sums from which a route's baseline cost is estimated."""

from collections.abc import Iterable, Mapping, MutableMapping

from tierwise.auditing.baseline import BaselineEstimate, BaselineModel
from tierwise.store.tallies import Measure, TallySums, create_sums

# With fewer measured audits, a workload shares the model of its route.
_MIN_SAMPLE_COUNT = 20


def add_terms(
    amounts: MutableMapping[tuple[str, str], float], terms: Iterable[tuple[str, float]]
) -> None:
    for name, value in terms:
        amounts[Measure.BASELINE, name] += value


def fit_model(totals: TallySums) -> BaselineModel:
    return BaselineModel(totals[Measure.BASELINE])


def estimate_baseline(sums: TallySums, model: BaselineModel | None = None) -> BaselineEstimate:
    """`model` defaults to one fitted on `sums`, which must then be the route's totals."""
    return (model or fit_model(sums)).estimate_cost(
        sums[Measure.BASELINE], sum(sums[Measure.TOP_TIER_USD].values())
    )


def has_own_model(sums: TallySums) -> bool:
    """Return whether a workload's `sums` suffice to estimate its baseline."""
    terms = sums[Measure.BASELINE]
    return not terms.get("cheap.count") or terms.get("sample.output.count", 0) >= _MIN_SAMPLE_COUNT


def estimate_baselines(
    route_sums: TallySums, workload_sums: Mapping[str, TallySums]
) -> tuple[BaselineEstimate, dict[str, BaselineEstimate]]:
    """Return the baseline of the route and of each workload, from their totals.

    The route's is the sum of its workloads', plus that of its requests with no stored workload.
    """
    route_model, remainder = fit_model(route_sums), create_sums()
    for measure in (Measure.BASELINE, Measure.TOP_TIER_USD):
        remainder[measure].update(route_sums[measure])
    estimates, parts = {}, []
    for workload, sums in workload_sums.items():
        if not has_own_model(sums):
            estimates[workload] = BaselineEstimate(
                estimate_baseline(sums, route_model).usd, None, None
            )
            continue
        estimates[workload] = estimate_baseline(sums)
        parts.append(estimates[workload])
        for measure in (Measure.BASELINE, Measure.TOP_TIER_USD):
            for label, value in sums[measure].items():
                remainder[measure][label] -= value
    cheap_count = remainder[Measure.BASELINE].get("cheap.count", 0)
    pooled = estimate_baseline(remainder, route_model if cheap_count else None)
    if cheap_count and parts:
        # The model's margin covers all of the route's cheap requests, of which these are a share.
        share = cheap_count / route_sums[Measure.BASELINE]["cheap.count"]
        pooled = _scale_margins(pooled, share**0.5)
    parts.append(pooled)
    lows = [part.low_usd for part in parts if part.low_usd is not None]
    highs = [part.high_usd for part in parts if part.high_usd is not None]
    usd = sum(part.usd for part in parts)
    if len(lows) < len(parts):
        return BaselineEstimate(usd, None, None), estimates
    return BaselineEstimate(usd, sum(lows), sum(highs)), estimates


def _scale_margins(estimate: BaselineEstimate, factor: float) -> BaselineEstimate:
    usd, low_usd, high_usd = estimate.usd, estimate.low_usd, estimate.high_usd
    if low_usd is None or high_usd is None:
        return estimate
    return BaselineEstimate(usd, usd - (usd - low_usd) * factor, usd + (high_usd - usd) * factor)
