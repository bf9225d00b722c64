"""One relayed request: its authorization, quota, transfer and ledger row."""

import hashlib
import math
import time
from collections.abc import Mapping
from urllib.parse import parse_qsl

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from tierwise.api.body import read_body
from tierwise.api.passthrough import billing, multipart, request_body, response_relay
from tierwise.api.passthrough.accounts import get_account_directory
from tierwise.api.passthrough.endpoints import AllowedEndpoint, Billing
from tierwise.api.passthrough.request_body import RelayedBody
from tierwise.api.paths import DEPLOYMENT_KEY
from tierwise.api.responder import ResponseSender
from tierwise.config.models import Model
from tierwise.core.client import ApiClient
from tierwise.core.commands import CallPurpose, FailureKind
from tierwise.core.decision import AttemptReason
from tierwise.core.errors import RequestError
from tierwise.core.ids import generate_id
from tierwise.core.request import encode_raw
from tierwise.dialects import provenance
from tierwise.dialects.body import STRING_DECODER, decode_field, select_headers
from tierwise.proxy import model_lookup
from tierwise.quotas.key_quota import KeyQuota
from tierwise.quotas.meter import UNITS_PER_USD
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.service.service import Service
from tierwise.store.ledger import (
    AttemptRecord,
    CallRecord,
    CompletionStatus,
    LedgerEntry,
    RequestDetails,
)
from tierwise.upstream.account import AccountClient
from tierwise.upstream.http import UPSTREAM_ERRORS, is_response_timeout
from tierwise.upstream.secrets import Redactor

# No credential is listed, nor a header that selects an organization, project or workspace.
_FORWARDED_HEADERS = (
    *(b"content-type", b"accept", b"range", b"idempotency-key"),
    *(b"anthropic-version", b"anthropic-beta", b"openai-beta"),
)
# Some clients put their key in the query. `api-version` belongs to the account's `url`.
_DROPPED_PARAMETERS = frozenset(
    {"api-version", "model", "key", "api-key", "api_key", "subscription-key", "access_token"}
)


class RelayExchange:
    def __init__(
        self,
        service: Service,
        runtime_config: RuntimeConfig,
        client: ApiClient,
        endpoint: AllowedEndpoint,
        scope: Scope,
        sender: ResponseSender,
    ) -> None:
        self._service, self._runtime_config, self._client = service, runtime_config, client
        self._endpoint, self._scope, self._sender = endpoint, scope, sender
        self._headers: Mapping[bytes, bytes] = dict(scope["headers"])
        self._directory = get_account_directory(runtime_config, service.session)
        self._path: str = scope["path"].removeprefix(scope.get("root_path", "") + "/v1")
        self._rewrite: response_relay.Rewriter | None = None
        self._scanner = billing.UsageScanner()
        self._failure: str | None = FailureKind.CANCELLED  # until the response has been relayed
        self._is_billed = True  # false once the provider is known to have done no work
        self._received_at, self._started_at = time.time(), time.monotonic()

    def authorize_endpoint(self) -> None:
        """Raise 403 if the key may not use the endpoint, whatever the body."""
        client, resource = self._client, self._endpoint.resource
        if resource and not client.can_access_resource(resource):
            message = (
                f"The key {client.name!r} has no access to the provider account's {resource}; "
                f"grant it with `tierwise keys update {client.name} --shared {resource}`."
            )
            raise RequestError(message, status=403, code="permission_denied")
        if self._endpoint.billing is not Billing.DEFERRED:
            return
        if client.budget_usd is not None:
            raise model_lookup.build_unpriced_error(client, "a batch or background request")
        if client.tokens_per_minute or (client.routes and not self._endpoint.has_model):
            message = (
                f"The key {client.name!r} has a `--route` or `--tpm` limit, which cannot be "
                "applied to a batch or background request."
            )
            raise RequestError(message, status=403, code="permission_denied")

    async def read_request_body(self, receive: Receive) -> RelayedBody:
        """Stream the body, unless it is JSON with a model or must be inspected or signed whole."""
        endpoint, headers, delimiter = self._endpoint, self._headers, None
        if endpoint.has_model:
            delimiter = multipart.get_delimiter(headers.get(b"content-type", b"").decode("latin-1"))
        # A form may name another model after its file.
        is_inspected = endpoint.has_model and (not delimiter or bool(self._client.routes))
        if not (
            is_inspected
            or self._scope["method"] != "POST"
            or self._path.startswith("/responses/")  # may be sent to several accounts
            or b"content-encoding" in headers
            or any(account.signs_body for account in self._directory.accounts)
        ):
            size = int(headers[b"content-length"]) if b"content-length" in headers else None
            return await request_body.open_streamed_body(receive, size, delimiter)
        limit = int(self._runtime_config.config.limits.body_mb * 2**20)
        reserve_memory = self._service.capacity.reserve_memory
        content = await read_body(self._scope, receive, headers, limit, reserve_memory)
        if delimiter:
            return request_body.parse_form_body(content, delimiter)
        return request_body.parse_json_body(content) if endpoint.has_model else RelayedBody(content)

    async def relay_request(self, body: RelayedBody) -> None:
        accounts, model = self._select_accounts(body)
        quota = KeyQuota(self._service.quota_manager, self._client)
        input_units = billing.estimate_input(self._endpoint.billing, body.fields)
        cost_usd, token_count = 0.0, 0
        try:
            await self._reserve_quota(quota, model, body, input_units)
            request_id = generate_id(self._received_at)
            self._sender.response_headers.append((b"x-tierwise-id", request_id.encode()))
            self._sender.watch_disconnect(None)
            try:
                await self._transfer_data(accounts, body)
            finally:
                entry = self._build_entry(request_id, model, input_units)
                cost_usd = entry.cost_usd
                token_count = entry.prompt_tokens + entry.completion_tokens
                self._service.pipeline.record_entry(entry, None)
        finally:
            quota.commit_totals(cost_usd, token_count)

    def _select_accounts(self, body: RelayedBody) -> tuple[list[AccountClient], Model]:
        """Return the accounts to try, and the model to price. Sets `body.model` to its id."""
        if self._endpoint.has_model:
            account = self._authorize_model(body)
            return [account], account.model.model_copy(
                update={"model": body.model or account.model.model}
            )
        if self._path.startswith("/responses/"):
            accounts = self._resolve_response_id()
        else:
            is_anthropic = b"anthropic-version" in self._headers or self._path.startswith(
                "/messages/"
            )
            accounts = [self._directory.select_account(is_anthropic)]
        if self._path.startswith("/messages/batches") and not self._path.endswith("/results"):
            self._rewrite = response_relay.rewrite_results_url
        return accounts, self._directory.accounts[0].model

    def _authorize_model(self, body: RelayedBody) -> AccountClient:
        name = body.model = self._scope.get(DEPLOYMENT_KEY) or body.model
        if not name and self._client.routes:
            message = f"The key {self._client.name!r} is limited to some models; set 'model'."
            raise RequestError(message, status=403, code="permission_denied", param="model")
        fields = body.fields or {}
        if previous_id := decode_field(fields, "previous_response_id", STRING_DECODER):
            upstream_id = provenance.decode_response_id(previous_id)[1]
            fields["previous_response_id"] = encode_raw(upstream_id)
        if name:
            runtime_config, is_text = self._runtime_config, self._endpoint.is_text
            route_name = model_lookup.find_route_name(runtime_config, name, is_text)
            model_lookup.require_model_access(self._client, name, route_name)
            if route_name:
                last_model = runtime_config.routes[route_name].last_model
                account = self._directory.get_model_account(last_model)
                body.model = account.model.model
                return account
            if not model_lookup.is_model_id(name):
                raise RequestError(f"Invalid 'model': {name[:200]!r} is not an id.", param="model")
        return self._directory.select_account(is_anthropic=False)

    def _resolve_response_id(self) -> list[AccountClient]:
        client_id = self._path.split("/")[2]
        issuer, upstream_id = provenance.decode_response_id(client_id)
        accounts = self._directory.list_response_holders(issuer)
        # The marker may hide any suffix, such as `..`.
        if not (accounts and upstream_id[:1].isalnum()):
            message = f"No provider stores the response {client_id!r}."
            raise RequestError(message, status=404, code="response_not_found")
        if upstream_id != client_id:
            self._path = self._path.replace(client_id, upstream_id, 1)
            self._rewrite = response_relay.create_id_rewriter(upstream_id, client_id)
        return accounts

    async def _reserve_quota(
        self, quota: KeyQuota, model: Model, body: RelayedBody, input_units: billing.UnitCounts
    ) -> None:
        kind, max_cost = self._endpoint.billing, 0
        if self._client.budget_usd is not None:
            if kind is Billing.COMPLETION_TOKENS and body.fields:
                billing.apply_token_limit(body.fields)
            if (max_usd := billing.compute_max_cost(kind, model, body.fields)) is None:
                subject = f"{self._path} with the model {body.model!r}"
                raise model_lookup.build_unpriced_error(self._client, subject)
            max_cost = math.ceil(max_usd * UNITS_PER_USD)
        await quota.count_request()
        if kind is not Billing.FREE and self._client.tokens_per_minute:
            max_output = billing.count_max_output(kind, body.fields)
            await quota.reserve_tokens(max(1, input_units.get("input_tokens", 0) + max_output))
        await quota.reserve_cost(max_cost, max_cost)

    async def _transfer_data(self, accounts: list[AccountClient], body: RelayedBody) -> None:
        response = None
        try:
            for account in accounts:
                response, redact = await self._send_request(account, body)
                if response.status != 404 or account is accounts[-1]:
                    break
                response.release()
            assert response
            if 200 <= response.status < 300:
                await response_relay.relay_body(
                    response, self._sender, self._scanner.feed_chunk, self._rewrite
                )
                self._failure = None
            else:
                self._failure, self._is_billed = str(response.status), False
                await response_relay.relay_error(response, redact, self._sender)
        except UPSTREAM_ERRORS as error:
            if isinstance(error.__cause__, RequestError | ClientDisconnect):  # from the upload
                self._is_billed = False
                raise error.__cause__ from None
            if is_response_timeout(error):
                self._failure = FailureKind.TIMEOUT
                message = "The provider did not respond within `timeout_s`."
                raise RequestError(message, status=504, code="upstream_timeout") from None
            self._failure = FailureKind.CONNECTION
            self._is_billed &= response is not None
            # aiohttp's message contains the upstream's address, which must not reach clients.
            message = f"The connection to the provider failed ({type(error).__name__})."
            raise RequestError(message, status=502, code="upstream_connection") from None
        finally:
            if response:
                response.release()

    async def _send_request(
        self, account: AccountClient, body: RelayedBody
    ) -> tuple[aiohttp.ClientResponse, Redactor]:
        content = body.encode_content()
        headers = select_headers(self._headers, *_FORWARDED_HEADERS)
        if self._client.name and (idempotency_key := headers.get("idempotency-key")):
            # Clients share the provider's account, so an equal value could replay another's result.
            scoped_key = f"{self._client.id}:{idempotency_key}"
            headers["idempotency-key"] = hashlib.sha256(scoped_key.encode()).hexdigest()
        if body.fields is not None:
            headers["content-type"] = "application/json"
        if body.remainder and body.remainder_size is not None:
            headers["content-length"] = str(len(content) + body.remainder_size)
        parameters = parse_qsl(self._scope["query_string"].decode("latin-1"))
        query = [item for item in parameters if item[0].lower() not in _DROPPED_PARAMETERS]
        return await account.send_request(
            self._scope["method"], self._path, query, headers, content, body.remainder
        )

    def _build_entry(
        self, request_id: str, model: Model, input_units: billing.UnitCounts
    ) -> LedgerEntry:
        kind, units, is_estimated = self._endpoint.billing, {}, False
        # A stored object repeats the usage of the request that created it.
        if self._is_billed and kind is not Billing.FREE:
            units = self._scanner.parse_units() if self._endpoint.has_model else {}
            if kind is Billing.CHARACTERS:
                units |= input_units
            elif not units:
                # A stream of `/completions` has about one token in each event.
                is_streamed_text = kind is Billing.COMPLETION_TOKENS
                output_tokens = self._scanner.event_count if is_streamed_text else 0
                units, is_estimated = input_units | {"output_tokens": output_tokens}, True
        cost_usd = (billing.compute_cost(model, units) or 0.0) if units else 0.0
        usage = billing.to_token_usage(units, is_estimated)
        name = model_lookup.get_ledger_name(model)
        latency_s, failure = time.monotonic() - self._started_at, self._failure
        ending: CompletionStatus = "served"
        if failure:
            ending = "cancelled" if failure == FailureKind.CANCELLED else "failed"
        call = CallRecord(name, CallPurpose.ANSWER, usage, cost_usd, latency_s, failure)
        return LedgerEntry(
            id=request_id,
            at=self._received_at,
            route=name,
            api=self._endpoint.api,
            client=self._client.name,
            request_group="",
            ending=ending,
            tier=name,
            reason=AttemptReason.DIRECT,
            cheap=False,
            score=None,
            prompt_tokens=usage.prompt,
            completion_tokens=usage.completion,
            estimated=is_estimated,
            cost_usd=cost_usd,
            top_tier_usd=cost_usd,
            latency_s=latency_s,
            audit_probability=0.0,
            story=RequestDetails([AttemptRecord(name, AttemptReason.DIRECT)], [call]),
        )
