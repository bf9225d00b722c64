"""Health, status and metrics."""

import asyncio
import signal
from contextlib import suppress
from types import FrameType

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.datastructures import State

from tierwise.api.dependencies import ADMIN_ONLY, ServiceDependency
from tierwise.core.errors import RequestError, StoreUnavailableError
from tierwise.reporting.exposition import build_fallback_samples, read_samples, render_metrics
from tierwise.reporting.status import read_status

router = APIRouter(tags=["operations"])

_SCRAPE_TIMEOUT_S = 3


def install_sigterm_handler(state: State) -> None:
    """Fail readiness on SIGTERM: uvicorn does not notify the application of its lame duck."""
    if callable(previous_handler := signal.getsignal(signal.SIGTERM)):

        def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
            state.stopping = True
            previous_handler(signal_number, frame)

        signal.signal(signal.SIGTERM, handle_sigterm)


@router.get("/healthz")
async def get_liveness() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def get_readiness(request: Request, service: ServiceDependency) -> dict[str, str]:
    """Succeeds while the database is down, since requests are still served."""
    if getattr(request.app.state, "stopping", False):
        raise RequestError("The proxy is shutting down.", status=503)
    return {"status": "ok", "database": "up" if service.supervisor.is_database_up else "down"}


@router.get("/admin/status", dependencies=ADMIN_ONLY)
async def get_status(service: ServiceDependency) -> Response:
    stored = await asyncio.to_thread(read_status, service.database, service.runtime_config.config)
    body = msgspec.to_builtins(stored)
    for name, upstream in service.runtime_config.upstreams.items():
        if name in body["models"]:
            body["models"][name]["logprobs_refused"] = upstream.refuses_logprobs
            body["models"][name]["circuit_open"] = upstream.breaker.is_open
            body["models"][name]["deployments"] = upstream.build_deployment_status()
    return Response(msgspec.json.encode(body), media_type="application/json")


@router.get("/metrics", dependencies=ADMIN_ONLY)
async def get_metrics(service: ServiceDependency) -> Response:
    """Totals that cannot be read from the database are omitted, since stale ones could decrease."""
    config, stored = service.runtime_config.config, None
    if service.supervisor.is_database_up:
        with suppress(StoreUnavailableError, TimeoutError):
            pending_samples = asyncio.to_thread(read_samples, service.database, config)
            stored = await asyncio.wait_for(pending_samples, _SCRAPE_TIMEOUT_S)
    await service.update_gauges()
    samples = stored or build_fallback_samples(config, service.supervisor.states)
    text = render_metrics(service.metrics.get_collector(), samples)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
