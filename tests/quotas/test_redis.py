import asyncio

import pytest

from tests.quotas.conftest import build_config
from tests.support.programs import find_free_port
from tierwise.config.schema import Config
from tierwise.runtime.redis_client import RedisClient
from tierwise.service.diagnostics import run_diagnostics


def test_sampled_request_notifies_other_processes(replicas, redis):
    async def wait_for_notification():
        redis_client, notified = RedisClient(redis.url), asyncio.Event()
        listening = asyncio.create_task(redis_client.create_listener_job(notified.set).run())
        while redis.client.pubsub_numsub("tierwise:audits")[0][1] <= len(replicas):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert not notified.is_set()
        await asyncio.to_thread(replicas[0].post, model="audited")
        await notified.wait()
        listening.cancel()
        await asyncio.wait([listening])
        await redis_client.close()

    asyncio.run(asyncio.wait_for(wait_for_notification(), 60))


@pytest.fixture
def check(upstream, tmp_path):
    def run_redis_check(url):
        stores = {"redis": url, "database": f"sqlite:///{tmp_path}/tierwise.db"}
        results = asyncio.run(
            run_diagnostics(Config.model_validate(build_config(upstream) | stores))
        )
        return next(result for result in results if result.subject == "redis")

    return run_redis_check


def test_check_reports_redis_health(check, redis):
    assert check(redis.url).grade == "ok"
    with redis.suspend_server():
        assert check(redis.url).exit_status == 1
    for url, exit_status in {
        f"redis://:hunter2@127.0.0.1:{find_free_port()}": 1,
        f"redis://nobody:hunter2@127.0.0.1:{redis.port}": 1,
        "redis://:hunter2@127.0.0.1:port": 2,
        f"{redis.url}?pasword=hunter2": 2,
    }.items():
        result = check(url)
        assert (result.grade, result.exit_status) == ("FAIL", exit_status)
        assert "hunter2" not in result.message
