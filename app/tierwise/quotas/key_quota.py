"""One request's reservations against its key's rate limits and budget."""

import math
import time

from tierwise.core.client import ApiClient
from tierwise.core.errors import RequestError
from tierwise.core.formatting import format_timestamp, format_usd
from tierwise.quotas.meter import UNITS_PER_USD, QuotaKind, QuotaReservation
from tierwise.quotas.meter_pool import QuotaManager

_NO_RETRY_HEADERS = {"x-should-retry": "false"}


class KeyQuota:
    """Each method does nothing for a limit that the key lacks, and raises 429 past a limit."""

    def __init__(self, quota_manager: QuotaManager, client: ApiClient) -> None:
        self._quota_manager = quota_manager
        self._client = client
        self._reservations: dict[QuotaKind, QuotaReservation] = {}

    async def count_request(self) -> None:
        if limit := self._client.requests_per_minute:
            await self._reserve_rate("requests", limit, 1)

    async def reserve_tokens(self, token_count: int) -> None:
        if limit := self._client.tokens_per_minute:
            await self._reserve_rate("tokens", limit, token_count)

    async def reserve_cost(self, min_cost: int, max_cost: int) -> int:
        """Reserve from `min_cost` to `max_cost` meter units, and return the amount."""
        if self._client.budget_usd is None:
            return 0
        reservation = self._reservations["money"] = self._quota_manager.create_reservation(
            self._client, "money", round(self._client.budget_usd * UNITS_PER_USD)
        )
        if max_cost and not await self._quota_manager.reserve_amount(
            reservation, min_cost, max_cost
        ):
            raise self._build_budget_error(reservation, min_cost)
        return reservation.amount

    def commit_totals(self, cost_usd: float, token_count: int) -> None:
        """Charge the actual usage, and release the rest of each reservation."""
        # A request is still reserved only if its task was cancelled just after the grant.
        if (reservation := self._reservations.get("requests")) and reservation.amount:
            self._quota_manager.commit_usage(reservation, 1)
        if reservation := self._reservations.get("money"):
            self._quota_manager.commit_usage(reservation, round(cost_usd * UNITS_PER_USD))
        if reservation := self._reservations.get("tokens"):
            self._quota_manager.commit_usage(reservation, token_count)

    async def _reserve_rate(self, kind: QuotaKind, limit: int, amount: int) -> None:
        description = f"The key {self._client.name!r} is limited to {limit:,} {kind} a minute"
        if amount > limit:
            message = f"{description}, and this request alone may take {amount:,}."
            raise RequestError(
                message, status=429, code="rate_limit_exceeded", headers=_NO_RETRY_HEADERS
            )
        reservation = self._reservations[kind] = self._quota_manager.create_reservation(
            self._client, kind, limit
        )
        if not await self._quota_manager.reserve_amount(reservation, amount, amount):
            retry_after_s = max(1, math.ceil(reservation.meter.ends_at - time.time()))
            message, headers = (
                f"{description}; try again in {retry_after_s} s.",
                {"retry-after": str(retry_after_s)},
            )
            raise RequestError(message, status=429, code="rate_limit_exceeded", headers=headers)
        if kind == "requests":
            self._quota_manager.commit_usage(reservation, 1)

    def _build_budget_error(self, reservation: QuotaReservation, required: int) -> RequestError:
        meter, client = reservation.meter, self._client
        remaining = max(0, meter.unspent)
        message = (
            f"The key {client.name!r} has {format_usd(remaining / UNITS_PER_USD)} left "
            f"of its budget of {format_usd(meter.limit / UNITS_PER_USD)}, "
            f"and this request could cost {format_usd(required / UNITS_PER_USD)}."
        )
        if remaining >= required:
            message += " Other requests have reserved what is left."
        if client.budget_per != "ever":
            message += f" The budget starts again at {format_timestamp(meter.ends_at)}."
        return RequestError(
            message, status=429, code="insufficient_quota", headers=_NO_RETRY_HEADERS
        )
