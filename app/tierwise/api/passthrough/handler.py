"""The ASGI handler of the allow-listed endpoints."""

from starlette.types import Receive, Scope

from tierwise.api.auth import Authenticator
from tierwise.api.inference import InferenceHandler
from tierwise.api.passthrough.endpoints import AllowedEndpoint
from tierwise.api.passthrough.exchange import RelayExchange
from tierwise.api.responder import ResponseSender
from tierwise.core.errors import RequestError
from tierwise.dialects.base import Dialect
from tierwise.service.service import Service


class PassthroughHandler(InferenceHandler):
    """`dialect` is the format of the proxy's own errors."""

    def __init__(
        self,
        endpoint: AllowedEndpoint,
        dialect: Dialect,
        service: Service,
        authenticator: Authenticator,
    ) -> None:
        super().__init__(dialect, service, authenticator)
        self._endpoint = endpoint

    async def _handle_request(self, scope: Scope, receive: Receive, sender: ResponseSender) -> None:
        service, runtime_config = self._service, self._service.runtime_config
        client = self._admit_client(dict(scope["headers"]))
        if not runtime_config.config.passthrough:
            message = (
                f"Not Found: {scope['method']} {scope['path'][:200]}. "
                "This endpoint needs `passthrough` in the proxy's configuration."
            )
            raise RequestError(message, status=404, code="passthrough_disabled")
        exchange = RelayExchange(service, runtime_config, client, self._endpoint, scope, sender)
        exchange.authorize_endpoint()
        await exchange.relay_request(await exchange.read_request_body(receive))
