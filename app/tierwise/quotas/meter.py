"""One process's usage of one quota in one period. It grants only what it has claimed."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from tierwise.core.client import ApiClient, BudgetPeriod
from tierwise.core.units import DAY_S
from tierwise.store.claims import QuotaClaim, QuotaUsage

QuotaKind = Literal["requests", "tokens", "money"]

# Money is counted in integer nanodollars, so that every store computes the same sums.
UNITS_PER_USD = 10**9

_MAX_TIMESTAMP = 2.0**40
# A process prefetches quota, so that its next requests need not wait for a store:
# a small share of the free amount, and only while the key is in use.
_PREFETCH_DIVISOR = 16
_PREFETCH_TTL_S = 5.0
_MAX_PREFETCH_REQUESTS: dict[QuotaKind, int] = {"requests": 1000, "tokens": 1000, "money": 16}


def resolve_meter(client: ApiClient, kind: QuotaKind, now: float) -> tuple[str, float]:
    """Return the name of the current meter, and the end of its period."""
    ends_at = (
        _compute_period_end(client.budget_per, now) if kind == "money" else (now // 60 + 1) * 60
    )
    label = client.budget_per if kind == "money" else kind
    return f"{client.id[:20]}:{label}:{ends_at:.0f}", ends_at


def _compute_period_end(period: BudgetPeriod, now: float) -> float:
    if period == "ever":
        return _MAX_TIMESTAMP
    if period == "day":
        return (now // DAY_S + 1) * DAY_S
    today = datetime.fromtimestamp(now, UTC)
    month_start = datetime(today.year, today.month, 1, tzinfo=UTC)
    return (month_start + timedelta(days=31)).replace(day=1).timestamp()


@dataclass(eq=False)
class QuotaReservation:
    """The amount that one request has reserved."""

    meter: QuotaMeter
    amount: int = 0


@dataclass(eq=False)
class QuotaWaiter:
    reservation: QuotaReservation
    min_amount: int
    max_amount: int
    deadline: float
    future: asyncio.Future[bool]


class QuotaMeter:
    def __init__(self, name: str, key: str, kind: QuotaKind, ends_at: float) -> None:
        self.name, self.key, self.kind, self.ends_at = name, key, kind, ends_at
        self.limit = self.used = self.reserved = self.claimed = 0
        self.remote_usage = QuotaUsage()
        self.waiters: list[QuotaWaiter] = []
        self.confirmed_usage = QuotaUsage()  # what every store has confirmed
        self._last_amount, self._last_at = 1, 0.0

    @property
    def available(self) -> int:
        return self.claimed - self.used - self.reserved

    @property
    def unspent(self) -> int:
        return self.limit - self.remote_usage.used - self.used

    @property
    def is_idle(self) -> bool:
        return (
            not self.waiters
            and self.confirmed_usage == QuotaUsage(self.used, self.used)
            and not self.reserved
        )

    def grant_amount(self, reservation: QuotaReservation, amount: int, now: float) -> None:
        reservation.amount += amount
        self.reserved += amount
        self._last_amount, self._last_at = max(amount, 1), now

    def commit_usage(self, reservation: QuotaReservation, used: int) -> None:
        self.reserved -= reservation.amount
        self.used += used
        reservation.amount = 0

    def compute_prefetch(self, now: float) -> int:
        if now - self._last_at > _PREFETCH_TTL_S:
            return 0
        free = max(0, self.limit - self.remote_usage.claimed - self.used - self.reserved)
        requests = free // _PREFETCH_DIVISOR // self._last_amount
        return min(requests, _MAX_PREFETCH_REQUESTS[self.kind]) * self._last_amount

    def build_claim(self, now: float) -> QuotaClaim:
        """Also lowers `claimed` now, before a store can grant the surplus to another process."""
        local_amount = self.used + self.reserved
        free = self.limit - self.remote_usage.claimed - local_amount
        # Processes that each held a partial claim would starve one another.
        eligible_waiters = (
            w for w in self.waiters if min(w.max_amount, self.unspent) <= free or now > w.deadline
        )
        requested = (
            local_amount
            + sum(waiter.max_amount for waiter in eligible_waiters)
            + self.compute_prefetch(now)
        )
        max_amount = max(local_amount, min(requested, self.limit - self.remote_usage.used))
        self.claimed = max(local_amount, min(self.claimed, max_amount))
        return QuotaClaim(
            self.key, self.name, self.limit, self.used, self.claimed, max_amount, self.ends_at
        )

    def resolve_waiters(self, requested_at: float, waiters: list[QuotaWaiter], now: float) -> None:
        """Grant or refuse `waiters`. One blocked only by other reservations keeps waiting."""
        for waiter in waiters:
            if waiter.future.done():
                continue
            is_overdue, amount = (
                requested_at > waiter.deadline,
                min(waiter.max_amount, self.available),
            )
            if amount >= waiter.min_amount and (
                is_overdue or amount >= min(waiter.max_amount, self.unspent)
            ):
                self.grant_amount(waiter.reservation, amount, now)
                waiter.future.set_result(True)
            elif is_overdue or self.unspent < waiter.min_amount:
                waiter.future.set_result(False)
        self.waiters = [waiter for waiter in self.waiters if not waiter.future.done()]
