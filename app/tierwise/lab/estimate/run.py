"""The stages of `tierwise estimate`, on one route."""

import asyncio
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import IO

from tierwise.autopilot.compatibility import BoundRoute
from tierwise.config.load import get_database_url
from tierwise.config.schema import Config
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.core.formatting import format_single_line, format_usd
from tierwise.lab.collecting.cache import OutcomeCache
from tierwise.lab.collecting.collector import SpendCapError
from tierwise.lab.estimate.campaign import LogCampaign, StopCause
from tierwise.lab.estimate.deployment import DeploymentResult, store_campaigns
from tierwise.lab.estimate.forecast import forecast_cost
from tierwise.lab.estimate.period import derive_period
from tierwise.lab.estimate.progress import ProgressLine
from tierwise.lab.estimate.runner import CampaignRunner
from tierwise.lab.estimate.spool import CallSpool, ReferenceFilter
from tierwise.lab.estimate.summary import LogEstimate, summarize_campaign
from tierwise.lab.estimate.workloads import find_workloads
from tierwise.lab.logs import LogReader
from tierwise.routing.route import Route
from tierwise.store.engine.migrate import open_database
from tierwise.upstream.prices import ModelPricing


class EstimateRun:
    """Call `read_log`, then `run_campaigns`. `spool_file` is empty, and must stay open."""

    def __init__(self, config: Config, route_name: str, spool_file: IO[bytes]) -> None:
        self.route = _select_tested_route(config.routes[route_name], route_name)
        self.spool = CallSpool(spool_file)
        self._config, self._route_name = config, route_name

    def read_log(self, reader: LogReader, aliases: Collection[str]) -> None:
        """`aliases` are further names that the log has for the last tier's model."""
        config, spool, last_model = self._config, self.spool, self.route.last_model
        reference_filter = ReferenceFilter(config, self._route_name, aliases)
        pricing = ModelPricing(last_model, config.models[last_model])
        with ProgressLine("Reading the log: {:,} calls".format) as count_step:
            spool.add_records(reader.read_records(), reference_filter, pricing, count_step)
        if not spool:
            raise spool.build_empty_error(reference_filter.last_model_id)
        with ProgressLine(lambda n: f"Finding workloads: {n:,} of {len(spool):,}") as count_step:
            self.workloads, self._templates = find_workloads(spool, self.route, count_step)

    def forecast_cost(self) -> float:
        return forecast_cost(self._config, self.route, self.spool, self.workloads)

    def run_campaigns(self, cache_path: Path, cap_usd: float, concurrency: int) -> None:
        configuration = self._bind_route(self.route)
        self.campaigns = [LogCampaign(configuration, workload) for workload in self.workloads]
        self._runner = CampaignRunner(self._config, self.route, self.spool, cap_usd, concurrency)
        self._cap_usd = cap_usd
        with (
            closing(OutcomeCache(cache_path)) as cache,
            ProgressLine(lambda _: self.format_progress()) as count_step,
        ):
            asyncio.run(self._runner.run_campaigns(self.campaigns, cache, count_step))

    def format_progress(self) -> str:
        budget, campaigns = self._runner.budget, self.campaigns
        return (
            f"{sum(c.stop_cause is not None for c in campaigns)} of {len(campaigns)} workloads, "
            f"{sum(c.sampled_count for c in campaigns):,} requests: {budget.call_count:,} calls "
            f"for {format_usd(budget.spent_usd)}, {budget.cache_hit_count:,} cached."
        )

    def build_estimate(self, days: float | None) -> LogEstimate:
        period = derive_period(self.spool.timestamps, len(self.spool), days)
        return LogEstimate(self.route, period, list(map(summarize_campaign, self.campaigns)))

    def list_notes(self) -> list[str]:
        """Return what limits this estimate, apart from the calls that it leaves out."""
        notes = self._format_failures()
        if count := self.spool.estimated_usage_count:
            notes.append(f"Calls whose token counts are estimated, as none are logged: {count:,}.")
        if self.route.has_fixed_gate:
            notes.append("Fixed thresholds are counted only in workloads that are certified.")
        return notes

    def raise_if_incomplete(self) -> None:
        causes = {campaign.stop_cause for campaign in self.campaigns}
        if StopCause.CALLS_FAILED in causes:
            raise TierwiseError(f"{' '.join(self._format_failures())} Run it again to resume.")
        if StopCause.SPEND_CAP in causes:
            raise SpendCapError(
                f"the spend cap of ${self._cap_usd:g} is reached; run it again, or with a higher "
                "--max-usd, to resume without repeating a call"
            )

    def store_certificates(self) -> DeploymentResult:
        configuration = self._bind_route(self._config.routes[self._route_name])
        with closing(open_database(get_database_url(self._config))) as database:
            return store_campaigns(
                database,
                self._route_name,
                configuration,
                self._templates,
                self.campaigns,
                self.spool,
            )

    def _bind_route(self, route: Route) -> BoundRoute:
        identities = self._config.get_identities()
        return BoundRoute(route, route.compute_binding(identities), identities)

    def _format_failures(self) -> list[str]:
        return [
            f"Failed calls to {model}: {count:,}. The last: "
            f"{format_single_line(self._runner.last_failures[model].message).rstrip('.')}."
            for model, count in self._runner.failure_counts.items()
        ]


def _select_tested_route(route: Route, route_name: str) -> Route:
    """Return `route` as it would serve, without the settings that concern live traffic alone."""
    if not route.uses_autopilot:
        raise UsageError(
            f"the route {route_name} has no model to test: list a cheap tier with no `threshold` "
            f"before {route.last_model}"
        )
    audit = route.audit.model_copy(update={"daily_usd": None})
    return route.model_copy(update={"mode": "serve", "certificate": None, "audit": audit})
