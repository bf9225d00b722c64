"""The base class and field types of configuration and gate files."""

from collections.abc import Container
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _reject_booleans(value: object) -> object:
    # YAML reads `yes` and `on` as true, which would be coerced to 1.
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


Number = Annotated[float, BeforeValidator(_reject_booleans)]
Proportion = Annotated[Number, Field(ge=0, le=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]


def lowercase_keys(raw_values: dict[Any, Any], keys: Container[str]) -> dict[Any, Any]:
    """Lowercase each key in `keys`, unless that creates a duplicate. Other keys are unchanged."""
    result = dict(raw_values)
    for key in raw_values:
        if isinstance(key, str) and key.lower() in keys and key.lower() not in result:
            result[key.lower()] = result.pop(key)
    return result


class Settings(BaseModel):
    # Schemas are built on first use, which keeps start-up short.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_case(cls, raw_values: Any) -> Any:
        if not isinstance(raw_values, dict):
            return raw_values
        values = lowercase_keys(raw_values, cls.model_fields)
        for key, field in cls.model_fields.items():
            value = values.get(key)
            if isinstance(value, str) and value.lower() in get_args(field.annotation):
                values[key] = value.lower()
        return values
