import math
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, Option, Typer

from tierwise.cli.options import AsJson, ConfigFile
from tierwise.cli.output import print_json
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_timestamp, format_usd
lazy from tierwise.config.load import DEFAULT_FILE, ConfigSource
lazy from tierwise.config.patterns import match_name
lazy from tierwise.core.client import ApiClient, SharedResource
lazy from tierwise.reporting.key_status import KeyStatus, read_spending
lazy from tierwise.store import keys
lazy from tierwise.store.engine.database import Database
lazy from tierwise.store.engine.migrate import open_database

command = Typer(help="Create, list, change and revoke client keys.", no_args_is_help=True)

_MAX_LIMIT = 10**9
_NO_LIMIT_HELP = "`none` removes the limit."

KeyName = Annotated[str, Argument(metavar="NAME")]
AllowedRoutes = Annotated[
    list[str] | None,
    Option(
        "--route",
        metavar="NAME",
        help="An allowed route, model or glob. Repeat it; `*` is all.",
    ),
]
SharedResources = Annotated[
    list[str] | None,
    Option(
        metavar="KIND",
        help="Grant the account's `files`, `batches` or `responses`. Repeat it, or `none`.",
    ),
]
BudgetUsd = Annotated[str | None, Option(metavar="USD", help=f"The spend limit. {_NO_LIMIT_HELP}")]
BudgetPeriod = Annotated[
    Literal["day", "month", "ever"] | None,
    Option(help="When the budget resets, in UTC. Default: ever."),
]
MaxTokens = Annotated[
    int | None,
    Option(
        min=1,
        max=_MAX_LIMIT,
        metavar="N",
        help="Under a budget, the token limit of a request that gives none. Default: 4096.",
    ),
]
RequestsPerMinute = Annotated[
    str | None, Option(metavar="N", help=f"Requests a minute. {_NO_LIMIT_HELP}")
]
TokensPerMinute = Annotated[
    str | None, Option(metavar="N", help=f"Tokens a minute. {_NO_LIMIT_HELP}")
]
StoreText = Annotated[
    bool | None, Option(help="Without stored text, its requests are never audited or cached.")
]


@command.command("create")
def create_key(
    name: KeyName,
    config: ConfigFile = None,
    route: AllowedRoutes = None,
    budget: BudgetUsd = None,
    per: BudgetPeriod = None,
    max_tokens: MaxTokens = None,
    rpm: RequestsPerMinute = None,
    tpm: TokensPerMinute = None,
    store_text: StoreText = None,
    shared: SharedResources = None,
) -> None:
    """Create a key and print its secret once."""
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", name, re.ASCII):
        raise UsageError("NAME must be at most 64 ASCII letters, digits and . _ - @ +")
    key_settings = _parse_key_options(
        config, route, budget, per, max_tokens, rpm, tpm, store_text, shared
    )
    if (per or max_tokens) and key_settings.get("budget_usd") is None:
        raise UsageError("--per and --max-tokens require a budget; add --budget")
    database = _open_key_database(config, create=True)
    print(keys.create_key(database, ApiClient(name, **key_settings), time.time()))
    print(f"Created the key {name!r} in {database}. It cannot be shown again.", file=sys.stderr)


@command.command("update")
def update_key(
    name: KeyName,
    config: ConfigFile = None,
    route: AllowedRoutes = None,
    budget: BudgetUsd = None,
    per: BudgetPeriod = None,
    max_tokens: MaxTokens = None,
    rpm: RequestsPerMinute = None,
    tpm: TokensPerMinute = None,
    store_text: StoreText = None,
    shared: SharedResources = None,
) -> None:
    """Change the given settings of a key."""
    if not (
        key_settings := _parse_key_options(
            config, route, budget, per, max_tokens, rpm, tpm, store_text, shared
        )
    ):
        raise UsageError("no setting to change: pass an option such as --budget 50")
    keys.update_key(_open_key_database(config), name, key_settings)
    print(f"Changed the key {name!r}.")


@command.command("revoke")
def revoke_key(name: KeyName, config: ConfigFile = None) -> None:
    """Stop a key from working, on every replica, within two seconds."""
    keys.revoke_key(_open_key_database(config), name, time.time())
    print(f"Revoked the key {name!r}.")


@command.command("list")
def list_keys(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show each key's limits and spend."""

    statuses = read_spending(_open_key_database(config))
    if as_json:
        print_json(statuses)
        return
    if not statuses:
        print("There are no keys; `tierwise keys create NAME` makes one.")
        return
    rows = [("NAME", "KEY", "REQUESTS", "SPENT", "TERMS")]
    rows += [
        (
            key.name,
            f"…{key.hint}",
            f"{key.requests:,}",
            format_usd(key.spent_usd),
            _format_key_limits(key),
        )
        for key in statuses
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())


def _format_key_limits(key: KeyStatus) -> str:
    if key.revoked_at:
        return f"revoked {format_timestamp(key.revoked_at)}"
    limits = [f"only {', '.join(key.routes)}"] if key.routes else []
    if budget := key.budget:
        period = {"day": " today", "month": " this month", "ever": ""}[budget.per]
        reserved = f", {format_usd(budget.reserved_usd)} reserved" if budget.reserved_usd else ""
        limits.append(
            f"{format_usd(budget.spent_usd)} of {format_usd(budget.usd)}{period}{reserved}"
        )
    for unit, rate in (("requests", key.requests_per_minute), ("tokens", key.tokens_per_minute)):
        if rate:
            limits.append(f"{rate:,} {unit} a minute")
    if key.shared:
        limits.append(f"shared {', '.join(key.shared)}")
    if not key.store_text:
        limits.append("no stored text")
    return "; ".join(limits) or "no limits"


def _open_key_database(config: Path | None, create: bool = False) -> Database:
    return open_database(ConfigSource(config).resolve_database_url(), create=create)


def _parse_key_options(
    config: Path | None,
    routes: list[str] | None,
    budget: str | None,
    per: str | None,
    max_tokens: int | None,
    rpm: str | None,
    tpm: str | None,
    store_text: bool | None,
    shared: list[str] | None,
) -> dict[str, Any]:
    """Return the `ApiClient` fields that the options set."""
    options = {"budget_per": per, "max_tokens": max_tokens, "store_text": store_text}
    key_settings: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None
    }
    if routes:
        key_settings["routes"] = () if "*" in routes else _validate_routes(config, routes)
    if shared:
        key_settings["shared"] = _parse_shared_resources(shared)
    if budget is not None:
        key_settings["budget_usd"] = _parse_limit("--budget", budget, float, 0)
    if rpm is not None:
        key_settings["requests_per_minute"] = _parse_limit("--rpm", rpm, int, 1)
    if tpm is not None:
        key_settings["tokens_per_minute"] = _parse_limit("--tpm", tpm, int, 1)
    return key_settings


def _parse_shared_resources(values: list[str]) -> tuple[str, ...]:
    names, known_names = [value.lower() for value in values], get_args(SharedResource)
    if names == ["none"]:
        return ()
    if unknown := [name for name in names if name not in known_names]:
        raise UsageError(
            f"--shared {unknown[0]!r}: write one of {', '.join(known_names)}, or only `none`"
        )
    return tuple(dict.fromkeys(names))


def _parse_limit(option: str, text: str, number_type: type[float], minimum: int) -> float | None:
    if text.lower() == "none":
        return None
    try:
        value = number_type(text)
    except ValueError:
        value = math.nan
    if not minimum <= value <= _MAX_LIMIT:
        description = "a whole number" if number_type is int else "a number"
        raise UsageError(
            f"{option} {text!r}: write {description} from {minimum} to {_MAX_LIMIT}, or `none`"
        )
    return value


def _validate_routes(config: Path | None, names: list[str]) -> tuple[str, ...]:
    # Without a file there is only the database, and nothing to check the names against.
    if config or DEFAULT_FILE.exists():
        settings = ConfigSource(config).load_config()
        known_names = [*settings.routes, *settings.models]
        unknown = [
            name
            for name in names
            if not match_name(name, known_names)
            and not any(match_name(known_name, [name]) for known_name in known_names)
        ]
        if unknown and not settings.passthrough:
            raise UsageError(f"--route {unknown[0]!r}: write one of {', '.join(known_names)}")
    return tuple(dict.fromkeys(names))
