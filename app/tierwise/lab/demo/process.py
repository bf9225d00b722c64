"""Runs `tierwise serve` in a temporary directory, and sends it traffic."""

import asyncio
import os
import random
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import aiohttp
import msgspec
import yaml

from tierwise.config.load import get_database_url
from tierwise.config.schema import Config
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.lab.demo import simulation
from tierwise.reporting.status import RouteStatus, ServiceStatus
from tierwise.store.engine.migrate import open_database
from tierwise.workers.workload_control import rename_workload

ROUTE_NAME = "auto"
_CLIENT_COUNT = 16
_REQUESTS_PER_SECOND = 160


class DemoEnvironment:
    def __init__(self, url: str, session: aiohttp.ClientSession, config: Config) -> None:
        self.url = url
        self.config = config
        self.is_drifting = False  # `DRIFT_APPLICATION` draws its questions from `DRIFT_TOPIC`
        self.workload_ids: dict[str, str] = {}  # by application, from its latest response
        self.is_sending = True
        self._named_ids: dict[str, str] = {}
        self._session = session
        self._rng = random.Random(0)

    async def fetch_status(self) -> RouteStatus:
        async with self._session.get(f"{self.url}/admin/status") as response:
            return msgspec.json.decode(await response.read(), type=ServiceStatus).routes[ROUTE_NAME]

    def name_workload(self, workload_id: str, name: str) -> None:
        """Store `name` as `tierwise workloads rename` does. Blocks on the database."""
        with closing(open_database(get_database_url(self.config), create=False)) as database:
            if previous_id := self._named_ids.get(name):
                with suppress(UsageError):  # discovery has replaced that workload
                    rename_workload(database, self.config, ROUTE_NAME, previous_id, "")
            rename_workload(database, self.config, ROUTE_NAME, workload_id, name)
        self._named_ids[name] = workload_id

    async def generate_traffic(self) -> None:
        await asyncio.gather(*(self._run_client() for _ in range(_CLIENT_COUNT)))

    async def _run_client(self) -> None:
        while self.is_sending:
            pause = asyncio.sleep(
                self._rng.uniform(0.5, 1.5) * _CLIENT_COUNT / _REQUESTS_PER_SECOND
            )
            await asyncio.gather(
                self._send_request(simulation.choose_application(self._rng)), pause
            )

    async def _send_request(self, application: simulation.SimulatedApplication) -> None:
        messages = simulation.generate_messages(self._rng, application, self.is_drifting)
        body = {"model": ROUTE_NAME, "messages": messages}
        async with self._session.post(f"{self.url}/v1/chat/completions", json=body) as response:
            await response.read()
            if workload_id := response.headers.get("x-tierwise-workload"):
                self.workload_ids[application.name] = workload_id


@asynccontextmanager
async def start_demo_environment(port: int | None) -> AsyncIterator[DemoEnvironment]:
    port = _find_free_port(port)
    # The demo must not use the user's database or keys.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("TIERWISE_")
    }
    async with (
        simulation.serve_simulated_models() as models,
        aiohttp.ClientSession(raise_for_status=True) as session,
    ):
        with tempfile.TemporaryDirectory(prefix="tierwise-demo-") as directory:
            file = Path(directory, "tierwise.yaml")
            config = _write_config(file, models)
            proxy = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tierwise", "serve", "-c", file),
                *("--port", str(port), "--log-level", "error"),
                env=environment,
            )
            try:
                demo = DemoEnvironment(f"http://127.0.0.1:{port}", session, config)
                await _wait_until_ready(proxy, demo)
                yield demo
            except aiohttp.ClientError as error:
                raise TierwiseError(f"the demo's proxy stopped answering: {error}") from None
            finally:
                with suppress(ProcessLookupError):
                    proxy.terminate()
                await proxy.wait()


def _write_config(file: Path, models: dict[str, object]) -> Config:
    routes = {ROUTE_NAME: {"tiers": list(models), "tolerance": 0.05}}
    database_url = f"sqlite:///{file.with_suffix('.db')}"
    values = {"simulated": True, "database": database_url, "models": models, "routes": routes}
    file.write_text(yaml.safe_dump(values))
    return Config.model_validate(values)


def _find_free_port(requested_port: int | None) -> int:
    """Probe the port, so that demo traffic never reaches a proxy with paid upstreams."""
    for port in (8080, 0) if requested_port is None else (requested_port,):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    raise TierwiseError(f"port {requested_port} is not free; choose another with --port")


async def _wait_until_ready(proxy: asyncio.subprocess.Process, demo: DemoEnvironment) -> None:
    while proxy.returncode is None:
        with suppress(aiohttp.ClientConnectionError):
            await demo.fetch_status()
            return
        await asyncio.sleep(0.1)
    raise TierwiseError("the demo's proxy did not start")
