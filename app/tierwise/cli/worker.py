lazy import asyncio
lazy import signal

lazy import uvloop

from tierwise.cli.options import ConfigFile, LogLevel, Tiers
lazy from tierwise.cli.startup import prepare_startup
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.core import log
lazy from tierwise.service.service import RowsLostError, Service


def run_command(
    config: ConfigFile = None, tier: Tiers = None, log_level: LogLevel = "info"
) -> None:
    """Run an audit worker on its own."""

    async def run_worker(service: Service) -> None:
        stopped = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        async with service.run_jobs():
            log.info("auditing", routes=[*service.runtime_config.config.routes])
            await stopped.wait()

    service = Service(prepare_startup(ConfigSource(config, tuple(tier or ())), True, log_level))
    uvloop.run(run_worker(service))
    if service.lost_rows_at_exit:
        raise RowsLostError
