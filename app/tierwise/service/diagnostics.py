"""Probes everything that a configuration depends on."""

import asyncio
import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import aiohttp
from msgspec import Struct
from msgspec.structs import replace

from tierwise.comparison.judge import query_judge
from tierwise.config.load import get_database_url
from tierwise.config.models import Endpoint
from tierwise.config.schema import Config
from tierwise.core.audit_records import ComparisonResult
from tierwise.core.commands import Call, CallPurpose, FailureKind, ParallelCalls
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.core.response import ModelResponse
from tierwise.routing.route import Route
from tierwise.runtime.redis_client import RedisClient
from tierwise.service.exporters import check_exporters
from tierwise.store.engine.database import Database
from tierwise.upstream.client import Upstream, create_deployments
from tierwise.upstream.failover.hang_detector import EMBEDDING_PROBE_REQUEST, PROBE_REQUEST
from tierwise.upstream.failover.pool import DeploymentPool
from tierwise.upstream.http import open_session
lazy from tierwise.sandbox import probe_backends

_PROBE_TIMEOUT_S = 60
_PROBE_MAX_TOKENS = 512  # includes reasoning tokens


class DiagnosticResult(Struct, frozen=True):
    grade: Literal["ok", "note", "warn", "FAIL"]
    subject: str
    message: str
    exit_status: int = 0


class _ModelProbe(Struct, frozen=True):
    result: DiagnosticResult
    logprobs: bool | None = None
    output_price: float | None = None
    extra_results: tuple[DiagnosticResult, ...] = ()


async def run_diagnostics(config: Config) -> list[DiagnosticResult]:
    check_exporters(config)
    async with open_session() as session:
        _preload_deployments(config, session)
        pending_probes = (_probe_model(name, config, session) for name in config.models)
        probes = dict(zip(config.models, await asyncio.gather(*pending_probes), strict=True))
    return [
        DiagnosticResult("ok", "configuration", "valid"),
        _check_database(config),
        *([await _check_redis(config.redis)] if config.redis else []),
        *(
            [await _check_sandbox()]
            if any(route.runs_code for route in config.routes.values())
            else []
        ),
        *(result for probe in probes.values() for result in (probe.result, *probe.extra_results)),
        *(
            result
            for name, route in config.routes.items()
            for result in _check_route(name, route, probes)
        ),
    ]


def _preload_deployments(config: Config, session: aiohttp.ClientSession) -> None:
    """Load the price catalog and credential libraries before any probe's timeout starts.

    Loading them blocks the event loop. `_probe_deployment` reports the errors.
    """
    for name, model in config.models.items():
        for endpoint in model.list_endpoints(name):
            with suppress(UsageError):
                create_deployments([endpoint], config.models.values(), session)


def _check_database(config: Config) -> DiagnosticResult:
    try:
        database = Database(get_database_url(config))
        if database.file and not database.file.exists():
            return DiagnosticResult("ok", "database", f"{database} will be created")
        database.list_tables()
    except TierwiseError as error:
        return DiagnosticResult("FAIL", "database", str(error), error.exit_status)
    return DiagnosticResult("ok", "database", f"{database} is reachable")


async def _check_redis(url: str) -> DiagnosticResult:
    try:
        redis = RedisClient(url)
    except UsageError as error:
        return DiagnosticResult(
            "FAIL", "redis", str(error).removeprefix("redis: "), error.exit_status
        )
    await redis.probe_connection()
    await redis.close()
    if redis.error_message:
        return DiagnosticResult("FAIL", "redis", f"it cannot be used: {redis.error_message}", 1)
    return DiagnosticResult("ok", "redis", "reachable, and takes writes and scripts")


async def _check_sandbox() -> DiagnosticResult:
    probe_result = await probe_backends()
    problems = "; ".join(probe_result.problems)
    if probe_result.backend is None:
        message = f"none works, so every draft gated by `execution` escalates: {problems}"
        return DiagnosticResult("FAIL", "sandbox", message, 1)
    if problems:
        message = f"{probe_result.backend.name} works, but runs only part of Python; {problems}"
        return DiagnosticResult("note", "sandbox", message)
    return DiagnosticResult("ok", "sandbox", f"{probe_result.backend.name} works")


async def _probe_model(name: str, config: Config, session: aiohttp.ClientSession) -> _ModelProbe:
    """Probe each deployment separately: failover would hide one that is broken."""
    endpoints = config.models[name].list_endpoints(name)
    first, *others = await asyncio.gather(
        *(_probe_deployment(name, endpoint, config, session) for endpoint in endpoints)
    )
    other_results = (result for probe in others for result in (probe.result, *probe.extra_results))
    return replace(
        first,
        logprobs=False if any(probe.logprobs is False for probe in others) else first.logprobs,
        extra_results=(*first.extra_results, *other_results),
    )


async def _probe_deployment(
    name: str, endpoint: Endpoint, config: Config, session: aiohttp.ClientSession
) -> _ModelProbe:
    label = f"{name}[{endpoint.name}]" if config.models[name].deployments else name
    subject, model = f"model {label}", endpoint.model
    probe_model = model.model_copy(
        update={"retries": 0, "timeout_s": min(model.timeout_s, _PROBE_TIMEOUT_S)}
    )
    try:
        probe_endpoint = dataclasses.replace(endpoint, model=probe_model)
        deployments = create_deployments([probe_endpoint], config.models.values(), session)
    except UsageError as error:
        return _ModelProbe(DiagnosticResult("FAIL", subject, str(error), error.exit_status))
    upstream = Upstream(name, probe_model, DeploymentPool(deployments))
    routes = [route for route in config.routes.values() if name in route.get_model_names()]
    probe = await _probe_generation(upstream, routes, subject)
    extra_results = []
    if probe.result.grade == "ok" and any(route.judge_model == name for route in routes):
        extra_results.append(await _probe_judge(upstream, f"judge {label}"))
    if shutdown_date := await upstream.fetch_shutdown_date():
        message = f"its provider shuts {model.model} down on {shutdown_date}; change `model`"
        extra_results.append(DiagnosticResult("warn", subject, message))
    return replace(probe, extra_results=tuple(extra_results))


async def _probe_judge(upstream: Upstream, subject: str) -> DiagnosticResult:
    """Run the judge's real prompt on two equivalent responses."""
    flow = query_judge(
        upstream.name, PROBE_REQUEST, ModelResponse(text="OK"), ModelResponse(text="OK.")
    )
    command = next(flow)
    assert isinstance(command, ParallelCalls)
    outcomes = await asyncio.gather(*map(upstream.execute_call, command.calls))
    if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
        return DiagnosticResult("FAIL", subject, f"the judge call failed: {failure.message}", 1)
    try:
        flow.send(outcomes)
    except StopIteration as stop:
        comparison: ComparisonResult = stop.value
    if comparison.verdict == "agree":
        return DiagnosticResult("ok", subject, "returns `agree` for two equivalent answers")
    message = (
        f"the verdict on two equivalent answers is `{comparison.verdict}` ({comparison.reason}); "
        "set `audit.judge` to another model"
    )
    return DiagnosticResult("warn", subject, message)


async def _probe_generation(upstream: Upstream, routes: list[Route], subject: str) -> _ModelProbe:
    """Call a cheap tier with purpose `draft`, and any other model with `answer`."""
    name, model = upstream.name, upstream.model
    may_embed, uses_key = not routes, model.auth_method == "key"
    is_cheap_tier = any(tier.model == name for route in routes for tier in route.cheap_tiers)
    purpose = CallPurpose.DRAFT if is_cheap_tier else CallPurpose.ANSWER
    call = Call(name, PROBE_REQUEST, purpose, logprobs=True, max_tokens=_PROBE_MAX_TOKENS)
    outcome = await upstream.execute_call(call)
    if failure := outcome.failure:
        embedding = Call(name, EMBEDDING_PROBE_REQUEST, CallPurpose.ANSWER)
        if (
            may_embed
            and failure.kind == FailureKind.STATUS
            and (await upstream.execute_call(embedding)).response
        ):
            return _ModelProbe(DiagnosticResult("ok", subject, "reachable, and gives embeddings"))
        if failure.status in (401, 403) and not uses_key:
            cause = f"its `{model.auth_method}` credentials are not accepted"
        elif failure.status in (401, 403):
            cause = f"its key ({model.key_env or 'no `key_env` is set'}) is not accepted"
        else:
            cause = "not reachable" if failure.kind == FailureKind.CONNECTION else "no answer"
        return _ModelProbe(
            DiagnosticResult("FAIL", subject, f"{cause} at {model.address}: {failure.message}", 1)
        )
    logprobs = bool(outcome.response and outcome.response.logprobs)
    price = upstream.pricing.get_rates()
    logprob_support = (
        "returned" if logprobs else "refused" if upstream.refuses_logprobs else "not returned"
    )
    key_status = "key accepted" if model.key_env else "no key"
    auth_status = key_status if uses_key else f"`{model.auth_method}` credentials accepted"
    message = (
        f"reachable in {outcome.latency_s:.2f} s, {auth_status}, "
        f"logprobs {logprob_support}, "
        f"price ${price.input:g} in and ${price.output:g} out per million tokens"
    )
    return _ModelProbe(DiagnosticResult("ok", subject, message), logprobs, price.output)


def _check_route(
    name: str, route: Route, probes: dict[str, _ModelProbe]
) -> Iterator[DiagnosticResult]:
    subject, last_price = f"route {name}", probes[route.last_model].output_price
    for tier in route.cheap_tiers:
        probe = probes.get(tier.model)
        if probe is None:
            continue
        if tier.signal and tier.signal.requires_logprobs() and probe.logprobs is False:
            message = (
                f"{tier.model} returns no logprobs, so its drafts may all escalate; remove its "
                "`signal` and `threshold` to let autopilot learn a gate without them"
            )
            yield DiagnosticResult("note", subject, message)
        if last_price is not None and (probe.output_price or 0) > last_price:
            message = (
                f"{tier.model} costs more than {route.last_model}; list the cheapest tier first"
            )
            yield DiagnosticResult("note", subject, message)
