"""The identity and limits of an API client."""

from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

BudgetPeriod = Literal["day", "month", "ever"]
# What a provider stores for a whole account, so that one client could read another's.
SharedResource = Literal["files", "batches", "responses"]


class ApiClient(Struct, frozen=True, omit_defaults=True):
    """A stored key's settings. An empty `name` is `TIERWISE_API_KEY` or a loopback client."""

    name: str = ""
    id: str = ""  # a digest of its secret
    store_text: bool = True
    routes: tuple[str, ...] = ()  # allowed names and glob patterns; empty allows all
    shared: tuple[SharedResource, ...] = ()
    budget_usd: float | None = None
    budget_per: BudgetPeriod = "ever"
    # A budget needs an output token limit; this one applies if the request has none.
    max_tokens: int = 4096
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    @property
    def has_limits(self) -> bool:
        return bool(
            self.budget_usd is not None or self.requests_per_minute or self.tokens_per_minute
        )

    def can_use_route(self, route: str) -> bool:
        if not self.routes or route in self.routes:
            return True
        return any(fnmatchcase(route, pattern) for pattern in self.routes)

    def can_access_resource(self, resource: SharedResource) -> bool:
        """The unnamed key is the operator's own, and replaces the provider's key."""
        return not self.name or resource in self.shared
