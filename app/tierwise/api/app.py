"""Assembles the HTTP application."""

import asyncio
import gc
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

import yaml
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from tierwise.api import erasure, feedback, models, operations, reports
from tierwise.api.asgi import AsgiConnection, find_connection
from tierwise.api.auth import Authenticator
from tierwise.api.inference import InferenceHandler
from tierwise.api.passthrough.endpoints import find_endpoint
from tierwise.api.passthrough.handler import PassthroughHandler
from tierwise.api.paths import DEPLOYMENT_KEY, parse_api_path
from tierwise.api.token_count import TokenCountHandler
from tierwise.api.ui import data, labels, page
from tierwise.core import log
from tierwise.core.errors import RequestError, StoreUnavailableError
from tierwise.dialects.registry import DIALECTS, get_dialect
from tierwise.service.service import Service, ServiceOptions

_GC_THRESHOLD = 5000


class Application(FastAPI):
    def __init__(
        self, options: ServiceOptions, on_rows_lost: Callable[[], None] | None = None
    ) -> None:
        self.on_rows_lost = on_rows_lost
        log.configure_logging(options.log_level)
        # The interactive documentation is disabled, since it loads third-party scripts.
        super().__init__(title="tierwise", lifespan=_run_lifespan, docs_url=None, redoc_url=None)
        service = Service(options)
        authenticator = Authenticator(service.keyring)
        self.state.service, self.state.authenticator = service, authenticator
        self.is_running = False
        self._startup: asyncio.Future[None] | None = None
        self._inference_handlers = {
            f"/v1{dialect.path}": InferenceHandler(dialect, service, authenticator)
            for dialect in DIALECTS.values()
        }
        messages = get_dialect("messages")
        self._inference_handlers[f"/v1{messages.count_path}"] = TokenCountHandler(
            messages, service, authenticator
        )
        for path in self._inference_handlers:
            self.post(path, tags=["clients"])(_run_inference)
        for router in (
            models.router,
            feedback.router,
            operations.router,
            reports.router,
            erasure.router,
        ):
            self.include_router(router)
        for router in (page.router, data.router, labels.router):
            self.include_router(router, include_in_schema=False)
        for error_type in (
            RequestError,
            StoreUnavailableError,
            HTTPException,
            RequestValidationError,
        ):
            self.add_exception_handler(error_type, _handle_exception)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.is_running and scope["type"] == "http":
            await self._start_without_lifespan()
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        handler = self._inference_handlers.get(path) if scope.get("method") == "POST" else None
        if not handler and scope["type"] == "http" and (api_path := parse_api_path(path)):
            scope, handler = self._route_api_path(scope, *api_path)
        if not handler:
            await super().__call__(scope, receive, send)
        elif connection := find_connection(scope):
            await handler(scope, receive, send, connection)
        else:
            await AsgiConnection(receive, send).run_handler(handler, scope)

    def _route_api_path(
        self, scope: Scope, path: str, deployment: str | None
    ) -> tuple[Scope, InferenceHandler | None]:
        """Return `scope` with its path normalized under `/v1`, and its handler unless FastAPI's."""
        scope = {**scope, "path": f"{scope.get('root_path', '')}/v1{path}"}
        if deployment:
            scope[DEPLOYMENT_KEY] = deployment
        handler = self._inference_handlers.get(f"/v1{path}")
        endpoint = find_endpoint(scope["method"], path)
        # Without `passthrough`, another method on an inference path gets FastAPI's 405.
        if endpoint and (not handler or self.state.service.runtime_config.config.passthrough):
            is_anthropic = any(name == b"anthropic-version" for name, _ in scope["headers"])
            dialect, state = get_dialect("messages" if is_anthropic else "chat"), self.state
            return scope, PassthroughHandler(endpoint, dialect, state.service, state.authenticator)
        return scope, handler if scope["method"] == "POST" else None

    async def _start_without_lifespan(self) -> None:
        """For a caller that sends no lifespan events. It stops when the loop cancels its tasks."""
        if self._startup is None:
            self._startup = asyncio.get_running_loop().create_future()
            self._service_task = asyncio.create_task(self._run_until_cancelled(self._startup))
        await asyncio.shield(self._startup)

    async def _run_until_cancelled(self, startup: asyncio.Future[None]) -> None:
        try:
            async with self.run_service(owns_signals=False):
                startup.set_result(None)
                await asyncio.Future()
        except Exception as error:
            if startup.done():
                raise
            startup.set_exception(error)
        finally:
            self._startup = None

    @asynccontextmanager
    async def run_service(self, owns_signals: bool) -> AsyncIterator[None]:
        async with self.state.service.run_jobs(owns_signals):
            self.is_running = True
            try:
                yield
            finally:
                self.is_running = False

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        bodies = yaml.safe_load(files(__package__).joinpath("bodies.yaml").read_bytes())
        for path, schema in bodies.items():
            content = {"application/json": {"schema": schema}}
            document["paths"][f"/v1{path}"]["post"]["requestBody"] = {
                "required": True,
                "content": content,
            }
        return document


async def _run_inference() -> None:
    """Same request and response as the vendor's API. Unknown fields are forwarded both ways."""
    # `Application.__call__` serves the exact path. Only the path plus a newline is routed here.
    raise HTTPException(404)


@asynccontextmanager
async def _run_lifespan(app: Application) -> AsyncIterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    async with app.run_service(owns_signals=is_main_thread):
        if is_main_thread:
            operations.install_sigterm_handler(app.state)
        # Requests create few reference cycles, so exclude start-up objects from collection.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        yield
    if app.state.service.lost_rows_at_exit and app.on_rows_lost:
        app.on_rows_lost()


async def _handle_exception(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            request_error = error
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path[:200]}"
            request_error = RequestError(
                message, status=error.status_code, headers={**(error.headers or {})}
            )
        case RequestValidationError():
            detail = error.errors()[0]
            name = str(detail["loc"][-1])
            request_error = RequestError(f"Invalid '{name}': {detail['msg']}", param=name)
        case _:
            request_error = RequestError("The database cannot be reached.", status=503)
    dialect = get_dialect("messages" if models.is_anthropic(request) else "chat")
    body = dialect.encode_error(request_error)
    return Response(body, request_error.status, request_error.headers, "application/json")
