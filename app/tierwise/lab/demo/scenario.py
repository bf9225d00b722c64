"""The demo's steps. Only the traffic is scripted; the proxy runs unmodified."""

import asyncio
import textwrap
import time
import webbrowser
from collections.abc import Callable

from tierwise.autopilot.progress import RouteStatusCode
from tierwise.autopilot.state import EventKind
from tierwise.core.errors import TierwiseError
from tierwise.core.formatting import format_percent
from tierwise.lab.demo.process import ROUTE_NAME, DemoEnvironment, start_demo_environment
from tierwise.lab.demo.simulation import APPLICATIONS, DRIFT_APPLICATION
from tierwise.reporting import summary
from tierwise.reporting.status import RouteStatus
from tierwise.reporting.workload_summary import WorkloadFormatter
from tierwise.workloads.matcher import is_catch_all

_SAVING_WINDOW_REQUESTS = 600
_MAX_WAIT_REQUESTS = 30_000


class DemoReporter:
    def __init__(self, demo: DemoEnvironment) -> None:
        self._environment = demo
        self._started_at = time.monotonic()
        self._last_event_at = 0.0

    def print_message(self, heading: str, text: str) -> None:
        prefix = f"{time.monotonic() - self._started_at:3.0f} s  {heading:<10} "
        print(
            textwrap.fill(text, 100, initial_indent=prefix, subsequent_indent=" " * 18), flush=True
        )

    def get_state(self, status: RouteStatus, application: str) -> RouteStatusCode | None:
        """Return None until the prompt of `application` is discovered as a workload."""
        workload_id = self._environment.workload_ids.get(application, "")
        workload = status.workloads.get(workload_id)
        return workload.state if workload and not is_catch_all(workload_id) else None

    async def fetch_status(self) -> RouteStatus:
        """Name each discovered workload after its application, and return the status."""
        status = await self._environment.fetch_status()
        unnamed_ids = {
            name: workload_id
            for name, workload_id in self._environment.workload_ids.items()
            if self.get_state(status, name) and status.workloads[workload_id].name != name
        }
        for name, workload_id in unnamed_ids.items():
            await asyncio.to_thread(self._environment.name_workload, workload_id, name)
        return await self._environment.fetch_status() if unnamed_ids else status

    async def wait_until(self, predicate: Callable[[RouteStatus], bool]) -> RouteStatus:
        """Poll the status until `predicate` is true, and print the route's new events."""
        max_request_count = (await self.fetch_status()).requests + _MAX_WAIT_REQUESTS
        while True:
            status = await self.fetch_status()
            self._print_new_events(status)
            if predicate(status):
                return status
            if status.requests > max_request_count:
                reasons = " ".join(f"{w.name}: {w.reason}" for w in status.workloads.values())
                raise TierwiseError(
                    f"the demo timed out after {_MAX_WAIT_REQUESTS:,} requests. {reasons}"
                )
            await asyncio.sleep(0.5)

    def _print_new_events(self, status: RouteStatus) -> None:
        for event in reversed([event for event in status.events if event.at > self._last_event_at]):
            self._last_event_at = event.at
            if event.kind == EventKind.LEARNING:
                continue
            workload = status.workloads.get(event.workload)
            self.print_message(
                "PAGE" if event.kind == EventKind.BREACH else event.kind,
                f"{workload.name}: {event.message}" if workload else event.message,
            )

    async def report_discovery(self) -> None:
        status = await self.wait_until(
            lambda status: all(self.get_state(status, app.name) for app in APPLICATIONS)
        )
        self.print_message(
            "discovered",
            f"Within {status.requests:,} requests, the proxy separated {len(APPLICATIONS)} "
            "workloads by their prompts. The demo names them "
            f"{', '.join(app.name for app in APPLICATIONS)}. The large model serves each "
            "while the small one is tested on it.",
        )

    async def report_saving(self, before: RouteStatus) -> RouteStatus:
        after = await self.wait_until(
            lambda status: status.requests >= before.requests + _SAVING_WINDOW_REQUESTS
        )
        requests = after.requests - before.requests
        cheap_count = after.served_by.get("small", 0) - before.served_by.get("small", 0)
        saving_usd = after.net_saving.usd - before.net_saving.usd
        baseline_usd = after.cost_usd.top_tier_only - before.cost_usd.top_tier_only
        self.print_message(
            "saving",
            f"Of the last {requests:,} simulated requests, the small model answered "
            f"{format_percent(cheap_count / requests)}. "
            f"That saved {format_percent(saving_usd / baseline_usd)}, net of drafts, "
            "audits and learning.",
        )
        return after


async def _run_scenario(demo: DemoEnvironment) -> None:
    reporter, drifting = DemoReporter(demo), DRIFT_APPLICATION.name

    async def wait_for_state(state: RouteStatusCode, *names: str) -> RouteStatus:
        return await reporter.wait_until(
            lambda status: all(reporter.get_state(status, name) == state for name in names)
        )

    await reporter.report_discovery()
    await reporter.report_saving(
        await wait_for_state(RouteStatusCode.OK, "orders", "stock", "pallets")
    )
    demo.is_drifting = True
    reporter.print_message(
        "drift",
        f"A release of the {drifting} application asks a new kind of question under the same "
        "prompt. The small model is often wrong on it. No one tells the proxy.",
    )
    status = await wait_for_state(RouteStatusCode.BREACH, drifting)
    demo.is_drifting = False
    states = ", ".join(f"{a.name} is {reporter.get_state(status, a.name)}" for a in APPLICATIONS)
    reporter.print_message("rollback", f"Now {states}. The paged team rolls back its release.")
    status = await reporter.report_saving(await wait_for_state(RouteStatusCode.OK, drifting))
    demo.is_sending = False
    print(f"\nSimulated totals. The route is {status.state}.")
    print(*WorkloadFormatter(demo.config, ROUTE_NAME, status).format_overview(), sep="\n")
    print(*summary.format_status_lines(status), sep="\n", flush=True)


async def run_demo(port: int | None, browser: bool, stay: bool) -> None:
    async with start_demo_environment(port) as demo:
        print("The proxy is real. Its two models and its traffic are simulated.")
        print(f"Watch it at {demo.url}/ui\n", flush=True)
        if browser:
            await asyncio.to_thread(webbrowser.open, f"{demo.url}/ui")
        tasks = [
            asyncio.create_task(demo.generate_traffic()),
            asyncio.create_task(_run_scenario(demo)),
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if stay:
            print(f"\nThe dashboard stays at {demo.url}/ui until you press Ctrl-C.")
            await asyncio.Event().wait()
