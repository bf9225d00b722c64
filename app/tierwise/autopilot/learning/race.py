"""Races a workload's cheap tiers: which to draft, which to drop, and which need a gate."""

from collections.abc import Iterator
from itertools import takewhile

from tierwise.autopilot.learning.campaign_state import Campaign, LossCounts, Race, TierRecord, Trial
from tierwise.autopilot.learning.examples import get_drafts, has_score
from tierwise.autopilot.learning.fit_job import compute_fit_schedule
from tierwise.autopilot.learning.judge_check import is_judge_verified
from tierwise.autopilot.learning.trial import (
    Blocker,
    build_ungated_trial,
    forecast_examples,
    get_blocker,
    get_trial_tiers,
    has_classes,
    record_example,
    update_p_values,
)
from tierwise.core.audit_records import TrainingExample, get_loss
from tierwise.routing.route import Route, TierSettings
from tierwise.signals.base import DECIDER
from tierwise.signals.ungated import Ungated
from tierwise.stats.betting import compute_excess_evidence
from tierwise.stats.certificates import DELTA, compute_trial_delta
from tierwise.stats.rare_classes import is_class_protected

# The parts of a workload's error budget. Each is spread over an unlimited series of trials.
UNGATED_DELTA = 0.45 * DELTA
_GATED_DELTA = DELTA - UNGATED_DELTA

# A smaller gain, as a share of the baseline cost, is not worth a new certificate.
MIN_GAIN = 0.01

_DROP_EVIDENCE = 5
PRICING_EXAMPLES = 3  # every tier drafts this many to measure its cost, or one if judged
MIN_PILOT_EXAMPLES, _MAX_PILOT_EXAMPLES = 8, 40
_MIN_STALL_EXAMPLES = 80
_DOMINATED_RATE_RATIO = 0.6
MAX_CONSECUTIVE_FAILURES = 10
MAX_EXAMPLES_TO_PASS = 100  # times 1 / tolerance; a tier that needs more yields its turn
OPTIMISM = 1.0  # in standard errors
_OPTIMISM_HALF_LIFE = 7.5  # in examples, times 1 / tolerance


def get_autopilot_tiers(route: Route) -> list[TierSettings]:
    return [tier for tier in route.cheap_tiers if tier.threshold is None]


def allows_ungated(tier: TierSettings) -> bool:
    """A configured signal may veto drafts, so it is never dropped from a policy."""
    return tier.signal is None or isinstance(tier.signal, Ungated)


def get_cost_ratio(record: TierRecord) -> float:
    """Return the measured cost of a draft, relative to the baseline cost."""
    return record.draft_usd / record.baseline_usd if record.baseline_usd else 0.0


def iter_trials(race: Race) -> Iterator[Trial]:
    yield from (record.trial for record in race.tiers.values() if record.trial)
    yield from race.gate_trials


def lacks_protected_class(race: Race, trial: Trial) -> bool:
    """Return whether any trial shows a protected class that a tier of `trial` has never given.

    The examples of `trial` alone may hold too few of that class by chance.
    """
    return any(
        not is_matched
        and not trial.matched_classes.get(tier, {}).get(key)
        # A dropped tier's trial stops growing, so its own count could protect a class forever.
        and is_class_protected(other.class_counts[key], max(other.tested_count, trial.tested_count))
        for other in filter(has_classes, iter_trials(race))
        for tier in get_trial_tiers(trial) - {DECIDER}
        for key, is_matched in other.matched_classes.get(tier, {}).items()
    )


def synchronize_race(route: Route, campaign: Campaign) -> None:
    """Bring the race up to date with the route's tiers, tolerance and metric."""
    race = campaign.race
    if not race.tolerance:
        race.backlog_count = campaign.labels
    if (race.tolerance, race.metric) != (route.tolerance, route.audit.metric):
        race.tolerance, race.metric = route.tolerance, route.audit.metric
        for trial in iter_trials(race):
            for hypothesis in trial.hypotheses:
                hypothesis.p_value = 1.0
    tiers = [tier.model for tier in get_autopilot_tiers(route)]
    if list(race.tiers) != tiers:
        race.tiers = {tier: race.tiers.get(tier) or TierRecord() for tier in tiers}
        race.gate_trials = [t for t in race.gate_trials if get_trial_tiers(t) <= set(tiers)]


def add_example(route: Route, race: Race, example: TrainingExample, used_judge: bool) -> None:
    """Place every trial's bets on `example`, which is the next in request order."""
    if not race.example_count:
        race.group = example.group
    elif example.group != race.group:
        return
    race.example_count += 1
    race.judged_count += used_judge
    _record_drafts(route, race, example, used_judge)
    cost_ratios = {tier: get_cost_ratio(record) for tier, record in race.tiers.items()}
    trusts_judge = is_judge_verified(race.judge)
    for trial in iter_trials(race):
        record_example(trial, route, example, is_judged=used_judge, cost_ratios=cost_ratios)
        update_p_values(trial, route, trusts_judge)
    _start_ungated_trials(route, race)


def _record_drafts(route: Route, race: Race, example: TrainingExample, used_judge: bool) -> None:
    drafts = get_drafts(route, example)
    for tier, record in race.tiers.items():
        if (draft := drafts.get(tier)) is None:
            record.failure_count += tier in example.tiers
            continue
        record.failure_count = 0
        record.counts.add_loss(get_loss(draft.verdict) if draft.verdict else 1, used_judge)
        record.scored_count += has_score(draft)
        if draft.cost_usd is not None and example.last_usd is not None:
            record.priced_count += 1
            record.draft_usd += draft.cost_usd
            record.baseline_usd += example.last_usd


def _start_ungated_trials(route: Route, race: Race) -> None:
    """Earlier trials get more of the error budget, so a tier starts only if its pilot is good."""
    for tier in sort_tiers_by_cost(route, race):
        record = race.tiers[tier.model]
        losses = record.counts.get_losses(route.audit.metric)
        is_promising = losses.total >= MIN_PILOT_EXAMPLES and losses.mean <= route.tolerance
        if (
            record.trial is None
            and (is_promising or losses.total >= _MAX_PILOT_EXAMPLES)
            and not is_dropped(route, tier, record)
        ):
            delta = compute_trial_delta(UNGATED_DELTA, race.ungated_trial_count)
            record.trial = build_ungated_trial(tier.model, delta)
            race.ungated_trial_count += 1


def get_gate_delta(race: Race) -> float:
    """If no tier was worth an ungated trial, a gate also gets the first one's error budget."""
    delta = compute_trial_delta(_GATED_DELTA, race.gate_trial_count)
    return delta if race.ungated_trial_count else delta + compute_trial_delta(UNGATED_DELTA, 0)


def spend_gate_delta(race: Race) -> None:
    race.gate_trial_count += 1
    race.ungated_trial_count = max(race.ungated_trial_count, 1)


def is_priced(race: Race, record: TierRecord) -> bool:
    return record.counts.total >= (1 if _is_judged(race) else PRICING_EXAMPLES)


def sort_tiers_by_cost(route: Route, race: Race) -> list[TierSettings]:
    tiers = [tier for tier in get_autopilot_tiers(route) if tier.model in race.tiers]
    return sorted(tiers, key=lambda tier: get_cost_ratio(race.tiers[tier.model]))


def exceeds_tolerance(route: Route, counts: LossCounts) -> bool:
    losses = counts.get_losses(route.audit.metric)
    return compute_excess_evidence(losses, route.tolerance) >= _DROP_EVIDENCE


def is_dropped(route: Route, tier: TierSettings, record: TierRecord) -> bool:
    """Return whether `tier` is unlikely to be certified without a gate."""
    if not allows_ungated(tier) or exceeds_tolerance(route, record.counts):
        return True
    trial = record.trial
    return bool(
        trial and get_blocker(trial, trial.hypotheses[0], route.tolerance) == Blocker.RARE_CLASS
    )


def get_optimism(route: Route, trial: Trial) -> float:
    """It fades, or a policy near the tolerance would always seem nearly certified."""
    return OPTIMISM / (1 + (trial.example_count * route.tolerance / _OPTIMISM_HALF_LIFE) ** 2)


def _is_stalled(route: Route, record: TierRecord, min_example_count: int = 0) -> bool:
    """Return whether the tier fails, or is so near the tolerance that others should be tried."""
    if record.failure_count >= MAX_CONSECUTIVE_FAILURES:
        return True
    if not (trial := record.trial) or trial.example_count < min_example_count:
        return False
    needed_count = next(forecast_examples(trial, route, get_optimism(route, trial)))
    return needed_count > MAX_EXAMPLES_TO_PASS / route.tolerance


def _is_judged(race: Race) -> bool:
    """Judging a draft costs more than the reference's response, so few tiers are drafted."""
    return race.judged_count > race.example_count / 4


def get_max_saving(route: Route, record: TierRecord) -> float:
    """Return the saving if the tier served every request, at the lowest cost of audits."""
    return 1 - get_cost_ratio(record) - route.audit.min_rate


def get_gate_tiers(route: Route, race: Race, saving: float) -> list[str]:
    """Return the tiers that need a gate, and could exceed `saving` with one, cheapest first."""
    tiers = [
        tier.model
        for tier in sort_tiers_by_cost(route, race)
        if get_max_saving(route, record := race.tiers[tier.model]) > saving + MIN_GAIN
        and (is_dropped(route, tier, record) or _is_stalled(route, record))
    ]
    configured = {tier.model for tier in route.cheap_tiers if not allows_ungated(tier)}
    if _is_judged(race):
        return [tier for index, tier in enumerate(tiers) if not index or tier in configured]
    # The second tier is always drafted, since its agreement can be a feature of the first's gate.
    return tiers[:2] + [
        tier
        for tier in tiers[2:]
        if tier in configured or not _is_dominated(race.tiers[tier], race.tiers[tiers[0]])
    ]


def _is_dominated(record: TierRecord, cheaper: TierRecord) -> bool:
    """Return whether a costlier tier offers neither a score nor clearly fewer worse drafts."""
    counts = record.counts
    if record.scored_count or counts.total < _MAX_PILOT_EXAMPLES:
        return False
    cheaper_rate = cheaper.counts.worse / max(cheaper.counts.total, 1)
    return counts.worse / counts.total > _DOMINATED_RATE_RATIO * cheaper_rate


def select_candidates(route: Route, race: Race, saving: float) -> tuple[str, ...] | None:
    """Return the tiers to draft for an example. `saving` is that of the certificate in force."""
    if not race.example_count:
        return None
    selected = {tier.model for tier in route.cheap_tiers if tier.threshold is not None}
    selected |= {
        tier.model
        for tier in get_autopilot_tiers(route)
        if tier.model not in race.tiers or not is_priced(race, race.tiers[tier.model])
    }
    gate_tiers = get_gate_tiers(route, race, saving)
    contenders = [
        tier.model
        for tier in sort_tiers_by_cost(route, race)
        if not is_dropped(route, tier, record := race.tiers[tier.model])
        and get_max_saving(route, record) > saving + MIN_GAIN
    ]
    # A tier that yields its turn may never get another, so a few losses must not decide.
    stalled = list(
        takewhile(lambda t: _is_stalled(route, race.tiers[t], _MIN_STALL_EXAMPLES), contenders)
    )
    if not _is_judged(race):
        # Once the cheapest tier has failed, one reference response tests all the others.
        selected.update(gate_tiers, contenders if gate_tiers else contenders[:1])
    else:
        failing = [tier for tier in stalled if race.tiers[tier].failure_count]
        leaders = contenders[len(stalled) :][:1]
        configured = (t.model for t in get_autopilot_tiers(route) if not allows_ungated(t))
        selected.update(failing, configured, leaders or gate_tiers or contenders[:1])
    selected.update(*map(get_trial_tiers, race.gate_trials))
    return tuple(tier.model for tier in route.cheap_tiers if tier.model in selected) or None


def get_next_fit_count(route: Route, campaign: Campaign, saving: float) -> int | None:
    """Return the example count at which the next fit is due, or None if no tier needs a gate."""
    race = campaign.race
    tiers = get_gate_tiers(route, race, saving)
    if not tiers:
        return None
    schedule = compute_fit_schedule(route.tolerance)
    if tiers == [DECIDER]:
        # A fit only places thresholds on its scores, so a second trial would waste the bets.
        schedule = () if race.gate_trials else (2 * schedule[0], *schedule[2:])
    if not any(race.tiers[tier].scored_count for tier in tiers):
        schedule = schedule[1:]
    elif race.gate_trials:
        # So few examples seldom improve on given scores, and a trial would spend the error budget.
        schedule = schedule[2:]
    # A fit that ran late also replaces the scheduled one that closely follows it.
    return next((count for count in schedule if count > 2 * race.fitted_count), None)
