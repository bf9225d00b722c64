"""FastAPI dependencies: the service, and client and admin authentication."""

from typing import Annotated

from fastapi import Depends, Request

from tierwise.api.auth import Authenticator
from tierwise.core.client import ApiClient
from tierwise.service.service import Service


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _authenticate_client(request: Request) -> ApiClient:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator.authenticate_client(dict(request.headers.raw))


async def _authenticate_admin(request: Request) -> None:
    authenticator: Authenticator = request.app.state.authenticator
    authenticator.authenticate_admin(dict(request.headers.raw))


ServiceDependency = Annotated[Service, Depends(_get_service)]
ClientDependency = Annotated[ApiClient, Depends(_authenticate_client)]
ADMIN_ONLY = [Depends(_authenticate_admin)]
