"""The model list endpoints, in OpenAI's or Anthropic's format."""

import asyncio

from fastapi import APIRouter, Request

from tierwise.api.dependencies import ClientDependency, ServiceDependency
from tierwise.api.passthrough.accounts import get_account_directory
from tierwise.api.passthrough.model_list import fetch_model_ids, has_model
from tierwise.config.patterns import get_listed_name, is_pattern, match_name
from tierwise.core.client import ApiClient
from tierwise.proxy.model_lookup import find_route_name, is_model_id, require_model_access
from tierwise.proxy.pipeline import find_route
from tierwise.runtime.runtime_config import RuntimeConfig

router = APIRouter(prefix="/v1/models", tags=["clients"])


def is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers


@router.get("")
async def list_models(
    request: Request, service: ServiceDependency, client: ClientDependency
) -> dict[str, object]:
    """List every model that the key may use, without pagination."""
    runtime_config = service.runtime_config
    accounts = get_account_directory(runtime_config, service.session).accounts
    id_lists = await asyncio.gather(*map(fetch_model_ids, accounts))
    provider_ids = [model_id for ids in id_lists for model_id in ids]
    names = _list_names(runtime_config, client, provider_ids)
    data = [_describe_model(name, request) for name in names]
    if not is_anthropic(request):
        return {"object": "list", "data": data}
    first, last = (names[0], names[-1]) if names else (None, None)
    return {"data": data, "has_more": False, "first_id": first, "last_id": last}


@router.get("/{name:path}")
async def retrieve_model(
    name: str, request: Request, service: ServiceDependency, client: ClientDependency
) -> dict[str, object]:
    runtime_config = service.runtime_config
    route_name = find_route_name(runtime_config, name, use_patterns=True)
    if route_name and route_name != name:
        require_model_access(client, name, route_name)
        return _describe_model(name, request)
    if not route_name and is_model_id(name) and client.can_use_route(name):
        for account in get_account_directory(runtime_config, service.session).accounts:
            if await has_model(account, name):
                return _describe_model(name, request)
    return _describe_model(find_route(runtime_config, client, name).name, request)


def _list_names(
    runtime_config: RuntimeConfig, client: ApiClient, provider_ids: list[str]
) -> list[str]:
    routes, models = runtime_config.routes, runtime_config.config.models
    names = [
        get_listed_name(name, models[route.last_model].model, routes)
        for name, route in routes.items()
    ]
    names += (name for name in client.routes if not is_pattern(name) and match_name(name, routes))
    return [
        name
        for name in dict.fromkeys([*names, *provider_ids])
        if client.can_use_route(name) or client.can_use_route(match_name(name, routes) or name)
    ]


def _describe_model(name: str, request: Request) -> dict[str, object]:
    if not is_anthropic(request):
        return {"id": name, "object": "model", "created": 0, "owned_by": "tierwise"}
    metadata = {"created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, "type": "model", "display_name": name, **metadata}
