"""An in-memory copy of the client keys, so that authentication never waits for the database."""

import asyncio

from tierwise.core.client import ApiClient
from tierwise.runtime.jobs import BackgroundJob
from tierwise.store import keys
from tierwise.store.engine.database import Database


class Keyring:
    def __init__(self, database: Database, in_use: bool = False) -> None:
        self.job = BackgroundJob("keys", self._refresh_keys, period_s=1.0)
        # Once any key has existed, even a revoked one, every request requires a key.
        self.requires_key = in_use
        self.clients: dict[str, ApiClient] = {}
        self._database = database
        self._revision: int | None = None

    @property
    def is_loaded(self) -> bool:
        return self._revision is not None

    def find_client(self, secret: bytes) -> ApiClient | None:
        return self.clients.get(keys.hash_secret(secret))

    async def _refresh_keys(self) -> None:
        await asyncio.to_thread(self.load_keys)

    def load_keys(self) -> None:
        with self._database.open_connection() as connection:
            if (revision := keys.read_revision(connection)) == self._revision:
                return
            stored = keys.list_keys(connection)
        self.requires_key |= bool(stored)
        self.clients = {key.client.id: key.client for key in stored if not key.revoked_at}
        self._revision = revision
