import os
import sys
from typing import Annotated
lazy import asyncio
lazy import signal

from typer import Option

lazy from tierwise.lab.demo.scenario import run_demo


def run_command(
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Default: 8080, or any that is free.")
    ] = None,
    browser: Annotated[bool, Option(help="On a desktop, open the dashboard.")] = True,
    stay: Annotated[
        bool | None, Option(help="Keep the dashboard up afterwards. Default: on a terminal.")
    ] = None,
) -> None:
    """Watch the real proxy learn, save, page and recover, over simulated models."""
    # Exit through `SystemExit`, so that the demo stops its proxy.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    is_terminal = sys.stdout.isatty()
    # Without a desktop, a text-mode browser would take over the terminal.
    has_desktop = sys.platform == "darwin" or bool(
        {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    )
    asyncio.run(
        run_demo(
            port, browser and is_terminal and has_desktop, is_terminal if stay is None else stay
        )
    )
