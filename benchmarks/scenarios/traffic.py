"""Simulated responses, audited by the real sampler and monitored by the real detector."""

import copy
import math
from collections import deque
from random import Random
from typing import NamedTuple

from tierwise.core.audit_records import AuditSelection, Verdict
from tierwise.routing.sampling import SamplingFactors, SamplingRates, ScoreStratum, draw_selection
from tierwise.stats.detector import SURGE_MULTIPLIER, BreachDetector

TOLERANCE = 0.05
BASE_RATE = 0.032
LONG_RUN_REQUESTS = 312_500  # served responses, or 10,000 base audits

_LOW_SCORE_SHARE = 0.3
_LOW_SCORE, _HIGH_SCORE = 0.25, 0.75
_FACTORS_BY_SURGE = {surge: SamplingFactors(surge=surge) for surge in (1.0, SURGE_MULTIPLIER)}

Audit = tuple[AuditSelection, Verdict]


class TrafficProfile(NamedTuple):
    """Served responses, of which 30% have a low score and the rest a high score."""

    rates: SamplingRates
    low_score_risk: float
    high_score_risk: float

    @property
    def risk(self) -> float:
        return (
            _LOW_SCORE_SHARE * self.low_score_risk + (1 - _LOW_SCORE_SHARE) * self.high_score_risk
        )


def build_uniform_traffic(risk: float) -> TrafficProfile:
    return TrafficProfile(SamplingRates(rate=BASE_RATE), risk, risk)


def build_stratified_traffic(risk: float, low_score_rate: float = 0.06) -> TrafficProfile:
    """Low scores disagree three times as often. The mean audit rate stays `BASE_RATE`."""
    high_score_rate = (BASE_RATE - _LOW_SCORE_SHARE * low_score_rate) / (1 - _LOW_SCORE_SHARE)
    rates = SamplingRates(
        rate=high_score_rate, strata=(ScoreStratum(below=0.5, rate=low_score_rate),)
    )
    high_score_risk = risk / (1 + 2 * _LOW_SCORE_SHARE)
    return TrafficProfile(rates, 3 * high_score_risk, high_score_risk)


class AuditSampler:
    """Calls `draw_selection` only for requests whose random number is low enough for selection."""

    def __init__(self, traffic: TrafficProfile, factors: SamplingFactors, random: Random) -> None:
        scale = factors.pace * factors.surge
        low_stratum, high_stratum = (
            (score, risk, min(1.0, scale * traffic.rates.get_base_rate(score)))
            for score, risk in (
                (_LOW_SCORE, traffic.low_score_risk),
                (_HIGH_SCORE, traffic.high_score_risk),
            )
        )
        offered = _LOW_SCORE_SHARE * low_stratum[2] + (1 - _LOW_SCORE_SHARE) * high_stratum[2]
        self.low_score_stratum, self.high_score_stratum = low_stratum, high_stratum
        self.low_score_share = _LOW_SCORE_SHARE * low_stratum[2] / offered
        self.mean_gap = -1 / math.log1p(-offered)
        self.rates, self.factors, self.random = traffic.rates, factors, random.random

    def draw_audit(self) -> Audit | None:
        random = self.random
        score, risk, ceiling = (
            self.low_score_stratum if random() < self.low_score_share else self.high_score_stratum
        )
        selection = draw_selection(self.rates, self.factors, score, random() * ceiling)
        if selection is None:
            return None
        return selection, "disagree" if random() < risk else "agree"

    def draw_audits(self, count: int) -> list[Audit]:
        audits: list[Audit] = []
        while len(audits) < count:
            if audit := self.draw_audit():
                audits.append(audit)
        return audits


class SimulatedRoute:
    """Closes the loop: audits move the detector, whose surge moves the audit rate."""

    def __init__(
        self, random: Random, tolerance: float = TOLERANCE, lag: int = 0, weighted: bool = True
    ) -> None:
        self.random, self.tolerance, self.lag, self.weighted = random, tolerance, lag, weighted
        self.detector = BreachDetector()
        self.served = 0
        self.audits: list[Audit] = []  # those whose result has been applied
        self.pending: deque[tuple[int, Audit]] = deque()

    def copy_state(self) -> SimulatedRoute:
        """Return a copy with the same state and an empty audit history."""
        other = copy.copy(self)
        other.audits, other.pending = [], self.pending.copy()
        return other

    def serve_until_page(self, traffic: TrafficProfile, requests: int) -> bool:
        """Serve `requests` more responses. On a page, stop early and return True."""
        samplers = {
            surge: AuditSampler(traffic, _FACTORS_BY_SURGE[surge], self.random)
            for surge in _FACTORS_BY_SURGE
        }
        random, pending, tolerance = self.random.random, self.pending, self.tolerance
        now, end, detector = self.served, self.served + requests, self.detector
        while not detector.open:
            if pending and pending[0][0] <= now:
                selection, verdict = audit = pending.popleft()[1]
                self.audits.append(audit)
                weight = selection.weight if self.weighted else 1.0
                detector = detector.apply_audit(verdict, weight, selection.surge, tolerance)
                continue
            if now == end:
                break
            sampler = samplers[detector.get_surge_multiplier(tolerance)]
            now += 1 + int(-math.log(1 - random()) * sampler.mean_gap)
            # Gaps are geometric, so memoryless: one that a result interrupts is redrawn.
            horizon = pending[0][0] if pending and pending[0][0] < end else end
            if now > horizon:
                now = horizon
            elif offered := sampler.draw_audit():
                pending.append((now + self.lag, offered))
        self.served, self.detector = now, detector
        return detector.open

    def serve_through_pages(self, traffic: TrafficProfile, requests: int) -> None:
        end = self.served + requests
        while self.serve_until_page(traffic, end - self.served):
            self.detector = BreachDetector(tokens=self.detector.tokens)
