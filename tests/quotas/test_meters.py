"""Several processes' meters, in one event loop, over real stores."""

import asyncio
import random
from datetime import UTC, datetime

import pytest

from tests.quotas.conftest import build_config
from tierwise.config.schema import Config
from tierwise.core.client import ApiClient
from tierwise.core.request import Request
from tierwise.proxy.context import RequestContext
from tierwise.proxy.quota_reservation import RequestQuota
from tierwise.quotas.meter import resolve_meter
from tierwise.quotas.meter_pool import QuotaManager
from tierwise.routing.cascade import Gate, Policy
from tierwise.runtime.redis_client import RedisClient
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.store import claims, keys
from tierwise.store.engine.migrate import open_database
from tierwise.tiers.decider import Decider
from tierwise.upstream.http import open_session

LIMIT = 100_000


@pytest.mark.parametrize("with_redis", [False, True], ids=["alone", "redis"])
def test_random_requests_exhaust_budget_without_exceeding_it(database_url, with_redis, redis):
    database, rng = open_database(database_url), random.Random(4)
    client = ApiClient("team", id=keys.create_key(database, ApiClient("team"), 0))
    committed = peak = 0  # spent, and what the requests in flight could still spend

    async def send_requests(manager):
        nonlocal committed, peak
        while True:
            reservation, max_amount = (
                manager.create_reservation(client, "money", LIMIT),
                rng.randint(100, 500),
            )
            if not await manager.reserve_amount(reservation, 100, max_amount):
                return
            committed += reservation.amount
            peak = max(peak, committed)
            await asyncio.sleep(rng.random() / 200)
            used = rng.randint(0, reservation.amount)
            committed -= reservation.amount - used
            manager.commit_usage(reservation, used)

    async def run():
        redis_client = RedisClient(redis.url) if with_redis else None
        managers = [QuotaManager(database, redis_client) for _ in range(3)]
        jobs = [asyncio.create_task(manager.job.run()) for manager in managers]
        await asyncio.gather(*(send_requests(manager) for manager in managers * 5))
        for manager, job in zip(managers, jobs, strict=True):
            manager.job.request_stop()
            await job
            await manager.close()
        if redis_client:
            await redis_client.close()

    asyncio.run(run())
    assert 0.99 * LIMIT < committed <= peak <= LIMIT
    with database.open_connection() as connection:
        assert list(claims.read_quota_usage(connection, 0).values()) == [
            claims.QuotaUsage(committed, committed)
        ]


@pytest.mark.parametrize(
    ("per", "now", "end"),
    [
        ("day", "2028-02-28 23:59:59", "2028-02-29"),
        ("day", "2028-02-29 00:00:00", "2028-03-01"),
        ("month", "2028-01-31 12:00:00", "2028-02-01"),
        ("month", "2028-02-01 00:00:00", "2028-03-01"),
        ("month", "2028-12-31 23:59:59", "2029-01-01"),
    ],
)
def test_budget_resets_by_utc_calendar(per, now, end):
    now, end = (datetime.fromisoformat(t).replace(tzinfo=UTC).timestamp() for t in (now, end))
    client = ApiClient(budget_per=per)
    name, ends_at = resolve_meter(client, "money", now)
    assert ends_at == end
    assert (
        resolve_meter(client, "money", end - 1)[0] == name != resolve_meter(client, "money", end)[0]
    )


def test_competing_reservations_do_not_split_budget(tmp_path):
    database, client = open_database(f"sqlite:///{tmp_path}/tierwise.db"), ApiClient(id="team")

    async def run():
        managers = [QuotaManager(database, None) for _ in range(3)]
        first, *reservations = (
            manager.create_reservation(client, "money", 150) for manager in managers
        )

        async def start_reservation(index, reservation, amount):
            reserve_task = asyncio.create_task(
                managers[index].reserve_amount(reservation, amount, amount)
            )
            await asyncio.sleep(0)
            await managers[index].job.run_iteration()
            return reserve_task

        assert await (await start_reservation(0, first, 90))
        reserve_task = [await start_reservation(1, reservations[0], 100)]
        await managers[1].job.run_iteration()
        managers[0].commit_usage(first, 0)
        await managers[0].close()
        reserve_task.append(await start_reservation(2, reservations[1], 100))
        return [reservation.amount for reservation in reservations]

    assert asyncio.run(run()) == [0, 100]


def test_decider_tier_reserves_nothing(upstream, tmp_path):
    database = open_database(f"sqlite:///{tmp_path}/tierwise.db")
    question = Request.from_messages([{"role": "user", "content": "Hi"}])

    async def get_token_limit(gates):
        manager, client = QuotaManager(database, None), ApiClient(id=str(len(gates)), budget_usd=1)
        async with open_session() as session:
            runtime_config = RuntimeConfig(Config.model_validate(build_config(upstream)), session)
        route = runtime_config.routes["auto"]
        route.get_compiled_plan(None).get_policy = lambda group: Policy(gates, "large")
        quota = RequestQuota(
            manager, runtime_config, RequestContext(runtime_config, route, question, client)
        )
        sync_task = asyncio.create_task(manager.job.run())
        await quota.reserve_quota()
        sync_task.cancel()
        return quota.max_tokens

    decider = Gate("decider", Decider(), 0.5)
    assert 900 < asyncio.run(get_token_limit((decider,))) == asyncio.run(get_token_limit(()))
