"""Runs the application on uvicorn, in one process or several."""

import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvicorn

from tierwise.api.app import Application
from tierwise.api.connection import HttpConnection, WorkerSupervisor, configure_tcp_timeouts
from tierwise.core import log
from tierwise.core.errors import TierwiseError
from tierwise.service.service import RowsLostError, ServiceOptions
from tierwise.telemetry.metrics import MULTIPROCESS_DIR_VARIABLE
from tierwise.upstream.account import validate_accounts

_BACKLOG = 4096
# Longer than load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75


def run_server(
    options: ServiceOptions, host: str, port: int, workers: int, lame_duck_s: int
) -> None:
    validate_accounts(options.config)
    rows_lost = threading.Event()
    settings = uvicorn.Config(
        partial(Application, options, rows_lost.set),
        factory=True,
        workers=workers,
        backlog=_BACKLOG,
        http=HttpConnection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_lame_duck=lame_duck_s,
        timeout_graceful_shutdown=round(options.config.limits.drain_s),
        timeout_worker_healthcheck=30,
    )
    with create_listener(host, port) as listener:
        configure_tcp_timeouts(listener)
        log.info(
            "serving", host=host, port=listener.getsockname()[1], routes=[*options.config.routes]
        )
        if workers == 1:
            # Uvicorn raises the signal again after draining, which would look like a failure.
            signal.signal(signal.SIGTERM, lambda *_: None)
            uvicorn.Server(settings).run([listener])
        else:
            _run_workers(settings, options, listener)
    if rows_lost.is_set():
        raise RowsLostError


def _run_workers(
    settings: uvicorn.Config, options: ServiceOptions, listener: socket.socket
) -> None:
    # A private directory keeps the metrics of other instances separate.
    with tempfile.TemporaryDirectory(prefix="tierwise-") as directory:
        os.environ[MULTIPROCESS_DIR_VARIABLE] = directory
        options = replace(options, shared_directory=Path(directory))
        rows_lost_file = Path(directory, "rows-lost")
        settings.app = partial(_create_worker_application, options, rows_lost_file.touch)
        supervisor = WorkerSupervisor(settings, [listener])
        supervisor.run()
        if rows_lost_file.exists():
            raise RowsLostError
    if exit_codes := supervisor.get_failure_exit_codes():
        raise TierwiseError(f"worker processes failed with exit codes {exit_codes}")


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise TierwiseError(f"cannot listen: {error.strerror}; change --host or --port") from None


def _create_worker_application(
    options: ServiceOptions, on_rows_lost: Callable[[], None]
) -> Application:
    threading.Thread(target=_stop_after_parent_exits, daemon=True).start()
    return Application(options, on_rows_lost)


def _stop_after_parent_exits() -> None:
    """A parent that gets SIGKILL cannot signal its workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    log.error("parent_process_exited", pid=parent.pid)
    os.kill(os.getpid(), signal.SIGTERM)
