"""`DeploymentPool`: sends a call to a model's deployments, with failover and retries."""

import asyncio
import time
from collections.abc import Sequence

from tierwise.core.commands import Call, CallPurpose, Failure, FailureKind
from tierwise.core.response import ModelResponse
from tierwise.upstream.deployment import Deployment
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.failover import retry
from tierwise.upstream.failover.affinity import (
    AffinityKeys,
    compute_affinity_keys,
    find_response_id,
    uses_vendor_state,
)
from tierwise.upstream.failover.balancer import LoadBalancer
from tierwise.upstream.failover.hang_detector import HangDetector
from tierwise.upstream.transport import SendResult

_CIRCUIT_OPEN = Failure(
    FailureKind.CIRCUIT_OPEN,
    "its circuit breaker is open after repeated failures or a Retry-After",
    503,
)
_NO_AFFINITY = AffinityKeys()

# The latest failure of each deployment that a call was sent to.
type _Failures = dict[Deployment, Failure]


class DeploymentPool:
    def __init__(self, deployments: Sequence[Deployment], has_fallback: bool = False) -> None:
        self.deployments = tuple(deployments)
        self.primary = self.deployments[0]
        self._balancer = LoadBalancer(deployments) if len(deployments) > 1 else None
        is_monitored = self._balancer or has_fallback or self.primary.model.first_byte_timeout_s
        self._hang_detector = HangDetector(deployments, has_fallback) if is_monitored else None

    async def send_call(self, call: Call, live: bool, record: DispatchRecord) -> SendResult:
        """Try each available deployment, then retry, then try those with an open breaker."""
        keys = compute_affinity_keys(call.request) if self._balancer else _NO_AFFINITY
        failures: _Failures = {}
        raw_headers = {}
        retry_count = 0
        deployment = self._select_available(call, keys, failures) or self._select_blocked(
            call, failures
        )
        if deployment is None:
            return _CIRCUIT_OPEN
        if call.is_best_effort:
            record.pricing = deployment.pricing
            return await deployment.send_call(call, live, record)
        while True:
            record.pricing, record.raw_headers = deployment.pricing, ()
            if self._hang_detector:
                result = await self._hang_detector.send_call(deployment, call, live, record)
            else:
                result = await deployment.send_call(call, live, record)
            if not isinstance(result, Failure):
                deployment.success_count += 1
                deployment.breaker.record_success()
                if self._balancer:
                    self._record_served_call(deployment, call, keys, result, failures)
                return result

            failures[deployment], raw_headers[deployment] = result, record.raw_headers
            if result.kind == FailureKind.TIMEOUT:
                record.timed_out += (deployment.pricing,)
            deployment.failure_count += result.is_endpoint_error
            if self._balancer and retry.is_transient(result):
                deployment.breaker.record_failure(time.monotonic(), result.retry_after_s)
            if not retry.can_resend(call, result):
                break
            successor = self._select_available(call, keys, failures)
            if not successor and (planned := _plan_retry(call, failures, retry_count)):
                delay_s, successor = planned
                await asyncio.sleep(delay_s)
                retry_count += 1
            if not (successor := successor or self._select_blocked(call, failures)):
                # Another deployment's 404 or unsupported feature must not hide an outage.
                deployment = max(reversed(failures), key=lambda d: _rank_failure(failures[d]))
                break
            deployment = successor
            record.retried += (result,)

        failure = failures[deployment]
        record.pricing, record.raw_headers = deployment.pricing, raw_headers[deployment]
        if not self._balancer and retry.is_transient(failure):
            # With one deployment, a call and its retries count as one failure.
            deployment.breaker.record_failure(time.monotonic(), failure.retry_after_s)
        return failure

    def _select_available(
        self, call: Call, keys: AffinityKeys, failures: _Failures
    ) -> Deployment | None:
        """Return an untried deployment whose breaker admits a call, or None."""
        if not self._hang_detector and (
            call.purpose == CallPurpose.ANSWER or not self.primary.breaker.paused_until
        ):
            return None if failures else self.primary
        now, candidates = time.monotonic(), []
        for deployment in self.deployments:
            if deployment in failures or deployment.breaker.is_paused(now):
                continue
            if self._hang_detector and deployment.is_hung:
                deployment.breaker.admit_call(now)
                self._hang_detector.probe_recovery(deployment, call)
            elif not (deployment.breaker.is_open and deployment.unanswered_calls):
                candidates.append(deployment)
        if not candidates:
            return None
        selected = candidates[0]
        if self._balancer:
            is_stateful = uses_vendor_state(call.request)
            selected = self._balancer.select_deployment(candidates, keys, is_stateful, now)
        selected.breaker.admit_call(now)
        return selected

    def _select_blocked(self, call: Call, failures: _Failures) -> Deployment | None:
        """A client's call that has no next tier and no fallback bypasses the breakers."""
        if call.purpose != CallPurpose.ANSWER or call.has_fallback:
            return None
        untried = (d for d in self.deployments if d not in failures)
        eligible = (d for d in untried if not (d.is_hung and failures))
        return min(eligible, key=lambda d: (d.is_hung, d.breaker.paused_until), default=None)

    def _record_served_call(
        self,
        deployment: Deployment,
        call: Call,
        keys: AffinityKeys,
        result: SendResult,
        failures: _Failures,
    ) -> None:
        assert self._balancer
        self._balancer.record_assignment(keys.conversation, deployment)
        if call.request.dialect == "responses":
            assert not isinstance(result, Failure)
            data = result.body if isinstance(result, ModelResponse) else result[1]
            self._balancer.record_assignment(find_response_id(data or b""), deployment)
        if uses_vendor_state(call.request):
            return
        # The request was valid, so a 401 or 404 from another deployment is that one's fault.
        for failed, failure in failures.items():
            if failure.is_endpoint_error and not retry.is_transient(failure):
                failed.breaker.record_failure(time.monotonic(), failure.retry_after_s)


def _rank_failure(failure: Failure) -> tuple[bool, bool]:
    return retry.is_transient(failure), failure.kind != FailureKind.UNSUPPORTED


def _plan_retry(
    call: Call, failures: _Failures, retry_count: int
) -> tuple[float, Deployment] | None:
    """Return the shortest delay after which a deployment may be retried, and that deployment."""
    options = [
        (delay_s, deployment)
        for deployment, failure in failures.items()
        if retry_count < deployment.model.retries and not deployment.breaker.is_open
        if (delay_s := retry.compute_delay_s(call, failure, retry_count)) is not None
    ]
    return min(options, key=lambda option: option[0], default=None)
