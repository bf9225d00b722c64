"""Runs several `python -m tierwise` commands in one interpreter, to import the package once.

Reads a JSON list of argument lists from stdin, and writes a JSON list of their outputs.
"""

import io
import json
import runpy
import sys
from contextlib import redirect_stdout


def run_command(arguments):
    sys.argv = ["tierwise", *arguments]
    with io.TextIOWrapper(io.BytesIO(), encoding="utf-8") as stdout, redirect_stdout(stdout):
        try:
            runpy.run_module("tierwise", run_name="__main__")
        except SystemExit as error:
            if error.code:
                sys.exit(f"{sys.argv} exited with status {error.code}")
        stdout.flush()
        return stdout.buffer.getvalue().decode("utf-8-sig")


if __name__ == "__main__":
    json.dump([run_command(arguments) for arguments in json.load(sys.stdin)], sys.stdout)
