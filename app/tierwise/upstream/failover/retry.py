"""The retry policy: which failures are retried, and after what delay."""

import math
import random
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from tierwise.core.commands import Call, Failure, FailureKind
from tierwise.upstream.failover.affinity import uses_vendor_state
from tierwise.upstream.transport import can_escalate

INITIAL_DELAY_S = 0.25
# With a longer `Retry-After`, the client receives the error and the header instead.
MAX_DELAY_S = 10.0
_MAX_DELAY_BEFORE_FALLBACK_S = 1.0


def is_transient(failure: Failure) -> bool:
    """Whether `failure` is a temporary upstream error, rather than an error in the request."""
    if failure.kind == FailureKind.STATUS:
        return failure.status in (408, 409, 429) or failure.status >= 500
    if failure.kind == FailureKind.MALFORMED:
        return failure.should_retry is not False
    return failure.kind in (FailureKind.CONNECTION, FailureKind.TIMEOUT)


def can_resend(call: Call, failure: Failure) -> bool:
    """Whether `call` may be sent again after `failure`, to the same deployment or another."""
    if failure.kind == FailureKind.UNSUPPORTED:
        return True  # it was not sent
    if (
        failure.kind == FailureKind.STATUS
        and failure.status in (400, 404)
        and uses_vendor_state(call.request)
    ):
        return True  # nothing ran, and another deployment's account may hold the state
    if call.request.constraints.effect:
        return False  # the provider may have run the hosted tool already, whatever the failure
    return failure.is_endpoint_error and not (
        failure.kind == FailureKind.TIMEOUT and can_escalate(call)
    )


def compute_delay_s(call: Call, failure: Failure, retry_count: int) -> float | None:
    """Return the delay before a retry on the same deployment, or None for no retry."""
    # A call that timed out may be billed.
    if (
        not is_transient(failure)
        or failure.kind == FailureKind.TIMEOUT
        or failure.should_retry is False
    ):
        return None
    if can_escalate(call):
        # Escalation replaces the retry, except that a pooled connection may have been stale.
        return 0 if failure.kind == FailureKind.CONNECTION and not retry_count else None
    if failure.retry_after_s is not None:
        max_delay_s = _MAX_DELAY_BEFORE_FALLBACK_S if call.has_fallback else MAX_DELAY_S
        return failure.retry_after_s if failure.retry_after_s <= max_delay_s else None
    return min(INITIAL_DELAY_S * 2.0**retry_count, MAX_DELAY_S) * random.uniform(0.75, 1)


def parse_should_retry(headers: Mapping[str, str]) -> bool | None:
    return {"true": True, "false": False}.get(headers.get("x-should-retry", ""))


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """`retry-after-ms` takes precedence over `Retry-After`, which holds seconds or a date."""
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif (value := headers["retry-after"])[:1].isalpha():
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except KeyError, ValueError, OverflowError:
        return None
    return max(0.0, seconds) if math.isfinite(seconds) else None
