"""Resolves a request's `model` to a route: by name, by pattern, or through `passthrough`."""

import dataclasses
import re
from functools import lru_cache

import aiohttp
from msgspec.structs import replace

from tierwise.config.models import Model
from tierwise.config.passthrough import PASSTHROUGH_NAME
from tierwise.config.patterns import match_name
from tierwise.core.client import ApiClient
from tierwise.core.errors import RequestError
from tierwise.core.request import DialectName, Request
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.upstream.catalog import find_listing

# Some providers take the model in the URL path, so an id has no dot segment and no escape.
_MODEL_ID = re.compile(r"(?!.*\.\.)[\w@][\w.:/@+\[\]-]{0,255}", re.ASCII)


def is_model_id(name: str) -> bool:
    return _MODEL_ID.fullmatch(name) is not None


def find_route_name(runtime_config: RuntimeConfig, name: str, use_patterns: bool) -> str | None:
    if use_patterns and len(name) <= 256:
        return match_name(name, runtime_config.routes)
    return name if name in runtime_config.routes else None


def require_model_access(client: ApiClient, name: str, route_name: str | None) -> None:
    """A key may list either the requested name or the route that it selects."""
    if not (client.can_use_route(name) or (route_name and client.can_use_route(route_name))):
        message = f"The model {name[:200]!r} does not exist for this key."
        raise RequestError(message, status=404, code="model_not_found", param="model")


def build_unpriced_error(client: ApiClient, subject: str) -> RequestError:
    message = f"The key {client.name!r} has a budget, and the cost of {subject} is not known."
    return RequestError(message, status=403, code="unpriced_request")


def get_ledger_name(model: Model) -> str:
    """Return the route name of a passed-through request. The price catalog bounds its values."""
    listing = find_listing(model, model.model)
    return f"{PASSTHROUGH_NAME}/{listing.info.id}" if listing else PASSTHROUGH_NAME


def resolve_model(
    runtime_config: RuntimeConfig,
    session: aiohttp.ClientSession,
    client: ApiClient,
    request: Request,
) -> tuple[RuntimeConfig, ApiClient, Request]:
    """Return the pipeline's arguments, with `request.model` set to the name of a route.

    They are unchanged for an exact name, and for an unknown one, which the pipeline rejects.
    """
    name = request.model
    if name in runtime_config.routes:
        return runtime_config, client, request
    # A route cannot serve embeddings, so its pattern does not capture them.
    route_name = find_route_name(runtime_config, name, request.dialect != "embeddings")
    if not (route_name or (runtime_config.config.passthrough and is_model_id(name))):
        return runtime_config, client, request
    require_model_access(client, name, route_name)
    if route_name is None:
        runtime_config, route_name = _compile_model(runtime_config, session, name, request.dialect)
        if route_name == PASSTHROUGH_NAME and client.budget_usd is not None:
            raise build_unpriced_error(client, f"the model {name!r}")
    authorized_client = replace(client, routes=()) if client.routes else client
    return runtime_config, authorized_client, dataclasses.replace(request, model=route_name)


@lru_cache(maxsize=256)
def _compile_model(
    runtime_config: RuntimeConfig, session: aiohttp.ClientSession, name: str, dialect: DialectName
) -> tuple[RuntimeConfig, str]:
    """Compile a configuration whose only model is `name`, and return it with that model's key."""

    def rank_model(model: Model) -> tuple[bool, bool]:
        return find_listing(model, name) is None, (model.api == "messages") != is_anthropic

    config, is_anthropic = runtime_config.config, dialect == "messages"
    account = min(config.passthrough, key=lambda account: rank_model(account.build_model(name)))
    model = account.build_model(name)
    key = get_ledger_name(model)
    overrides: dict[str, object] = {}
    if key == PASSTHROUGH_NAME:
        overrides["price"] = {"input": 0, "output": 0}
    if dialect in ("chat", "responses") and model.api != "messages" and not account.api:
        overrides["api"] = dialect  # so that the request is not converted
    models = {key: account.build_model(name, **overrides)}
    single_model = config.model_copy(update={"models": models, "routes": {}, "cache": None})
    return RuntimeConfig(single_model, session), key
