"""Sends the stored route events to webhooks: in order, and from one process at a time."""

import asyncio
import time
from collections.abc import Callable, Iterable

import aiohttp
import sqlalchemy as sa

from tierwise.config.schema import Config
from tierwise.core import log
from tierwise.reporting.webhook_status import get_webhook_routes
from tierwise.runtime.jobs import BackgroundJob
from tierwise.store import deliveries
from tierwise.store.deliveries import DeliveryLease
from tierwise.store.engine.database import Database
from tierwise.upstream.webhook import TIMEOUT_S, DeliveryFailure, WebhookClient, encode_message

MAX_EVENT_AGE_S = 24 * 3600
_LEASE_S = 2 * TIMEOUT_S
_MAX_RETRY_DELAY_S = 300
# A process's first step can write events before its webhooks are registered.
_LOOKBACK_S = 60


def build_receivers(config: Config) -> dict[str, WebhookClient]:
    return {name: WebhookClient(name, webhook) for name, webhook in config.webhooks.items()}


class WebhookNotifier:
    """Runs in every process, so that `blind` events are sent when no worker is running."""

    def __init__(self, database: Database, session: aiohttp.ClientSession) -> None:
        self.job = BackgroundJob("webhooks", self._deliver_events, period_s=1.0)
        self._database = database
        self._session = session
        self._subscriptions: set[tuple[str, str]] = set()
        self._registered: set[tuple[str, str]] = set()

    def apply_config(self, config: Config) -> None:
        self._receivers, self._config = build_receivers(config), config
        self._subscriptions = {
            (webhook, route)
            for webhook in config.webhooks
            for route in get_webhook_routes(config, webhook)
        }
        self._since = time.time() - _LOOKBACK_S

    async def _deliver_events(self) -> None:
        if not (subscriptions := self._subscriptions):
            return
        config, receivers = self._config, self._receivers
        due_subscriptions = await asyncio.to_thread(
            self._find_due_deliveries, subscriptions - self._registered
        )
        send_calls = (
            self._send_next_event(config, receivers[webhook], webhook, route)
            for webhook, route in due_subscriptions & subscriptions
        )
        for result in await asyncio.gather(*send_calls, return_exceptions=True):
            if result:
                raise result

    def _find_due_deliveries(self, unregistered: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
        for webhook, route in unregistered:
            with self._database.begin_transaction() as connection:
                deliveries.register_webhook(connection, webhook, route, self._since)
            self._registered.add((webhook, route))
        with self._database.open_connection() as connection:
            return deliveries.find_due_deliveries(connection, time.time())

    async def _send_next_event(
        self, config: Config, receiver: WebhookClient, webhook: str, route: str
    ) -> None:
        now = time.time()
        lease = await self._run_transaction(
            lambda connection: deliveries.claim_delivery(
                connection, webhook, route, now, now + _LEASE_S
            )
        )
        if lease is None:
            return
        event = lease.event
        if event.kind not in config.webhooks[webhook].events:
            failure = None
        elif now - event.at > MAX_EVENT_AGE_S:
            failure = DeliveryFailure("it was not accepted within a day", is_permanent=True)
        else:
            # The timestamp makes the id unique across installations.
            message_id = f"evt_{lease.id}_{event.at * 1000:.0f}"
            body = encode_message(route, event, config.simulated)
            failure = await receiver.post_event(self._session, message_id, body)
        await self._record_delivery(lease, failure)

    async def _record_delivery(self, lease: DeliveryLease, failure: DeliveryFailure | None) -> None:
        if failure:
            log_fields = {"webhook": lease.webhook, "route": lease.route, "kind": lease.event.kind}
            log.error(
                "webhook_failed", **log_fields, cause=failure.cause, dropped=failure.is_permanent
            )
        if failure and not failure.is_permanent:
            wait_s = min(
                max(2**lease.attempt_count, failure.retry_after_s or 0), _MAX_RETRY_DELAY_S
            )
            await self._run_transaction(
                lambda connection: deliveries.postpone_delivery(
                    connection, lease, time.time() + wait_s
                )
            )
        else:
            await self._run_transaction(
                lambda connection: deliveries.advance_cursor(
                    connection, lease, dropped=bool(failure)
                )
            )
            self.job.wake()

    async def _run_transaction[T](self, operation: Callable[[sa.Connection], T]) -> T:
        def run_transaction() -> T:
            with self._database.begin_transaction() as connection:
                return operation(connection)

        return await asyncio.to_thread(run_transaction)
