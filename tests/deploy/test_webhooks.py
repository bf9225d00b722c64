"""Delivery from the stored events, with notifiers that simulate separate processes."""

import asyncio
import base64
import time
from contextlib import closing

import pytest
import yaml
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.programs import find_free_port
from tests.support.proxy import run_tierwise, write_config
from tierwise.config.load import ConfigSource
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.reporting.webhook_status import read_backlogs
from tierwise.store import deliveries
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.upstream.http import open_session
from tierwise.workers.notifier import (
    MAX_EVENT_AGE_S,
    WebhookNotifier,
    build_receivers,
)

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
HOOK = {"url_env": "HOOK_URL", "secret_env": "HOOK_SECRET"}


class Installation:
    def __init__(self, database, values):
        self.database, self.values = database, values
        self.configure()

    def configure(self, **hook):
        self.config = Config.model_validate(self.values | {"webhooks": {"chat": HOOK | hook}})

    def insert_event(self, kind, message="Text.", route="auto", age_s=0):
        row = {"route": route, "kind": kind, "message": message, "evidence": '{"audits": 7}'}
        self.execute(tables.events.insert().values(at=time.time() - age_s, **row))

    def execute(self, statement):
        with self.database.begin_transaction() as connection:
            connection.execute(statement)

    def run_notifiers(self, processes=1, rounds=4):
        """Run new notifiers, whose only state is the database."""

        async def run_notifier():
            async with open_session() as session:
                notifier = WebhookNotifier(self.database, session)
                notifier.apply_config(self.config)
                for _ in range(rounds):
                    assert await notifier.job.run_iteration()

        async def run_concurrently():
            await asyncio.gather(*(run_notifier() for _ in range(processes)))

        asyncio.run(run_concurrently())

    def clear_backoff(self):
        self.execute(tables.deliveries.update().values(available_at=0))

    @property
    def wait_s(self):
        with self.database.open_connection() as connection:
            rows = connection.execute(tables.deliveries.select())
            return max(row.available_at for row in rows) - time.time()

    @property
    def backlog(self):
        return read_backlogs(self.database, self.config)["chat"]


@pytest.fixture
def installation(configured, database_url, receiver, monkeypatch):
    monkeypatch.setenv("HOOK_URL", f"{receiver.url}/services/hidden-token")
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    values = configured()
    values["routes"]["other"] = values["routes"]["auto"]
    with closing(open_database(database_url)) as database:
        yield Installation(database, values)


def get_event_kinds(receiver):
    return [post.json["event"]["kind"] for post in receiver.posts]


def test_events_are_delivered_once_in_order_across_processes(installation, receiver):
    for kind in ["breach", "learning", "resolved"] * 4:
        installation.insert_event(kind)
    installation.run_notifiers(processes=4, rounds=6)
    installation.run_notifiers(rounds=12)
    assert get_event_kinds(receiver) == ["breach", "resolved"] * 4
    assert len({post.headers["webhook-id"] for post in receiver.posts}) == 8
    assert installation.backlog == deliveries.WebhookBacklog(0, 0)


def test_message_is_signed_and_escaped(installation, receiver):
    message = "<!channel> <https://example.com|*here*> & é"
    installation.values["simulated"] = True
    installation.configure()
    installation.insert_event("breach", message)
    installation.run_notifiers()
    [post] = receiver.posts
    body = Webhook(SECRET).verify(post.body, post.headers)
    assert body["text"] == (
        "tierwise (simulated), route auto: breach. "
        "&lt;!channel&gt; &lt;https://example.com|*here*&gt; &amp; é"
    )
    assert body["mrkdwn"] is False
    assert (body["event"]["message"], body["event"]["evidence"]) == (message, {"audits": 7})
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(post.body.replace(b"breach", b"sighted"), post.headers)


def test_message_names_the_workload_by_id(installation, receiver):
    row = {"route": "auto", "kind": "breach", "message": "Text.", "evidence": "{}"}
    installation.execute(tables.events.insert().values(at=time.time(), workload="w-1a2b", **row))
    installation.run_notifiers()
    [post] = receiver.posts
    assert post.json["text"] == "tierwise, route auto, workload w-1a2b: breach. Text."
    assert post.json["event"]["workload"] == "w-1a2b"


def test_failed_delivery_is_retried_in_order_across_restarts(installation, receiver):
    receiver.responses += [(429, {"retry-after": "200"}), (307, {"location": receiver.url})]
    installation.insert_event("breach", age_s=30)
    installation.insert_event("resolved")
    installation.run_notifiers()
    assert get_event_kinds(receiver) == ["breach"]
    assert 100 < installation.wait_s <= 200
    assert installation.backlog.oldest_pending_s >= 30
    for _ in range(2):
        installation.clear_backoff()
        installation.run_notifiers(rounds=1)
    installation.run_notifiers()
    assert [post.status for post in receiver.posts] == [429, 307, 200, 200]
    assert get_event_kinds(receiver) == ["breach"] * 3 + ["resolved"]
    assert len({(p.path, p.headers["webhook-id"]) for p in receiver.posts[:3]}) == 1


def test_undeliverable_event_is_dropped_and_counted(installation, receiver):
    installation.run_notifiers(rounds=1)
    receiver.responses.append((400, {}))
    installation.insert_event("blind", age_s=MAX_EVENT_AGE_S + 1)
    installation.insert_event("sighted")
    installation.insert_event("breach")
    installation.run_notifiers()
    assert (get_event_kinds(receiver), installation.backlog.dropped) == (["sighted", "breach"], 2)


def test_event_is_redelivered_after_lease_expiry(installation, receiver):
    installation.run_notifiers(rounds=1)
    installation.insert_event("breach")
    with installation.database.begin_transaction() as connection:
        delivery = deliveries.claim_delivery(
            connection, "chat", "auto", time.time(), time.time() + 600
        )
    installation.run_notifiers()
    assert not receiver.posts
    installation.clear_backoff()
    installation.insert_event("resolved")
    installation.run_notifiers()
    with installation.database.begin_transaction() as connection:
        deliveries.advance_cursor(connection, delivery, dropped=False)
    installation.run_notifiers()
    assert get_event_kinds(receiver) == ["breach", "resolved"]


def test_only_new_events_matching_filters_are_sent(installation, receiver):
    installation.configure(events=["Certified"], routes=["other"])
    installation.insert_event("certified", "Long ago.", "other", age_s=3600)
    installation.insert_event("certified", "Elsewhere.")
    installation.insert_event("breach", "Unexpected.", "other")
    installation.insert_event("certified", "Expected.", "other")
    installation.run_notifiers()
    installation.execute(tables.events.delete())
    installation.insert_event("certified", "After the rest expired.", "other")
    installation.run_notifiers()
    messages = [post.json["event"]["message"] for post in receiver.posts]
    assert messages == ["Expected.", "After the rest expired."]


def test_url_is_never_logged(installation, monkeypatch, caplog):
    monkeypatch.setenv("HOOK_URL", f"http://127.0.0.1:{find_free_port()}/services/hidden-token")
    installation.insert_event("breach")
    installation.run_notifiers(rounds=1)
    assert caplog.messages == ["webhook_failed"]
    logs = [record.fields for record in caplog.records]
    assert "hidden-token" not in str(logs) and "127.0.0.1" not in str(logs)


@pytest.mark.parametrize(
    ("hook", "variables", "expected_message"),
    [
        ({"url_env": "https://example.com/s3cret"}, {}, "name of an environment variable"),
        ({"events": ["braech"]}, {}, "breach"),
        ({"routes": ["large"]}, {}, "'large' is not a route"),
        ({}, {"HOOK_URL": "example.com/s3cret"}, r"HOOK_URL is not an http\(s\) URL"),
        ({}, {"HOOK_SECRET": ""}, "HOOK_SECRET is not set"),
        ({}, {"HOOK_SECRET": "s3cret"}, "24 or more bytes"),
        ({}, {"HOOK_SECRET": "s3cret é" * 9}, "24 or more bytes"),
    ],
)
def test_configuration_error_omits_secret(
    configured, tmp_path, monkeypatch, hook, variables, expected_message
):
    valid_variables = {"HOOK_URL": "http://127.0.0.1/", "HOOK_SECRET": SECRET}
    for name, value in (valid_variables | variables).items():
        monkeypatch.setenv(name, value)
    file = tmp_path / "tierwise.yaml"
    file.write_text(yaml.safe_dump(configured(webhooks={"chat": HOOK | hook})))
    with pytest.raises(UsageError, match=expected_message) as error:
        build_receivers(ConfigSource(file).load_config())
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("command", ["worker", "check"])
def test_command_exits_if_url_is_unset(configured, tmp_path, command):
    write_config(tmp_path, configured(webhooks={"chat": HOOK}))
    completed = run_tierwise(command, cwd=tmp_path)
    assert (completed.returncode, "HOOK_URL is not set" in completed.stderr) == (2, True)
