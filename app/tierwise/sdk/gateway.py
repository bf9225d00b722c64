"""The Python API: a route and a sweep, with no server."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec

from tierwise.config.load import ConfigSource, get_database_url
from tierwise.core.client import ApiClient
from tierwise.core.errors import RequestError
from tierwise.core.response import ModelResponse
from tierwise.dialects.registry import get_dialect
from tierwise.lab.experiment import load_dataset
from tierwise.lab.sweeping.objective import Objective
from tierwise.lab.sweeping.pairs import run_sweep_or_ranking
from tierwise.lab.sweeping.sweep import Sweep
from tierwise.proxy.model_lookup import resolve_model
from tierwise.proxy.pipeline import PipelineResponse
from tierwise.service.service import Service, ServiceOptions
from tierwise.store.engine.migrate import open_database


class Completion(msgspec.Struct, frozen=True):
    id: str  # for `tierwise explain`
    reply: ModelResponse
    tier: str
    reason: str
    score: float | None
    cost_usd: float  # includes rejected drafts and checks; 0 for a cache hit


class Gateway:
    """Created by `connect`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def complete(
        self, messages: str | Sequence[Mapping[str, Any]], model: str = "auto", **fields: Any
    ) -> Completion:
        """`fields` are those of Chat Completions. The response is never streamed."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = msgspec.json.encode(fields | {"model": model, "messages": messages, "stream": False})
        dialect = get_dialect("chat")
        service = self._service
        runtime_config, client, request = resolve_model(
            service.runtime_config, service.session, ApiClient(), dialect.parse_request(body, {})
        )
        caller = _InProcessCaller()
        await service.pipeline.serve_request(
            runtime_config, client, request, (), caller, caller.store_response
        )
        response = caller.response
        if failure := response.failure:
            raise RequestError(f"{response.tier} failed: {failure.message}", status=failure.status)
        assert response.body
        # A cache hit has only its encoded body.
        model_response = response.decoded or dialect.parse_response(response.body, issuer="")
        return Completion(
            response.id,
            model_response,
            response.tier,
            response.reason,
            response.score,
            sum(call.cost_usd for call in response.calls),
        )


class _InProcessCaller:
    response: PipelineResponse

    def __init__(self) -> None:
        self.response_headers: list[tuple[bytes, bytes]] = []

    async def store_response(self, response: PipelineResponse) -> None:
        self.response = response

    @property
    def is_disconnected(self) -> bool:
        task = asyncio.current_task()
        return bool(task and task.cancelling())


@asynccontextmanager
async def connect(config: str | Path = "tierwise.yaml") -> AsyncIterator[Gateway]:
    """Run the proxy's routes, ledger and audits inside this event loop."""
    source = ConfigSource(Path(config))
    settings = source.load_config()
    (await asyncio.to_thread(open_database, get_database_url(settings))).close()
    service = Service(ServiceOptions(source, settings))
    async with service.run_jobs(owns_signals=False):
        yield Gateway(service)


def sweep(
    traces: str | Path,
    tiers: Sequence[str] = (),
    *,
    signal: str | None = None,
    objective: Objective | None = None,
    prices: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
) -> Sweep:
    """Return what `tierwise sweep --json` prints. Each unparsable row emits a warning."""
    dataset = load_dataset(Path(traces), tiers, [signal] if signal else (), prices=prices)
    for parse_error in dataset.parse_errors:
        warnings.warn(parse_error, stacklevel=2)
    return run_sweep_or_ranking(dataset, objective, seed=seed)
