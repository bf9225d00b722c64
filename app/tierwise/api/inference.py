"""The inference endpoints: authenticate and parse a request, then send the pipeline's response.

They are plain ASGI, since a FastAPI route would nearly double the CPU cost of a hop.
"""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tierwise.api.asgi import ClientConnection
from tierwise.api.auth import Authenticator, Headers
from tierwise.api.body import read_body
from tierwise.api.passthrough.endpoints import UNPARSED_RESPONSE
from tierwise.api.passthrough.exchange import RelayExchange
from tierwise.api.passthrough.request_body import RelayedBody, parse_json_body
from tierwise.api.paths import DEPLOYMENT_KEY, set_json_model
from tierwise.api.responder import ResponseSender
from tierwise.core import log
from tierwise.core.client import ApiClient
from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.request import Request
from tierwise.dialects.base import Dialect
from tierwise.proxy.capacity import build_overload_error
from tierwise.proxy.model_lookup import find_route_name, resolve_model
from tierwise.proxy.pipeline import PipelineResponse
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.service.service import Service


class InferenceHandler:
    def __init__(self, dialect: Dialect, service: Service, authenticator: Authenticator) -> None:
        self._dialect = dialect
        self._service = service
        self._authenticator = authenticator

    async def __call__(
        self, scope: Scope, receive: Receive, send: Send, connection: ClientConnection
    ) -> None:
        service, sender = self._service, ResponseSender(self._dialect, connection, send)
        service.in_flight += 1
        try:
            await self._handle_request(scope, receive, sender)
        except RequestError as error:
            service.metrics.refused.labels(error.status).inc()
            await sender.send_error(error)
        except InvalidResponseError as error:  # in a field that is first read when it is encoded
            await sender.send_error(RequestError(f"The model failed: {error}", status=502))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            if not sender.is_disconnected:
                await sender.send_error(RequestError("The proxy is shutting down.", status=503))
        except Exception:
            log.exception("request_failed")
            await sender.send_error(RequestError("The proxy failed; see its log.", status=500))
        finally:
            service.in_flight -= 1
            sender.release_connection()

    def _admit_client(self, headers: Headers) -> ApiClient:
        """Authentication and load shedding come first, so that a refused body is never read."""
        client = self._authenticator.authenticate_client(headers)
        if self._service.in_flight > self._service.capacity.max_requests:
            raise build_overload_error(f"{self._service.capacity.max_requests} requests")
        return client

    def _parse_request(self, body: bytes, headers: Headers) -> Request:
        return self._dialect.parse_request(body, headers)

    async def _handle_request(self, scope: Scope, receive: Receive, sender: ResponseSender) -> None:
        service, runtime_config = self._service, self._service.runtime_config
        headers = dict(scope["headers"])
        client = self._admit_client(headers)
        max_bytes = int(runtime_config.config.limits.body_mb * 2**20)
        body = await read_body(scope, receive, headers, max_bytes, service.capacity.reserve_memory)
        if DEPLOYMENT_KEY in scope:
            body = set_json_model(body, scope[DEPLOYMENT_KEY])
        try:
            request = self._parse_request(body, headers)
        except RequestError as error:
            if not (relayed_body := self._parse_relayed_body(runtime_config, body, error)):
                raise
            exchange = RelayExchange(
                service, runtime_config, client, UNPARSED_RESPONSE, scope, sender
            )
            exchange.authorize_endpoint()
            await exchange.relay_request(relayed_body)
            return
        del body  # a converted request holds no reference to it
        if request.model not in runtime_config.routes:
            runtime_config, client, request = resolve_model(
                runtime_config, service.session, client, request
            )
        await self._serve_request(runtime_config, client, request, scope, sender)

    def _parse_relayed_body(
        self, runtime_config: RuntimeConfig, content: bytes, error: RequestError
    ) -> RelayedBody | None:
        """Return a Responses body that the dialect rejected with `error`, if it may be relayed."""
        config = runtime_config.config
        if not (config.passthrough and self._dialect.name == "responses"):
            return None
        body = parse_json_body(content)
        if not body.model:
            return None
        if not (route_name := find_route_name(runtime_config, body.model, use_patterns=True)):
            return body
        # The relay does not apply a model's `params`, which must hold on every call.
        last_model = config.models[runtime_config.routes[route_name].last_model]
        return body if error.param == "background" and not last_model.params else None

    async def _serve_request(
        self,
        runtime_config: RuntimeConfig,
        client: ApiClient,
        request: Request,
        scope: Scope,
        sender: ResponseSender,
    ) -> None:
        sender.watch_disconnect(self._dialect.get_keep_alive(request) if request.stream else None)

        async def send_response(response: PipelineResponse) -> None:
            if response.failure:
                await sender.send_failure(response.tier, response.failure)
            elif response.stream:
                await sender.relay_stream(response.stream, response.tier)
            else:
                assert response.body is not None
                if request.stream:
                    await sender.send_events(response.body, is_last=True)
                else:
                    await sender.send_body(200, response.body)

        await self._service.pipeline.serve_request(
            runtime_config, client, request, scope["headers"], sender, send_response
        )
