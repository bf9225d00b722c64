from dataclasses import replace
from typing import Annotated

from typer import Option

from tierwise.cli.options import ConfigFile, LogLevel, Tiers
lazy from tierwise.api.auth import require_client_key
lazy from tierwise.api.server import run_server
lazy from tierwise.cli.startup import prepare_startup
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.core.hosts import is_loopback


def run_command(
    config: ConfigFile = None,
    tier: Tiers = None,
    host: Annotated[str, Option(help="A non-loopback host needs a client key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8080,
    workers: Annotated[int, Option(min=1, max=256, help="Number of server processes.")] = 1,
    worker: Annotated[bool, Option(help="Audit and train in this process too.")] = True,
    lame_duck: Annotated[
        int, Option(min=0, metavar="SECONDS", help="After SIGTERM, serve this long while unready.")
    ] = 0,
    log_level: LogLevel = "info",
) -> None:
    """Run the proxy."""
    options = prepare_startup(ConfigSource(config, tuple(tier or ())), worker, log_level)
    if not is_loopback(host):
        require_client_key(host, options.config)
        options = replace(options, public=True)
    run_server(options, host, port, workers, lame_duck)
