"""Runs a function in a subprocess, so that training adds no latency or memory to the proxy."""

import os
import pickle
import sys
from pkgutil import resolve_name
from typing import Any
lazy import asyncio  # only the parent needs it

from tierwise.core import log


async def run_in_subprocess(function: str, *arguments: object) -> Any:
    """`function` is written `module:name`, so that only the child imports it."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, function),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # the parent handles SIGINT
    )
    try:
        output, _ = await process.communicate(await asyncio.to_thread(pickle.dumps, arguments))
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise ChildProcessError(f"{function} ended with status {process.returncode}")
    return pickle.loads(output)


if __name__ == "__main__":
    log.configure_logging("warning")
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    pickle.dump(resolve_name(sys.argv[1])(*pickle.load(sys.stdin.buffer)), output)
