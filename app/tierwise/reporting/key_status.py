"""The limits and usage of each client key."""

import time

from msgspec import Struct

from tierwise.core.client import BudgetPeriod
from tierwise.quotas.meter import UNITS_PER_USD, resolve_meter
from tierwise.store import claims, keys, tallies
from tierwise.store.claims import QuotaUsage
from tierwise.store.engine.database import Database
from tierwise.store.ledger import KEY_TALLY_SCOPE
from tierwise.store.tallies import Measure


class KeyBudget(Struct):
    usd: float
    per: BudgetPeriod
    spent_usd: float  # in the current period
    reserved_usd: float
    max_tokens: int


class KeyStatus(Struct):
    name: str
    hint: str
    created_at: float
    revoked_at: float | None
    routes: tuple[str, ...]
    store_text: bool
    requests_per_minute: int | None
    tokens_per_minute: int | None
    budget: KeyBudget | None
    requests: int
    tokens: int
    spent_usd: float
    shared: tuple[str, ...] = ()


def read_spending(database: Database) -> list[KeyStatus]:
    now = time.time()
    with database.open_connection() as connection:
        stored, usage_by_meter = (
            keys.list_keys(connection),
            claims.read_quota_usage(connection, now),
        )
        sums = tallies.read_totals(connection, KEY_TALLY_SCOPE)
    statuses = []
    for key in stored:
        client, budget = key.client, None
        if client.budget_usd is not None:
            usage = usage_by_meter.get(resolve_meter(client, "money", now)[0], QuotaUsage())
            spent, reserved = (
                usage.used / UNITS_PER_USD,
                (usage.claimed - usage.used) / UNITS_PER_USD,
            )
            budget = KeyBudget(
                client.budget_usd, client.budget_per, spent, reserved, client.max_tokens
            )
        statuses.append(
            KeyStatus(
                name=client.name,
                hint=key.hint,
                created_at=key.created_at,
                revoked_at=key.revoked_at,
                routes=client.routes,
                store_text=client.store_text,
                requests_per_minute=client.requests_per_minute,
                tokens_per_minute=client.tokens_per_minute,
                budget=budget,
                requests=round(sums[Measure.KEY_REQUESTS][client.name]),
                tokens=round(sums[Measure.KEY_TOKENS][client.name]),
                spent_usd=sums[Measure.KEY_USD][client.name],
                shared=client.shared,
            )
        )
    return statuses
