"""Decides whether a draft is profitable in a long conversation with cached prompts.

The last tier reads the history at a fraction of its price, and pays for the turns that it missed
when it next responds. So an accepted draft saves far less than the prices suggest, and a rejected
one is paid for on top.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

from cachetools import FIFOCache
from msgspec import Struct

from tierwise.core.decision import AttemptReason, Decision
from tierwise.core.request import ChatMessage, Request
from tierwise.core.response import Usage
from tierwise.routing.prefix_cache import CACHE_TTL_S
from tierwise.tiers.base import Tier

MIN_CACHED_TOKENS = 1024
# Unprofitable drafts may add this share to the cost of a conversation of typical length.
# They measure the acceptance rate, and cost least early, while the cheap tier's cache is warm.
EXPLORATION_COST_SHARE, TYPICAL_TURN_COUNT = 0.018, 30

_AMORTIZATION_TURNS = 10
_MAX_LOOKBACK_TURNS = 32
_MAX_STORED_TURNS = 20_000

UsagePricer = Callable[[Usage], float]


class _AcceptanceCounts(Struct, frozen=True):
    """Exponentially decayed counts of drafts."""

    accepted_count: float = 0.0
    draft_count: float = 0.0

    def estimate_rate(self, prior: float) -> float:
        return (self.accepted_count + 2 * prior) / (self.draft_count + 2)

    def add_result(self, is_accepted: bool) -> _AcceptanceCounts:
        return _AcceptanceCounts(self.accepted_count + is_accepted, self.draft_count + 1)

    def apply_decay(self, weight: float) -> _AcceptanceCounts:
        return _AcceptanceCounts(weight * self.accepted_count, weight * self.draft_count)


class _PromptCacheState(Struct, frozen=True):
    """One model's prompt cache for a conversation."""

    tokens: int = 0
    updated_at: float = 0.0
    is_enabled: bool = True  # until an expected cache hit misses

    def get_cached_tokens(self, now: float) -> int:
        return self.tokens if self.is_enabled and now - self.updated_at < CACHE_TTL_S else 0

    def predict_usage(self, prompt: int, completion: int, now: float) -> Usage:
        cached = min(self.get_cached_tokens(now), prompt)
        return Usage(prompt, completion, cached, cache_written=(prompt - cached) * self.is_enabled)

    def apply_usage(self, usage: Usage, now: float) -> _PromptCacheState:
        is_miss = not self.is_enabled or self.get_cached_tokens(now) > 0
        return _PromptCacheState(
            usage.prompt, now, bool(usage.cached or usage.cache_written) or not is_miss
        )


class _ConversationState(Struct, frozen=True):
    """A conversation's state after one turn."""

    caches: dict[str, _PromptCacheState] = {}
    acceptance_counts: dict[str, _AcceptanceCounts] = {}
    # The last tier's cache, had it served every turn.
    baseline_cache: _PromptCacheState = _PromptCacheState()
    token_offset: int = 0  # billed prompt tokens minus estimated prompt tokens
    completion_tokens: int = 0
    baseline_usd: float = 0.0
    spent_usd: float = 0.0
    turn_count: int = 0


class ConversationTracker:
    """One route's recent conversations in this process. It stores no text."""

    def __init__(self, last: str, prices: Mapping[str, UsagePricer]) -> None:
        self.last_model = last
        self.prices = prices
        self.acceptance_counts: defaultdict[str, _AcceptanceCounts] = defaultdict(_AcceptanceCounts)
        self._states: FIFOCache[int, _ConversationState] = FIFOCache(_MAX_STORED_TURNS)

    def begin_turn(self, client: str, request: Request, now: float) -> ConversationTurn | None:
        """Return None if prompt caching does not affect the request's cost."""
        if request.size_bytes < MIN_CACHED_TOKENS:  # a token takes at least one byte
            return None
        tokens, price = request.estimated_tokens, self.prices[self.last_model]
        if tokens < MIN_CACHED_TOKENS or price(Usage(tokens, 0, tokens)) >= price(Usage(tokens)):
            return None
        messages = request.messages
        first_message = next((_fingerprint_message(m) for m in messages if m.role == "user"), None)

        def compute_key(length: int) -> int:
            return hash((client, first_message, length, _fingerprint_message(messages[length - 1])))

        # An earlier request ended where each of the assistant's messages begins.
        ends = [
            index
            for index in range(len(messages) - 1, 0, -1)
            if messages[index].role == "assistant"
        ]
        state = next(
            filter(
                None, (self._states.get(compute_key(index)) for index in ends[:_MAX_LOOKBACK_TURNS])
            ),
            None,
        )
        return ConversationTurn(self, compute_key(len(messages)), state, tokens, now)

    def store_state(self, key: int, state: _ConversationState) -> None:
        self._states[key] = state


def _fingerprint_message(message: ChatMessage) -> tuple[object, ...]:
    text = message.text
    return message.tool_call_id, len(text), text[:200], text[-200:]


class ConversationTurn:
    """The `Selector` that skips a draft when the last tier's warm cache makes it unprofitable."""

    def __init__(
        self,
        tracker: ConversationTracker,
        key: int,
        state: _ConversationState | None,
        tokens: int,
        now: float,
    ) -> None:
        self._tracker, self._key, self._tokens, self._now = tracker, key, tokens, now
        self._is_first_turn = state is None
        self._previous_state = state or _ConversationState()

    def get_skip_reason(self, tier: Tier, request: Request) -> AttemptReason | None:
        return (
            None
            if tier.is_local or self.is_draft_profitable(tier.name)
            else AttemptReason.WARM_CACHE
        )

    def is_draft_profitable(self, tier: str) -> bool:
        tracker, state, now = self._tracker, self._previous_state, self._now
        last_cache = state.caches.get(tracker.last_model, _PromptCacheState())
        if self._is_first_turn or not last_cache.is_enabled:
            return True
        prompt, completion = self._tokens + state.token_offset, state.completion_tokens
        price, cheap_price = tracker.prices[tracker.last_model], tracker.prices[tier]
        draft_usd = cheap_price(
            state.caches.get(tier, _PromptCacheState()).predict_usage(prompt, completion, now)
        )
        acceptance_rate = state.acceptance_counts.get(tier, _AcceptanceCounts()).estimate_rate(
            tracker.acceptance_counts[tier].estimate_rate(0.5)
        )
        expiry_usd = self._estimate_expiry_cost(last_cache, acceptance_rate)
        baseline_usage = state.baseline_cache.predict_usage(prompt, completion, now)
        amortized_usd = draft_usd
        if acceptance_rate > 0.5 and state.caches.get(tier, _PromptCacheState()).is_enabled:
            # With a high acceptance rate, reading the missed turns is amortized over many drafts.
            amortized_usd = min(
                draft_usd, cheap_price(baseline_usage) + draft_usd / _AMORTIZATION_TURNS
            )
        # New tokens are only deferred: the last tier reads them when it next responds.
        if (
            acceptance_rate * (price(Usage(prompt, completion, cached=prompt)) - expiry_usd)
            > amortized_usd
        ):
            return True
        projected_usd = state.baseline_usd + max(0, TYPICAL_TURN_COUNT - state.turn_count) * price(
            baseline_usage
        )
        return (
            state.spent_usd + draft_usd + expiry_usd - state.baseline_usd
            <= EXPLORATION_COST_SHARE * projected_usd
        )

    def _estimate_expiry_cost(self, last_cache: _PromptCacheState, acceptance_rate: float) -> float:
        """Return the expected cost of the last tier's cache expiring if it skips this turn."""
        now, price = self._now, self._tracker.prices[self._tracker.last_model]
        cached_tokens, gap_s = (
            last_cache.get_cached_tokens(now),
            max(1.0, now - self._previous_state.baseline_cache.updated_at),
        )
        if not cached_tokens or last_cache.get_cached_tokens(now + gap_s):
            return 0.0
        reuse_probability = 1 - acceptance_rate ** max(1.0, CACHE_TTL_S / gap_s)
        lost_usd = price(Usage(cached_tokens, cache_written=cached_tokens)) - price(
            Usage(cached_tokens, cached=cached_tokens)
        )
        return float(reuse_probability * lost_usd)

    def record_outcome(self, decision: Decision, spent_usd: float) -> None:
        """Record the turn's outcome, for the conversation's next turn."""
        tracker, state, now, outcome = (
            self._tracker,
            self._previous_state,
            self._now,
            decision.served.outcome,
        )
        if outcome is None or outcome.response is None or not outcome.usage.prompt:
            return
        caches = dict(state.caches)
        counts_by_tier = {
            tier: counts.apply_decay(0.85) for tier, counts in state.acceptance_counts.items()
        }
        for attempt in decision.attempts:
            if attempt.outcome and attempt.outcome.response:
                tier, is_accepted = attempt.tier, attempt.reason == AttemptReason.ACCEPTED
                caches[tier] = caches.get(tier, _PromptCacheState()).apply_usage(
                    attempt.outcome.usage, now
                )
                if attempt.threshold is not None:
                    counts_by_tier[tier] = counts_by_tier.get(tier, _AcceptanceCounts()).add_result(
                        is_accepted
                    )
                    tracker.acceptance_counts[tier] = (
                        tracker.acceptance_counts[tier].apply_decay(0.98).add_result(is_accepted)
                    )
        usage, last_cache = (
            outcome.response.usage,
            caches.get(tracker.last_model, _PromptCacheState()),
        )
        is_cache_current = (
            self._is_first_turn
            or state.caches.get(tracker.last_model, _PromptCacheState()).updated_at
            == state.baseline_cache.updated_at
        )
        if is_cache_current and not decision.cheap:
            baseline_usd = outcome.cost_usd
        else:
            baseline_cache = _PromptCacheState(
                state.baseline_cache.tokens, state.baseline_cache.updated_at, last_cache.is_enabled
            )
            baseline_usd = tracker.prices[tracker.last_model](
                baseline_cache.predict_usage(usage.prompt, usage.completion, now)
            )
        tracker.store_state(
            self._key,
            _ConversationState(
                caches,
                counts_by_tier,
                _PromptCacheState(usage.prompt, now),
                usage.prompt - self._tokens,
                usage.completion,
                state.baseline_usd + baseline_usd,
                state.spent_usd + spent_usd,
                state.turn_count + 1,
            ),
        )
