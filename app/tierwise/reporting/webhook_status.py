"""The routes that each webhook subscribes to, and its backlog of undelivered events."""

import time

from tierwise.config.schema import Config
from tierwise.store import deliveries
from tierwise.store.deliveries import WebhookBacklog
from tierwise.store.engine.database import Database


def read_backlogs(database: Database, config: Config) -> dict[str, WebhookBacklog]:
    with database.open_connection() as connection:
        return {
            name: deliveries.read_backlog(
                connection, name, get_webhook_routes(config, name), time.time()
            )
            for name in config.webhooks
        }


def get_webhook_routes(config: Config, webhook: str) -> tuple[str, ...]:
    return config.webhooks[webhook].routes or tuple(config.routes)
