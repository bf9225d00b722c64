"""`Upstream`: the client of one model. It sends calls to its pool, and prices their outcomes."""

import time
from collections.abc import Iterable

import aiohttp
from msgspec.structs import replace
from yarl import URL

from tierwise.config.models import Endpoint, Model
from tierwise.core.commands import Call, Failure, FailureKind, Outcome
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.upstream.credentials import create_credentials
from tierwise.upstream.deployment import Deployment
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.egress import get_forward_proxy
from tierwise.upstream.failover.breaker import CircuitBreaker
from tierwise.upstream.failover.pool import DeploymentPool
from tierwise.upstream.http import HttpTransport
from tierwise.upstream.prices import ModelPricing
from tierwise.upstream.program import ProgramTransport
from tierwise.upstream.secrets import (
    Redactor,
    list_secret_variables,
    list_secrets,
    read_headers,
    read_key,
)
from tierwise.upstream.transport import OpenedStream, Transport
from tierwise.upstream.usage import resolve_usage

_UNREPORTED_RESPONSE = ModelResponse(usage=Usage(estimated=True))


class Upstream:
    def __init__(self, name: str, model: Model, pool: DeploymentPool) -> None:
        self.name = name
        self.model = model
        self.pool = pool
        # Estimates use the first deployment. A call is billed at the one that served it.
        self.pricing = pool.primary.pricing
        self.target = pool.primary.target

    @property
    def breaker(self) -> CircuitBreaker:
        """A breaker that is open only if those of all deployments are."""
        return min((d.breaker for d in self.pool.deployments), key=lambda breaker: breaker.is_open)

    @property
    def refuses_logprobs(self) -> bool:
        return any(deployment.refuses_logprobs for deployment in self.pool.deployments)

    def supports_logprobs(self, request: Request) -> bool:
        return any(deployment.supports_logprobs(request) for deployment in self.pool.deployments)

    def get_unsupported_reason(self, call: Call) -> str | None:
        """Return why no deployment can be sent `call`, or None."""
        for deployment in self.pool.deployments:
            if (reason := deployment.get_unsupported_reason(call)) is None:
                return None
        return reason

    def build_deployment_status(self) -> dict[str, dict[str, object]]:
        """Return each deployment's state in this process, by its name."""
        return {
            deployment.name: {
                "address": deployment.model.address,
                "weight": deployment.weight,
                "circuit_open": deployment.breaker.is_open,
                "paused": deployment.breaker.is_paused(time.monotonic()),
                "hung": deployment.is_hung,
                "calls": {"ok": deployment.success_count, "failed": deployment.failure_count},
            }
            for deployment in self.pool.deployments
        }

    async def fetch_shutdown_date(self) -> str | None:
        """Return the shutdown date that the provider announces for the model, if any."""
        return await self.pool.primary.transport.fetch_shutdown_date()

    async def count_tokens(self, request: Request) -> int | Failure | None:
        """Return the upstream's count of input tokens, or None if it is unavailable."""
        for deployment in sorted(self.pool.deployments, key=lambda d: d.breaker.is_open):
            if (
                count := await deployment.transport.count_tokens(request, deployment.target)
            ) is not None:
                return count
        return None

    async def execute_call(self, call: Call, record: DispatchRecord | None = None) -> Outcome:
        started, record = time.monotonic(), record or DispatchRecord()
        result = await self.pool.send_call(call, False, record)
        assert not isinstance(result, tuple)
        return self.build_outcome(call.request, result, started, None, record)

    async def open_stream(
        self, call: Call, record: DispatchRecord | None = None
    ) -> Outcome | OpenedStream:
        """Start a streamed call. A failure before its first bytes is retried like any other."""
        started, record = time.monotonic(), record or DispatchRecord()
        result = await self.pool.send_call(call, True, record)
        if isinstance(result, tuple):
            return result
        return self.build_outcome(call.request, result, started, None, record)

    def build_outcome(
        self,
        request: Request,
        result: ModelResponse | Failure,
        started: float,
        partial_response: ModelResponse | None = None,
        record: DispatchRecord | None = None,
    ) -> Outcome:
        """Price a call. An interrupted attempt is billed for its estimated usage."""
        latency_s = time.monotonic() - started
        pricing = (record and record.pricing) or self.pricing
        timed_out = record.timed_out if record else ()
        response = failure = None
        if isinstance(result, ModelResponse):
            response, usage = result, resolve_usage(request, result)
            if usage is not result.usage or not result.model:
                response = replace(result, usage=usage, model=result.model or self.model.model)
        elif partial_response or result.kind in (
            FailureKind.TIMEOUT,
            FailureKind.CANCELLED,
            FailureKind.OVERDUE,
        ):
            failure = result
            usage = resolve_usage(request, partial_response or _UNREPORTED_RESPONSE)
            if result.kind == FailureKind.TIMEOUT and not partial_response:
                timed_out = timed_out[:-1]  # `usage` covers one of them
        else:
            failure, usage = result, Usage()
        cost_usd = pricing.compute_cost(usage)
        if timed_out:
            prompt_usage = resolve_usage(request, _UNREPORTED_RESPONSE)
            cost_usd += sum(entry.compute_cost(prompt_usage) for entry in timed_out)
        return Outcome(response, failure, usage, cost_usd, latency_s)


def validate_model(name: str, model: Model) -> None:
    """Raise `UsageError` if a deployment lacks a variable, a library or a price."""
    for endpoint in model.list_endpoints(name):
        for validate in (read_key, read_headers, create_credentials, ModelPricing):
            validate(endpoint.path, endpoint.model)
        get_forward_proxy(URL(endpoint.model.url))


def create_deployments(
    endpoints: Iterable[Endpoint], all_models: Iterable[Model], session: aiohttp.ClientSession
) -> list[Deployment]:
    """The secrets of `all_models` are redacted from errors, and hidden from programs."""
    settings = [entry for model in all_models for entry in model.deployments or (model,)]
    redact = Redactor(secret for model in settings for secret in list_secrets(model))
    secret_names = {name for model in settings for name in list_secret_variables(model)}

    def create_transport(path: str, model: Model) -> Transport:
        if not model.command:
            return HttpTransport(path, model, session, redact)
        read_key(path, model)  # raises if the program's variable is not set
        return ProgramTransport(path, model, secret_names, redact)

    return [Deployment(entry, create_transport(entry.path, entry.model)) for entry in endpoints]


def create_upstreams(
    models: dict[str, Model], session: aiohttp.ClientSession
) -> dict[str, Upstream]:
    upstreams = {}
    for name, model in models.items():
        deployments = create_deployments(model.list_endpoints(name), models.values(), session)
        upstreams[name] = Upstream(name, model, DeploymentPool(deployments, bool(model.fallbacks)))
    return upstreams
