"""The views' data endpoints. They block on the database, so FastAPI runs them in threads."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from tierwise.api.dependencies import ADMIN_ONLY, ServiceDependency
from tierwise.api.payloads import build_json_response
from tierwise.config.schema import Config
from tierwise.core.errors import RequestError
from tierwise.core.units import DAY_S
from tierwise.reporting import disagreements, scores, summary, timeline
from tierwise.reporting.status import RouteStatus, read_status
from tierwise.reporting.workload_summary import WorkloadFormatter, format_candidate
from tierwise.routing.route import Route
from tierwise.store import ledger

router = APIRouter(prefix="/ui/data", dependencies=ADMIN_ONLY)

_MAX_LISTED_REQUESTS, _MAX_SCANNED_REQUESTS = 30, 5000
_MAX_TIMELINE_S = 3650 * DAY_S


async def _resolve_route(route: str, service: ServiceDependency) -> tuple[str, Route]:
    if settings := service.runtime_config.config.routes.get(route):
        return route, settings
    raise RequestError(f"There is no route {route[:200]!r}.", status=404, param="route")


RouteDependency = Annotated[tuple[str, Route], Depends(_resolve_route)]


@router.get("/routes")
def list_routes(service: ServiceDependency) -> Response:
    config = service.runtime_config.config
    status = read_status(service.database, config)
    routes = [
        _describe_route(name, config, route_status)
        for name, route_status in sorted(
            status.routes.items(), key=lambda item: summary.get_attention_rank(item[1])
        )
    ]
    return build_json_response({"routes": routes, "simulated": status.simulated})


def _describe_route(name: str, config: Config, status: RouteStatus) -> dict[str, object]:
    route = config.routes[name]
    return {
        "name": name,
        "tiers": [tier.model for tier in route.tiers],
        "state": summary.get_display_state(status),
        "sentence": summary.format_headline(status, route.audit.metric),
        "metric": route.audit.metric,
        "opening": WorkloadFormatter(config, name, status).format_opening(),
        "explanations": {
            key: {
                "state": summary.get_display_state(status, key),
                "sentences": [format_candidate(c) for c in workload.candidates if c.examples],
            }
            for key, workload in status.workloads.items()
        },
        "notes": list(summary.format_notes(status)),
        "status": status,
    }


@router.get("/timeline")
def get_timeline(
    route: RouteDependency,
    service: ServiceDependency,
    seconds: Annotated[int | None, Query(gt=0, le=_MAX_TIMELINE_S)] = None,
) -> Response:
    name, settings = route
    with service.database.open_connection() as connection:
        route_timeline = timeline.read_timeline(
            connection, name, settings.tolerance, seconds, time.time(), settings.audit.metric
        )
    return build_json_response(route_timeline)


@router.get("/scores")
def get_scores(route: RouteDependency, service: ServiceDependency) -> Response:
    with service.database.open_connection() as connection:
        return build_json_response(scores.read_scores(connection, *route, time.time()))


@router.get("/disagreements")
def list_disagreements(
    route: RouteDependency,
    service: ServiceDependency,
    before: Annotated[int | None, Query(gt=0, lt=2**63)] = None,
    workload: Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]+$")] = None,
) -> Response:
    with service.database.open_connection() as connection:
        page = disagreements.read_disagreements(connection, route[0], before, workload)
    return build_json_response(page)


@router.get("/requests")
def list_requests(route: RouteDependency, service: ServiceDependency) -> Response:
    with service.database.open_connection() as connection:
        return build_json_response(
            ledger.read_latest_entries(
                connection, route[0], _MAX_LISTED_REQUESTS, _MAX_SCANNED_REQUESTS
            )
        )


@router.get("/request")
def get_request(
    request_id: Annotated[str, Query(alias="id")], service: ServiceDependency
) -> Response:
    with service.database.open_connection() as connection:
        if details := disagreements.read_truncated_report(connection, request_id.strip().lower()):
            return build_json_response(details)
    message = "No request has that id. Ids come from a response's x-tierwise-id header."
    raise RequestError(message, status=404, code="request_not_found", param="id")
