"""Loads the provider presets, and resolves one for a model."""

import os
import re
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

type Preset = dict[str, Any]

_EXTENDED_KEYS = ("api", "logprobs", "target", "rules")


@cache
def load_presets() -> dict[str, Preset]:
    presets: dict[str, Preset] = {}
    for file_name in ("presets.yaml", "cloud_presets.yaml"):
        content = files(__package__).joinpath(file_name).read_bytes()
        for provider, preset in yaml.safe_load(content).items():
            presets[provider] = presets.get(provider, {}) | preset
    return presets


@cache
def resolve_preset(provider: str, model_name: str, url: str) -> Preset:
    """Return the preset of `provider`, with its matching variant and `extends` applied."""
    preset = load_presets()[provider]
    for variant in preset.get("variants", ()):
        if re.search(variant.get("model_pattern", ""), model_name) and re.search(
            variant.get("url_pattern", ""), url
        ):
            preset = preset | variant
            break
    if "extends" not in preset:
        return preset
    base = load_presets()[preset["extends"]]
    own = {key: value for key, value in preset.items() if key not in _EXTENDED_KEYS}
    return own | {key: base[key] for key in _EXTENDED_KEYS if key in base}


def resolve_location(preset: Preset, values: dict[str, Any]) -> dict[str, Any]:
    """Return the `region`, `project` and `url` that a cloud preset adds to a model's `values`."""
    location = {}
    for name, variables in preset.get("variables", {}).items():
        value = values.get(name) or next(filter(None, map(os.environ.get, variables)), None)
        if value:
            location[name] = value
        elif "url" not in values:
            raise ValueError(f"add `{name}`, or set the environment variable {variables[0]}")
    if "url_template" in preset and "url" not in values:
        hosts = preset.get("regional_hosts", {"default": ""})
        host = hosts.get(str(location["region"]), hosts["default"]).format(**location)
        location["url"] = preset["url_template"].format(host=host, **location)
    return location
