"""Computes the cost of a call, from the configured price or the genai-prices catalog."""

import re
import time

from msgspec.structs import replace

from tierwise.config.models import Model, PriceSettings
from tierwise.core.errors import UsageError
from tierwise.core.response import Usage
from tierwise.upstream.catalog import CatalogListing, find_listing, is_private_url
from tierwise.upstream.rates import RateTable, UnitRates, build_configured_table, build_listed_table

# Listed prices change by date and by hour of the day.
_REFRESH_S = 60
_SNAPSHOT_SUFFIX = re.compile(r"[-@](\d{8}|latest)$")


class ModelPricing:
    """Caches rates as floats: the catalog's calculator takes as much CPU as a whole request."""

    def __init__(self, name: str, model: Model) -> None:
        source = model.price or find_listing(model, model.model)
        if source is None:
            raise UsageError(_describe_missing_price(name, model))
        self._model = model
        self._source: PriceSettings | CatalogListing = source
        self._is_listed = model.price is None
        self._tables: dict[tuple[str, str], RateTable] = {}
        self._standard_table: RateTable = []
        self._stale_at = 0.0
        # The tier last billed for a request that named none: an account can default to priority.
        self.default_service_tier = ""

    def get_rates(
        self, prompt_tokens: int = 0, service_tier: str = "", speed: str = ""
    ) -> UnitRates:
        if not self._standard_table or (self._is_listed and time.monotonic() > self._stale_at):
            self._tables, self._standard_table = {}, self._build_table("", "")
            self._stale_at = time.monotonic() + _REFRESH_S
        table = self._standard_table
        if service_tier or speed:
            key = (service_tier, speed)
            table = self._tables.get(key) or self._tables.setdefault(key, self._build_table(*key))
        for token_threshold, rates in table:
            if prompt_tokens > token_threshold:
                return rates
        return rates

    def compute_cost(self, usage: Usage) -> float:
        rates = self.get_rates(usage.prompt, usage.service_tier, usage.speed)
        if not usage.iterations:
            return rates.compute_cost(usage)
        fees = Usage(web_searches=usage.web_searches, file_searches=usage.file_searches)
        return rates.compute_cost(fees) + sum(
            self._get_iteration_pricing(iteration.model).compute_cost(
                replace(iteration, service_tier=usage.service_tier, speed=usage.speed)
            )
            for iteration in usage.iterations
        )

    def _get_iteration_pricing(self, model_id: str) -> ModelPricing:
        """An advisor or a fallback is billed at its own list price, if it has one."""
        own_id = _SNAPSHOT_SUFFIX.sub("", self._model.model)
        if _SNAPSHOT_SUFFIX.sub("", model_id) in ("", own_id):
            return self
        if find_listing(self._model, model_id) is None:
            return self
        return ModelPricing(
            model_id, self._model.model_copy(update={"model": model_id, "price": None})
        )

    def _build_table(self, service_tier: str, speed: str) -> RateTable:
        if isinstance(self._source, CatalogListing):
            return build_listed_table(self._source, service_tier, speed)
        # In the Messages API, `priority` is prepaid capacity and has no surcharge.
        surcharged_tier = "" if self._model.api == "messages" else service_tier
        return build_configured_table(self._source, surcharged_tier, speed)


def _describe_missing_price(name: str, model: Model) -> str:
    message = (
        f"models.{name}.price: no price is known for {model.model!r}; add "
        "`price: {input: 0.10, output: 0.40}` in USD per million tokens (0 is allowed)"
    )
    if model.provider is None and is_private_url(model.url):
        message += (
            f". List prices are not used for the private address {model.address}; "
            "if it is a gateway to a hosted model, set `provider` instead"
        )
    return message
