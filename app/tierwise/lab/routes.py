"""Resolves a lab command's route and its tiers' signals."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from pydantic import ValidationError

from tierwise.config.error_formatting import format_validation_error
from tierwise.config.gate_file import read_gate_file
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.routing.route import Route, TierSettings
from tierwise.signals.base import Signal, read_signal

MAX_TIERS = 10


def resolve_route_name(config: Config, name: str | None) -> str:
    if name is None and len(config.routes) == 1:
        return next(iter(config.routes))
    if name not in config.routes:
        route_names = ", ".join(config.routes) or "none"
        raise UsageError(f"--route: name one of the configuration's routes ({route_names})")
    return name


def build_route(models: Sequence[str], max_tiers: int = MAX_TIERS) -> Route:
    if len(set(models)) != len(models) or not 0 < len(models) <= max_tiers:
        raise UsageError(f"--tiers: name up to {max_tiers} different models, cheapest first")
    return Route(tiers=tuple(TierSettings(model=model) for model in models))


def override_signals(route: Route, signal_option: Sequence[str]) -> Route:
    """Apply one signal to all cheap tiers, or one signal to each."""
    if not signal_option:
        return route
    if len(signal_option) not in (1, len(route.cheap_tiers)):
        raise UsageError(
            f"--signal: give one, or one for each of the {len(route.cheap_tiers)} cheap tiers"
        )
    signals = [parse_signal_option(option) for option in signal_option] * len(route.cheap_tiers)
    cheap_tiers = (
        tier.model_copy(update={"signal": signal, "threshold": None})
        for tier, signal in zip(route.cheap_tiers, signals, strict=False)
    )
    return route.model_copy(update={"tiers": (*cheap_tiers, route.tiers[-1])})


def get_tier_signal(tier: TierSettings) -> Signal | None:
    """Return a model tier's signal. The lab's routes have no local tiers."""
    assert tier.signal is None or isinstance(tier.signal, Signal)
    return tier.signal


def is_gate_file(signal_option: str) -> bool:
    return signal_option.lower().endswith(".json")


def parse_signal_option(signal_option: str) -> Signal:
    """Parse a signal type, YAML options as in the configuration, or a gate file path."""
    try:
        value = read_gate_file(Path(signal_option)).signal if is_gate_file(signal_option) else None
        signal: Signal = read_signal(value or yaml.safe_load(signal_option))
    except ValidationError as error:
        raise UsageError(format_validation_error(error, "--signal")) from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"--signal {signal_option}: {error}") from None
    return signal
