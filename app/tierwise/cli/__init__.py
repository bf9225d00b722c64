"""The command line. Commands use lazy imports, so that `--help` starts quickly."""

import io
import sys
from importlib import import_module
lazy from importlib.metadata import version

import typer

from tierwise.core.errors import TierwiseError

# Each is a module here, with a function `run_command` or a group of subcommands, `command`.
COMMANDS = (
    "demo",
    "init",
    "check",
    "serve",
    "worker",
    "status",
    "workloads",
    "explain",
    "keys",
    "labels",
    "estimate",
    "eval",
    "sweep",
    "train",
    "certify",
    "report",
    "replay",
    "export",
    "import_",
    "erase",
    "gates",
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tierwise {version('tierwise')}")
        raise typer.Exit


def _handle_global_options(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True),
) -> None:
    """An OpenAI-compatible proxy that cuts an LLM bill and proves what the cut costs in quality."""


def build_application() -> typer.Typer:
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module_name in COMMANDS:
        module, name = import_module(f"{__name__}.{module_name}"), module_name.rstrip("_")
        if hasattr(module, "run_command"):
            app.command(name)(module.run_command)
        else:
            app.add_typer(module.command, name=name)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal's encoding may lack a character
    try:
        build_application()(prog_name="tierwise")
    except TierwiseError as error:
        print(f"tierwise: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
