"""Finds and reads the configuration."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tierwise.config.error_formatting import format_validation_error
from tierwise.config.gate_file import read_gate_file
from tierwise.config.presets import load_presets
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.core.settings import lowercase_keys

DEFAULT_FILE = Path("tierwise.yaml")
MAX_FILE_BYTES = 2**20
MAX_VALUES = 100_000  # aliases can make a small file expand exponentially


@dataclass(frozen=True)
class ConfigSource:
    """A file, or the `--tier` models. The default is `tierwise.yaml` in the working directory."""

    path: Path | None = None
    tiers: tuple[str, ...] = ()

    @property
    def file(self) -> Path | None:
        return None if self.tiers else self.path or DEFAULT_FILE

    def load_config(self) -> Config:
        if self.path and self.tiers:
            raise UsageError("give either a configuration file or --tier, not both")
        if self.file is None:
            models = parse_tier_models(self.tiers)
            values = {"models": models, "routes": {"auto": {"tiers": list(models)}}}
            return _validate_config(values, "--tier", None, Path.cwd())
        values, document = _read_yaml(self.file)
        return _validate_config(values, str(self.file), document, self.file.absolute().parent)

    def get_fingerprint(self) -> tuple[int, ...] | None:
        """Return a value that changes whenever the file does."""
        try:
            file_stat = self.file.stat() if self.file else None
        except OSError:
            return None
        return file_stat and (file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size)

    def resolve_database_url(self) -> str:
        """Return the database URL, for commands that do not require a configuration."""
        if self.path or DEFAULT_FILE.exists():
            return get_database_url(self.load_config())
        return _resolve_database_url(None, Path.cwd())


def get_database_url(config: Config) -> str:
    assert config.database, "set by loading"
    return config.database


def _validate_config(values: Any, name: str, document: yaml.Node | None, directory: Path) -> Config:
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise UsageError(format_validation_error(error, name, document)) from None
    redis = os.environ.get("TIERWISE_REDIS") or config.redis
    if redis and not redis.startswith(("redis://", "rediss://", "unix://")):
        raise UsageError(f"{name}: redis: write a URL such as redis://localhost:6379/0")
    database = _resolve_database_url(config.database, directory)
    return config.model_copy(update={"database": database, "redis": redis})


def _resolve_database_url(configured: str | None, directory: Path) -> str:
    if from_environment := os.environ.get("TIERWISE_DATABASE"):
        return from_environment
    url = configured or "sqlite:///tierwise.db"
    scheme, _, path = url.partition(":///")
    # Relative to the file, so that every command opens the same database from any directory.
    return f"{scheme}:///{directory / path}" if scheme.startswith("sqlite") and path else url


def parse_tier_models(tiers: tuple[str, ...]) -> dict[str, Any]:
    models: dict[str, Any] = {}
    for tier in tiers:
        provider, _, model = tier.partition("/")
        if provider.lower() not in load_presets() or not model:
            raise UsageError(
                f"--tier {tier}: write PROVIDER/MODEL, such as openai/gpt-6-luna, "
                f"with one of {', '.join(load_presets())}"
            )
        if any(
            (entry["provider"].lower(), entry["model"]) == (provider.lower(), model)
            for entry in models.values()
        ):
            raise UsageError(
                f"--tier {tier} is given twice; to use one model at two reasoning efforts, run "
                "`tierwise init` and give each of its two entries in `models` different `params`"
            )
        models[tier if model in models else model] = {"provider": provider, "model": model}
    return models


def _read_yaml(path: Path) -> tuple[Any, yaml.Node]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; `tierwise init` writes one to start from"
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes")
    try:
        loader = yaml.SafeLoader(content)
        document = loader.get_single_node()
        if document is None:
            raise UsageError(f"{path} is empty; `tierwise init` writes one to start from")
        _check_structure(document, path)
        return _inline_gate_files(loader.construct_document(document), path.parent), document
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path}: not valid YAML: {error}") from None
    except LookupError, AttributeError:  # what the library raises for `!!bool x`
        raise UsageError(f"{path}: not valid YAML: a value does not fit its `!!` tag") from None


def _check_structure(document: yaml.Node, path: Path) -> None:
    """Reject duplicate keys, which PyYAML silently overwrites, and more than `MAX_VALUES`."""
    stack, count = [document], 0
    while stack:
        node = stack.pop()
        if (count := count + 1) > MAX_VALUES:
            raise UsageError(f"{path} expands to more than {MAX_VALUES} values")
        if isinstance(node, yaml.SequenceNode):
            stack += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise UsageError(f"{path}:{line}: a key must be a plain name")
                if key.value in seen:
                    raise UsageError(f"{path}:{line}: `{key.value}` is given twice; keep one")
                seen.add(key.value)
                stack.append(value)


def _inline_gate_files(value: Any, directory: Path) -> Any:
    """Replace `{type: …, file: PATH}` and `certificate: PATH` with the contents of the files."""
    if isinstance(value, list):
        return [_inline_gate_files(item, directory) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _inline_gate_files(item, directory) for key, item in value.items()}
    if any(isinstance(item, str) for item in value.values()):  # so its keys are not user-defined
        value = lowercase_keys(value, ("certificate", "file", "type"))
    if isinstance(value.get("certificate"), str):
        value["certificate"] = _read_gate_section(directory / value["certificate"], "certificate")
    if isinstance(value.get("file"), str):
        path = directory / value.pop("file")
        signal = _read_gate_section(path, "signal")
        if str(value.get("type", signal.get("type"))).lower() != signal.get("type"):
            raise UsageError(f"{path} holds a {signal.get('type')} gate, not {value['type']}")
        return signal | value
    return value


def _read_gate_section(path: Path, section: str) -> dict[str, Any]:
    content: dict[str, Any] | None = getattr(read_gate_file(path), section)
    if content is None:
        raise UsageError(f"{path} holds no {section}")
    return content
