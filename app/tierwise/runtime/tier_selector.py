"""Builds each request's selectors and cascade from the capabilities of a route's upstreams."""

import dataclasses
import time
from collections.abc import Mapping

from msgspec.structs import replace

from tierwise.core.commands import Call, CallPurpose, Flow
from tierwise.core.decision import Decision
from tierwise.core.request import NO_CONSTRAINTS, Request, encode_raw
from tierwise.dialects.conversion import matches_issuer
from tierwise.dialects.provenance import UNSTORED_ISSUER
from tierwise.dialects.responses.request import is_stored
from tierwise.routing.cascade import Policy, run_cascade
from tierwise.routing.conversations import ConversationTracker, ConversationTurn
from tierwise.routing.deadline import apply_deadline
from tierwise.routing.eligibility import Eligibility, reject_request
from tierwise.routing.route import Route
from tierwise.routing.selector import Selector
from tierwise.upstream.client import Upstream


class TierSelector:
    """Selects the tiers of one route that a request may use."""

    def __init__(self, route: Route, upstreams: Mapping[str, Upstream]) -> None:
        self._route = route
        self._upstreams = upstreams
        tiers = {tier.model: upstreams[tier.model] for tier in route.model_tiers}
        targets = {name: tier.model.targets for name, tier in tiers.items()}
        self._issuers_by_api = {
            t.api: t.issuer for tier_targets in targets.values() for t in tier_targets
        }
        self._last_targets = targets[route.last_model]
        last_issuers = {target.issuer for target in self._last_targets}
        self._last_tier_stores = any(target.api == "responses" for target in self._last_targets)
        # A response that one of these tiers stores cannot be continued by the last tier.
        self._foreign_storage_tiers = {
            name
            for name, tier_targets in targets.items()
            if any(t.api == "responses" and t.issuer not in last_issuers for t in tier_targets)
        }
        # Without restrictions, the last tier supports the same requests as a reference.
        self._references_to_check = [
            model
            for model in route.reference_models
            if model != route.last_model
            or any(target.restrictions for target in self._last_targets)
        ]
        prices = {name: tier.pricing.compute_cost for name, tier in tiers.items()}
        self._conversations = ConversationTracker(route.last_model, prices)

    def resolve_issuer(self, request: Request) -> Request:
        """Return `request` with the default issuer of its items that have no provenance mark."""
        constraints = request.constraints
        if not constraints.reasoning_issuers and constraints.stored_at is None:
            return request
        default_issuer = self._issuers_by_api.get(request.dialect, UNSTORED_ISSUER)
        request = dataclasses.replace(
            request, constraints=replace(constraints, home=default_issuer)
        )
        signer = constraints.signed_by
        if signer is not None and not any(
            matches_issuer(t, request, signer) for t in self._last_targets
        ):
            # A cheap provider's signature is no constraint: others get the history without it.
            request.constraints = replace(request.constraints, signed_by=None)
        return request

    def is_auditable(self, request: Request) -> bool:
        """Return whether `request` may be stored, and most references support it."""
        if not request.is_auditable:
            return False
        if not self._references_to_check:
            return True
        request = self.resolve_issuer(request)
        calls = (Call(model, request, CallPurpose.REFERENCE) for model in self._references_to_check)
        blocked_count = sum(bool(self._upstreams[c.model].get_unsupported_reason(c)) for c in calls)
        return 2 * blocked_count < len(self._route.reference_models)

    def build_flow(
        self, policy: Policy, request: Request, client: str
    ) -> tuple[Flow[Decision], ConversationTurn | None]:
        if not policy.gates and request.constraints is NO_CONSTRAINTS:
            return run_cascade(policy, request), None
        request = self.resolve_issuer(request)
        is_stateful = bool(self._foreign_storage_tiers) and is_stored(request)
        if is_stateful and not self._last_tier_stores:
            # The last tier stores nothing, so no tier of this route may.
            request, is_stateful = _disable_storage(request), False
        if policy.gates or request.constraints.stored_at is not None:
            last_call = Call(policy.last, request, CallPurpose.ANSWER)
            if reason := self._upstreams[policy.last].get_unsupported_reason(last_call):
                return reject_request(policy.last, request, reason), None
        if not policy.gates:
            return run_cascade(policy, request), None

        stateful_tiers = self._foreign_storage_tiers if is_stateful else ()
        selectors: list[Selector] = [
            Eligibility(self._upstreams, self.is_auditable(request), stateful_tiers)
        ]
        if turn := self._conversations.begin_turn(client, request, time.monotonic()):
            selectors.append(turn)
        flow = run_cascade(policy, request, selectors)
        if max_hold_s := self._route.max_hold_s:
            flow = apply_deadline(flow, max_hold_s, time.monotonic)
        return flow, turn


def _disable_storage(request: Request) -> Request:
    return dataclasses.replace(request, fields={**request.fields, "store": encode_raw(False)})
