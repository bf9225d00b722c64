"""The compiled configuration. A reload builds a new one and replaces it atomically."""

from collections.abc import Mapping

import aiohttp
from msgspec.structs import replace

from tierwise.autopilot.managed_route import ManagedRoute
from tierwise.autopilot.state import WHOLE_ROUTE
from tierwise.autopilot.workload_discovery import SampleLimiter
from tierwise.config.schema import Config
from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.routing.cascade import Policy
from tierwise.routing.plan import Plan, build_policy, get_effective_plan
from tierwise.routing.prefix_cache import PrefixCache
from tierwise.routing.route import Route
from tierwise.runtime.executor import SandboxExecutor
from tierwise.runtime.tier_selector import TierSelector
from tierwise.upstream.account import validate_accounts
from tierwise.upstream.client import create_upstreams
from tierwise.workloads.matcher import UNMATCHED, Matcher, format_catch_all_id
from tierwise.workloads.template import Template


class CompiledPlan:
    """A plan, with its derived policies cached."""

    def __init__(self, route: Route, plan: Plan, owner: str = WHOLE_ROUTE) -> None:
        self.plan = plan
        self.owner = owner  # the workload whose state receives its audits
        self.sampling_factors = plan.sampling_factors
        self.version = plan.certificate.version if plan.certificate else None
        self._route = route
        self._policies: dict[str, Policy] = {}

    def get_policy(self, group: str) -> Policy:
        if group not in self._policies:
            self._policies[group] = build_policy(self._route, self.plan, group)
        return self._policies[group]


class CompiledRoute:
    def __init__(
        self, name: str, route: Route, identities: Mapping[str, str], tier_selector: TierSelector
    ) -> None:
        self.name = name
        self.tier_selector = tier_selector
        self.prefix_cache = PrefixCache()
        self.route = route
        self.last_model = route.last_model
        self.identities = identities
        self.binding = route.compute_binding(identities)
        self.managed = ManagedRoute()
        self.has_stepped = False
        self.sample_limiter = SampleLimiter()
        self.excerpt_due_at: dict[str, float] = {}  # monotonic time, by workload
        self.matcher = Matcher()
        self._has_workloads = bool(route.cheap_tiers)
        # By owner. Each is compiled at its first request, so an idle workload costs nothing.
        self._compiled_plans: dict[str, CompiledPlan] = {}
        self._is_stale = False

    def assign_workload(self, request: Request, group: str) -> str | None:
        """Return the request's workload id, or None if the route has one tier."""
        if not self._has_workloads:
            return None
        try:
            return self.matcher.assign_request(request, group)
        except RequestError:  # the upstream reports invalid messages
            return format_catch_all_id(UNMATCHED, group)

    def get_compiled_plan(self, workload_id: str | None) -> CompiledPlan:
        owner = self.managed.get_owner(workload_id) if workload_id else WHOLE_ROUTE
        if (compiled := self._compiled_plans.get(owner)) is None:
            compiled = CompiledPlan(self.route, self._build_plan(owner), owner)
            self._compiled_plans[owner] = compiled
        return compiled

    @property
    def compiled_plan(self) -> CompiledPlan:
        """The plan of the whole route. It is not cached from here, since threads read it too."""
        compiled = self._compiled_plans.get(WHOLE_ROUTE)
        return compiled or CompiledPlan(self.route, self._build_plan(WHOLE_ROUTE))

    def get_plan(self, workload_id: str) -> Plan:
        return self.get_compiled_plan(workload_id).plan

    def get_template(self, workload_id: str) -> Template | None:
        workload = self.managed.workloads.get(workload_id)
        return workload.template if workload else None

    def apply_state(self, managed: ManagedRoute, is_stale: bool = False) -> None:
        """Serve the plans and templates of `managed`. If `is_stale`, every plan is blind."""
        previous, self.managed = self.managed, managed
        was_stale, self._is_stale = self._is_stale, is_stale
        self._compiled_plans = {
            owner: compiled
            for owner, compiled in list(self._compiled_plans.items())
            if is_stale == was_stale
            and managed.get_owner(owner) == owner
            and (
                managed.get_plan(owner) is previous.get_plan(owner)
                or self._build_plan(owner) == compiled.plan
            )
        }
        if managed.workloads.keys() != previous.workloads.keys():
            self.matcher, self.sample_limiter = Matcher(managed.templates), SampleLimiter()
            self.excerpt_due_at = {
                key: at for key, at in self.excerpt_due_at.items() if key in managed.workloads
            }

    def mark_stale(self) -> None:
        self.apply_state(self.managed, is_stale=True)

    def inherit_state(self, previous: CompiledRoute) -> None:
        """Continue from the same route of the previous configuration, until the first step."""
        self.apply_state(previous.managed, previous._is_stale)

    def _build_plan(self, owner: str) -> Plan:
        plan = get_effective_plan(self.binding, self.managed.get_plan(owner))
        return (
            replace(plan, alarm=plan.alarm or "blind", label_rate=0.0) if self._is_stale else plan
        )


class RuntimeConfig:
    def __init__(
        self, config: Config, session: aiohttp.ClientSession, execute: SandboxExecutor | None = None
    ) -> None:
        self.config = config
        self.execute = execute
        self.upstreams = create_upstreams(config.models, session)
        validate_accounts(config)
        identities = config.get_identities()
        # Keyed by every valid value of a request's `model`.
        self.routes = {
            name: CompiledRoute(name, route, identities, TierSelector(route, self.upstreams))
            for name, route in (config.routes | config.build_direct_routes()).items()
        }
        self.managed_routes = [self.routes[name] for name in config.routes]
        self.renames_migrated = False
