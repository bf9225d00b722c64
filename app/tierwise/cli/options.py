"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

ConfigFile = Annotated[
    Path | None,
    Option("--config", "-c", metavar="FILE", help="The configuration. Default: tierwise.yaml."),
]
Tiers = Annotated[
    list[str] | None,
    Option(
        "--tier",
        metavar="PROVIDER/MODEL",
        help="In place of a file: a tier of the route `auto`, such as openai/gpt-6-luna. "
        "Repeat it, cheapest first.",
    ),
]
RouteName = Annotated[
    str | None, Option("--route", metavar="NAME", help="Needed if there are several.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], Option(help="`debug` logs each request.")
]
