"""The `passthrough` section: the provider accounts that serve what no route or model does."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from tierwise.config.models import Model
from tierwise.core.settings import Positive, Settings

# In the ledger and in metrics, the route of a passed-through request is this, or starts with it.
PASSTHROUGH_NAME = "passthrough"


class AccountSettings(Settings):
    """Each field has the meaning and the default of the same field of `Model`."""

    provider: str | None = None
    url: str | None = None
    api: Literal["chat", "responses", "messages"] | None = None
    key_env: str | None = None
    key_header: str | None = None
    auth: str | None = None
    region: str | None = None
    project: str | int | None = None
    headers: dict[str, str] = Field({}, repr=False)
    timeout_s: Positive | None = None
    retries: int | None = None

    @model_validator(mode="after")
    def _validate_as_model(self) -> Self:
        try:
            self.build_model()
        except ValidationError as error:
            detail = error.errors()[0]
            location = "".join(f"`{part}`: " for part in detail["loc"][:1])
            raise ValueError(location + detail["msg"].removeprefix("Value error, ")) from None
        return self

    def build_model(self, model_id: str = PASSTHROUGH_NAME, **overrides: object) -> Model:
        values = self.model_dump(exclude_unset=True)
        return Model.model_validate(values | overrides | {"model": model_id})


def _wrap_single_account(value: object) -> object:
    if value is None or value is False:
        return ()
    if not isinstance(value, dict | list | tuple):
        raise ValueError("write an account, such as {provider: openai}, or a list of accounts")
    return [value] if isinstance(value, dict) else value


PassthroughAccounts = Annotated[tuple[AccountSettings, ...], BeforeValidator(_wrap_single_account)]
