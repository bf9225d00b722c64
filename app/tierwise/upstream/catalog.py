"""Finds a configured model in the genai-prices catalog."""

import re
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from msgspec import Struct
lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import ModelInfo

from tierwise.config.models import Model

_PRIVATE_SUFFIXES = (
    *(".localhost", ".local", ".localdomain", ".internal", ".lan", ".home", ".home.arpa"),
    *(".corp", ".intranet", ".private", ".svc", ".consul", ".ts.net"),
)
# Gemini's resource prefix and OpenRouter's routing suffixes name the same model.
_ALIAS_AFFIXES = re.compile(r"^models/|(:(nitro|floor|exacto))+$")
_FINE_TUNE_MARKER = re.compile(r"\bft:|\.ft-")
# Such as `:8b` or `:online`. A numeric suffix is a version, as in Bedrock's `v1:0`.
_VARIANT_SUFFIX = re.compile(r":(?!\d+$)[^:]+$")


# msgspec evaluates annotations, which would trigger the lazy import. A type alias defers it.
type _ModelInfo = ModelInfo


class CatalogListing(Struct, frozen=True):
    info: _ModelInfo
    # False where a reseller's entry falls back to the maker's, whose tier prices do not apply.
    has_tier_prices: bool


def find_listing(model: Model, model_id: str) -> CatalogListing | None:
    """Find `model_id` at the endpoint of `model`."""
    if model.provider is not None:
        # A self-hosted preset has no `prices`: it does not cost what the model's maker charges.
        provider_id = model.preset.get("prices")
        model_id = model_id.removeprefix(model.preset.get("model_prefix", ""))
        return _search_catalog(model_id, provider_id, None) if provider_id else None
    if is_private_url(model.url):
        return None
    # An unknown public URL may be a gateway.
    return _search_catalog(model_id, None, model.url) or _search_catalog(model_id, None, None)


def is_private_url(url: str) -> bool:
    host = urlsplit(url).hostname
    if host is None:
        return False
    try:
        return not ip_address(host).is_global
    except ValueError:
        host = host.rstrip(".")
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES) or host[-1].isdigit()


@lru_cache(256)
def _search_catalog(
    model_id: str, provider_id: str | None, url: str | None
) -> CatalogListing | None:
    name = _ALIAS_AFFIXES.sub("", model_id.lower())
    try:
        provider, info = get_snapshot().find_provider_model(name, None, provider_id, url)
    except LookupError:
        return None
    # The catalog matches by prefix or substring, so it can return the base model's price.
    patterns = f"{info.id} {info.match}".lower()
    if _FINE_TUNE_MARKER.search(name):
        if not _FINE_TUNE_MARKER.search(patterns):
            return None
    elif (suffix := _VARIANT_SUFFIX.search(name)) and suffix[0] not in patterns:
        return None
    return CatalogListing(info, any(info is entry for entry in provider.models))
