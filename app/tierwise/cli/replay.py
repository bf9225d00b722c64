from typing import Annotated

from typer import Option
lazy from aiohttp import web

from tierwise.cli import lab_options as lab
from tierwise.core.errors import TierwiseError
from tierwise.core.formatting import format_single_line
lazy from tierwise.lab.replay_server import RecordedUpstream, create_application
lazy from tierwise.lab.traces import read_traces


def run_command(
    traces: lab.TracesFile, port: Annotated[int, Option(min=1, max=65535)] = 8090
) -> None:
    """Serve recorded responses as an upstream, on this machine only."""
    rows, errors = read_traces(traces)
    lab.print_warnings(errors)
    recording = RecordedUpstream(rows)
    ready_message = format_single_line(
        f"Replaying at http://127.0.0.1:{port}/v1: {', '.join(recording.models)}"
    )
    try:
        web.run_app(
            create_application(recording),
            host="127.0.0.1",
            port=port,
            access_log=None,
            print=lambda _: print(ready_message, flush=True),
        )
    except OSError as error:
        raise TierwiseError(f"cannot listen on port {port}: {error.strerror}") from None
