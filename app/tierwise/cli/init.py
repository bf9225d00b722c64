from pathlib import Path
from typing import Annotated
lazy import json

from typer import Argument
lazy import yaml

from tierwise.cli.options import Tiers
from tierwise.core.errors import UsageError
lazy from tierwise.config.load import parse_tier_models
lazy from tierwise.signals.base import DECIDER

_DEFAULT_TIERS = ("openai/gpt-6-luna", "openai/gpt-6.2-sol")
_TEMPLATE = """\
# A model may also take `url`, `key_env` (the variable that holds its key), and
# `price: {{input: 0.10, output: 0.40}}` in USD per million tokens. Known models need no price.
# `params: {{reasoning_effort: none}}` sets request fields on every call to a model.
{models}routes:
  auto:  # clients send model="auto"
    # Cheapest first. The last tier serves each workload until another is certified for it.
    # `decider` is built in and free: it learns classifications and simple tool calls.
    tiers: {tiers}
    # The maximum regression in each workload: the share of cheap answers that are worse than
    # the last tier's, minus the share that are better.
    tolerance: 0.05
"""


def run_command(
    file: Annotated[Path, Argument(help="The output path.")] = Path("tierwise.yaml"),
    tier: Tiers = None,
) -> None:
    """Write a configuration to start from."""
    models = parse_tier_models(tuple(tier or _DEFAULT_TIERS))
    text = _TEMPLATE.format(
        models=yaml.safe_dump({"models": models}, sort_keys=False),
        tiers=json.dumps([DECIDER, *models]),
    )
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}; name another file") from None
    config_option = "" if file == Path("tierwise.yaml") else f" -c {file}"
    print(
        f"Wrote {file}. Next: `tierwise check{config_option}`, "
        f"then `tierwise serve{config_option}`."
    )
