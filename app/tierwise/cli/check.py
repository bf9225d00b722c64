lazy import asyncio

from typer import Exit

from tierwise.cli.options import ConfigFile, Tiers
from tierwise.core.formatting import format_single_line
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.core import log
lazy from tierwise.service.diagnostics import run_diagnostics


def run_command(config: ConfigFile = None, tier: Tiers = None) -> None:
    """Validate the configuration, and send each model a short draft or judge call."""
    log.configure_logging("error")
    results = asyncio.run(run_diagnostics(ConfigSource(config, tuple(tier or ())).load_config()))
    for result in results:
        print(f"{result.grade:<5} {result.subject}: {format_single_line(result.message, 600)}")
    raise Exit(max(result.exit_status for result in results))
