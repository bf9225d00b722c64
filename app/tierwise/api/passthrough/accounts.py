"""Selects the provider account that receives a relayed request."""

from collections.abc import Iterator
from functools import lru_cache

import aiohttp

from tierwise.config.models import Endpoint, Model
from tierwise.config.passthrough import PASSTHROUGH_NAME
from tierwise.core.errors import RequestError
from tierwise.core.request import DEFAULT_ISSUER
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.upstream.account import AccountClient


class AccountDirectory:
    def __init__(self, runtime_config: RuntimeConfig, session: aiohttp.ClientSession) -> None:
        self._config = runtime_config.config
        self._session = session
        self._clients: dict[str, AccountClient] = {}
        self.accounts = [
            AccountClient(PASSTHROUGH_NAME, account.build_model(), session)
            for account in self._config.passthrough
        ]

    def select_account(self, is_anthropic: bool) -> AccountClient:
        """Return the first `passthrough` account that has the client's API."""
        for account in self.accounts:
            if (account.model.api == "messages") == is_anthropic:
                return account
        vendor = "Anthropic" if is_anthropic else "OpenAI"
        message = f"No account in `passthrough` has {vendor}'s API; add one to the list."
        raise RequestError(message, status=404, code="passthrough_disabled")

    def get_model_account(self, model_key: str) -> AccountClient:
        """Return the account of the first deployment of `models[model_key]`."""
        endpoint = self._config.models[model_key].list_endpoints(model_key)[0]
        if endpoint.model.api in ("command", "messages"):
            message = f"The model {model_key!r} has `api: {endpoint.model.api}`, not this endpoint."
            raise RequestError(message, code="unsupported_feature", param="model")
        return self._get_client(endpoint)

    def list_response_holders(self, issuer: str) -> list[AccountClient]:
        """Return each account that may store a response of `issuer`, in the order to try them."""
        accounts = [self._get_client(endpoint) for endpoint in self._find_endpoints(issuer)]
        if issuer == DEFAULT_ISSUER:
            accounts[:0] = [a for a in self.accounts if a.model.api != "messages"]
        unique_accounts: dict[object, AccountClient] = {}
        for account in accounts:
            unique_accounts.setdefault(_get_account_key(account.model), account)
        return list(unique_accounts.values())

    def _find_endpoints(self, issuer: str) -> Iterator[Endpoint]:
        for key, model in self._config.models.items():
            for endpoint in model.list_endpoints(key):
                issuers = [t.issuer for t in endpoint.targets if t.api == "responses"]
                if issuers and issuer in (DEFAULT_ISSUER, *issuers):
                    yield endpoint

    def _get_client(self, endpoint: Endpoint) -> AccountClient:
        if endpoint.path not in self._clients:
            client = AccountClient(endpoint.path, endpoint.model, self._session)
            self._clients[endpoint.path] = client
        return self._clients[endpoint.path]


def _get_account_key(model: Model) -> object:
    return model.url.rstrip("/"), model.key_env, frozenset(model.headers.items())


# One for each loaded configuration, so that its cloud credentials are reused.
get_account_directory = lru_cache(maxsize=2)(AccountDirectory)
