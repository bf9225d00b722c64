"""The admin endpoints for spend and saving over a period. FastAPI runs them in threads."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from tierwise.api.dependencies import ADMIN_ONLY, ServiceDependency
from tierwise.api.payloads import NO_STORE_HEADERS, build_json_response
from tierwise.core.errors import RequestError, UsageError
from tierwise.core.periods import parse_period
from tierwise.reporting.period_formats import encode_csv
from tierwise.reporting.period_report import Grouping, PeriodReport, read_period_report

router = APIRouter(tags=["operations"], dependencies=ADMIN_ONLY)


def _read_report(
    service: ServiceDependency,
    start: Annotated[str | None, Query(alias="from", description="A UTC day or month.")] = None,
    end: Annotated[str | None, Query(alias="to", description="Inclusive.")] = None,
    by: Grouping = "route",
) -> PeriodReport:
    try:
        period = parse_period(start, end, datetime.now(UTC).date())
    except UsageError as error:
        raise RequestError(f"Invalid period: {error}.") from None
    return read_period_report(service.database, period, by, service.runtime_config.config.simulated)


ReportDependency = Annotated[PeriodReport, Depends(_read_report)]


@router.get("/admin/report")
@router.get("/ui/data/report", include_in_schema=False)
def get_report(report: ReportDependency) -> Response:
    """Requests, spend, baseline and net saving over a period."""
    return build_json_response(report)


@router.get("/admin/report.csv")
@router.get("/ui/data/report.csv", include_in_schema=False)
def get_report_csv(report: ReportDependency) -> Response:
    """The rows of `/admin/report` as CSV."""
    name = f"tierwise-{report.by}-{report.first_day}-{report.last_day}.csv"
    headers = NO_STORE_HEADERS | {"content-disposition": f'attachment; filename="{name}"'}
    return Response(encode_csv(report), headers=headers, media_type="text/csv")
