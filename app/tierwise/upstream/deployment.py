"""`Deployment`: one endpoint of a model, with its own request format, price and health."""

import time

from msgspec.structs import replace

from tierwise.config.models import Endpoint
from tierwise.core import log
from tierwise.core.commands import Call, CallPurpose, Failure, FailureKind
from tierwise.core.errors import RequestError, UsageError
from tierwise.core.request import Request
from tierwise.dialects import parameters, registry
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.failover.breaker import CircuitBreaker
from tierwise.upstream.prices import ModelPricing
from tierwise.upstream.request_builder import JsonRequestBuilder, RequestBuilder, TextRequestBuilder
from tierwise.upstream.transport import SendResult, Transport

# OpenAI refuses logprobs with 400 or 403, Mistral with 422, and OpenRouter finds no backend.
_LOGPROB_REFUSAL_STATUSES = (400, 403, 404, 422)
# Some models refuse logprobs only along with one of these, so a refusal is kept per combination.
_LOGPROB_SENSITIVE_FIELDS = frozenset({"tools", "response_format", "reasoning_effort", "n"})
_LOGPROB_REFUSAL_TTL_S = 3600


class Deployment:
    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        self.name = endpoint.name
        self.weight = endpoint.weight
        self.model = model = endpoint.model
        self.transport = transport
        self.pricing = ModelPricing(endpoint.path, model)
        self.breaker = CircuitBreaker()
        self.success_count = self.failure_count = 0
        # Both are maintained by `HangDetector`. The set holds the pending calls that were sent
        # after the deployment's latest response.
        self.is_hung = False
        self.unanswered_calls: set[object] = set()
        try:
            targets = registry.resolve_targets(endpoint.targets)
        except RequestError as error:
            raise UsageError(f"models.{endpoint.path}.params: {error}") from None
        self.target = targets[0]
        is_model_in_path = any("{model}" in path for path in model.preset.get("paths", {}).values())
        self._builder: RequestBuilder = (
            TextRequestBuilder(self.target)
            if model.command
            else JsonRequestBuilder(targets, model.preset.get("body_fields", {}), is_model_in_path)
        )
        self._privacy_fields = model.privacy_fields
        self._has_logprobs = model.logprobs and self.target.api != "messages"
        self._logprobs_refused_until: dict[frozenset[str], float] = {}

    @property
    def refuses_logprobs(self) -> bool:
        return time.monotonic() < max(self._logprobs_refused_until.values(), default=0)

    def get_unsupported_reason(self, call: Call) -> str | None:
        """Return why the model cannot be sent `call`, or None."""
        try:
            self._builder.validate_call(call)
        except RequestError as error:
            return str(error)
        return None

    async def send_call(self, call: Call, live: bool, record: DispatchRecord) -> SendResult:
        """Send `call`, and send it again without logprobs if the model refuses them."""
        if self._privacy_fields is not None and call.is_background:
            call = replace(call, privacy_fields=self._privacy_fields)
        if not call.logprobs or call.request.requests_logprobs:
            return await self._send_request(call, live, record)
        if call.purpose == CallPurpose.CHECK and (
            logprob_params := self.target.logprob_check_params
        ):
            call = replace(call, request=call.request.replace_fields(**logprob_params))
        # A request with a side effect cannot be repeated without logprobs after a refusal.
        if call.request.constraints.effect or not self.supports_logprobs(call.request):
            return await self._send_request(replace(call, logprobs=False), live, record)
        result = await self._send_request(call, live, record)
        if not (isinstance(result, Failure) and result.status in _LOGPROB_REFUSAL_STATUSES):
            return result
        # Error messages vary by provider, so only success without logprobs confirms a refusal.
        retry_result = await self._send_request(replace(call, logprobs=False), live, record)
        if not isinstance(retry_result, Failure):
            expires_at = time.monotonic() + _LOGPROB_REFUSAL_TTL_S
            self._logprobs_refused_until[_get_refusal_key(call.request)] = expires_at
            log.warning("logprobs_refused", model=call.model, status=result.status)
        return retry_result

    def supports_logprobs(self, request: Request) -> bool:
        refused_until = self._logprobs_refused_until
        if refused_until and time.monotonic() < refused_until.get(_get_refusal_key(request), 0):
            return False
        if not self._has_logprobs:
            return False
        try:
            return not self.target.restrictions or parameters.accepts_logprobs(request, self.target)
        except RequestError:
            return False

    async def _send_request(self, call: Call, live: bool, record: DispatchRecord) -> SendResult:
        try:
            request = self._builder.build_request(call, live)
        except RequestError as error:
            return Failure(FailureKind.UNSUPPORTED, str(error), 400)
        call.request.compact_messages()
        return await self.transport.send_request(request, record)


def _get_refusal_key(request: Request) -> frozenset[str]:
    return _LOGPROB_SENSITIVE_FIELDS.intersection(request.options)
